"""Measures jupyter_spmd beside its peers, and prints a table with a verdict on each target.

It measures the jupyter_spmd on PYTHONPATH, or else the installed one. It needs Linux.
"""

from __future__ import annotations

import argparse
import compileall
import json
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from . import report
from .arena import Arena, tell
from .contenders import CONTENDERS
from .results import US, Row
from .work import WORK

_ENDINGS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def some_of(choices: Mapping[str, object]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        asked = text.lower().split(",")
        if unknown := set(asked) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)}")
        return [name for name in choices if name in asked]

    return parse


def read_arguments() -> argparse.Namespace:
    kinds = {kind.name.lower(): kind for kind in CONTENDERS}
    parser = argparse.ArgumentParser("python -m benchmarks.field", description=__doc__)
    for option, choices in (("--only", WORK), ("--contenders", kinds)):
        parser.add_argument(
            option, type=some_of(choices), default=list(choices), help=f"of {','.join(choices)}"
        )
    parser.add_argument("--rounds", type=int, help="in place of each work's own number")
    samples = Path("build/bench", time.strftime("field-%Y%m%d-%H%M%S.json"))
    parser.add_argument("--json", type=Path, default=samples, help="where the samples go")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    arguments.contenders = [kinds[name] for name in arguments.contenders]
    for kind in arguments.contenders:
        try:
            metadata.version(kind.package)
        except metadata.PackageNotFoundError:
            parser.error(f"{kind.package} is not installed. Use `make bench`, or --contenders.")
    return arguments


def save(path: Path, rows: list[Row], facts: dict[str, str]) -> None:
    saved = [asdict(row) | {"targets": row.verdicts()} for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"setting": facts, "rows": saved}, indent=1))


def stop(*_: object) -> None:
    for number in _ENDINGS:  # a second one would cut the clean-up short, and leave processes
        signal.signal(number, lambda *_: None)
    sys.exit("Stopped.")


def main() -> int:
    arguments, rows = read_arguments(), []
    for number in _ENDINGS:
        signal.signal(number, stop)
    source = report.source_folder()
    compileall.compile_dir(source, quiet=1)  # as pip has done for the peers
    facts = report.setting(arguments.contenders, source)
    tell(f"Measuring {source}")
    try:
        with Arena(arguments.contenders, arguments.rounds) as arena:
            for name in arguments.only:
                tell(name)
                rows += WORK[name](arena)
                save(arguments.json, rows, facts)
    finally:
        tell(f"The samples are in {arguments.json}\n" if rows else "Nothing was measured.\n")
        print(report.markdown(rows, [kind.name for kind in arguments.contenders], facts))
    return int(any(US in row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
