"""The request of an `%allocate` that has `from=`, or #SBATCH lines in its set-up."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...protocol.errors import SpmdError
from ...protocol.ranks import format_ranks
from .. import request
from ..profiles import SHAPE, Warn, overlay
from ..request import FOR_THE_QUEUE, MAX_VALUE_CHARS, Option, Request, make_request
from .body import Body, read_body
from .header import Header, read_header
from .statements import Unclosed

OPTIONS = {
    **request.OPTIONS,
    "from": Option("A job script on this machine, whose header and set-up lines to take."),
}
_DIRECTIVE = re.compile(r"^\s*#SBATCH\b", re.MULTILINE)
_OTHER_SCHEDULER = re.compile(r"^#(PBS|BSUB|\$) ", re.MULTILINE)
_OTHER_LANGUAGE = re.compile(r"#!.*\b(t?csh|fish|python[0-9.]*|perl)\b")
_ARGUMENT = re.compile(r"\$[1-9]|\$\{[1-9]\}")
_UNFILLED = re.compile(r"\$|<.*>|\{\{")


def option_name(key: str) -> str:
    return request.option_name(key, OPTIONS)


def read_request(options: Mapping[str, Any], tell: Warn) -> Request:
    """What was typed beats the lines under %%allocate, which beat the file."""
    named = {key if key == "env" else option_name(key): value for key, value in options.items()}
    file, cell = named.pop("from", None), str(named.get("setup") or "")
    scripts = [("the cell", named.pop("setup"))] if _DIRECTIVE.search(cell) else []
    if file is not None:
        scripts.append((os.fspath(file), _read_file(os.fspath(file))))
    typed = dict(make_request(named).typed)
    for name, script in scripts:
        script = re.sub(r"\r\n?", "\n", script).replace("\xa0", " ")
        typed = _adopt(name, script, typed, tell, is_file=name != "the cell")
    return make_request(typed)


def _read_file(name: str) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_VALUE_CHARS + 1)
    except (OSError, ValueError) as error:
        raise SpmdError(
            f"from={name[:200]} cannot be read: {getattr(error, 'strerror', error)}. It has to "
            "be on the notebook's machine. Copy it here, or paste it under %%allocate."
        ) from None
    if len(text) > MAX_VALUE_CHARS or "\0" in text:
        raise SpmdError(
            f"{name} is not a job script of at most {MAX_VALUE_CHARS:,} characters of UTF-8."
        )
    if not text.strip():
        raise SpmdError(f"{name} is empty. Pass from= a job script.")
    return text


def _adopt(
    name: str, script: str, typed: dict[str, str], tell: Warn, is_file: bool
) -> dict[str, str]:
    problems = list(_foreign(script))
    try:
        body = Body() if problems else read_body(script)
    except Unclosed as problem:
        body, problems = Body(), [str(problem)]
    header = read_header(script, is_file, body.launch.per_node if body.launch else None)
    taken = header.options | (body.launch.options if body.launch else {})
    taken |= {"python": body.python} if body.python else {}
    problems += _check(header, taken, typed)
    unused = set(typed) - {"sbatch", "mounts"}
    unused |= {*["procs"] * ("gpus" in typed), *["nodes"] * ("hosts" in typed)}
    unused |= {*(FOR_THE_QUEUE + SHAPE) * ("job" in typed)}
    overridden = {key: taken.pop(key) for key in list(taken) if key in unused}
    if body.setup:
        taken["setup"] = "\n".join(body.setup)
    merged = overlay(
        taken, {key: text for key, text in typed.items() if text or key not in overridden}
    )
    merged |= {key: "" for key, text in typed.items() if not (text or key in overridden | taken)}
    if problems:
        raise SpmdError(_refusal(name, problems, merged, body))
    tell("\n".join(_report(name, taken, overridden, header, body)))
    return merged


def _foreign(script: str) -> Iterator[str]:
    if language := _OTHER_LANGUAGE.match(script):
        yield f"it is written for {language[1]}, and set-up lines run in bash"
    if (other := _OTHER_SCHEDULER.search(script)) and not _DIRECTIVE.search(script):
        yield f"its #{other[1]} lines are for another scheduler than SLURM"


def _check(header: Header, taken: dict[str, str], typed: Mapping[str, str]) -> Iterator[str]:
    """An option that will not do becomes `...`. One that is given on the line need not."""
    problems = list(header.problems)
    for name, text in taken.items():
        try:
            OPTIONS[name].parse(name, text)
        except SpmdError as error:
            problems.append((name, str(error).rstrip(".")))
        else:
            if name in FOR_THE_QUEUE[:-1] and _UNFILLED.search(text):
                problems.append((name, f"--{name}={text[:40]} is not filled in, nor would sbatch"))
    for name, problem in problems:
        if name not in typed:
            taken |= {name: "..."} if name else {}
            yield problem


def _as_line(options: Mapping[str, str]) -> str:
    """The values of `env` may be tokens."""
    return " ".join(
        f"{name}={'...' if name.startswith(request.ENV_PREFIX) else _quoted(text)}"
        for name, text in options.items()
        if name != "setup"
    )


def _quoted(text: str) -> str:
    """Single quotes would keep the cluster's variables from being expanded."""
    return f'"{text}"' if re.search(r"^~|\$", text) and '"' not in text else shlex.quote(text)


def _refusal(name: str, problems: list[str], options: Mapping[str, str], body: Body) -> str:
    line = _as_line(options)
    cell = f"%%allocate {line}\n{options['setup']}" if options.get("setup") else f"%allocate {line}"
    lines = [f"Nothing was allocated, as {name} cannot be followed:"]
    lines += (f"- {problem}" for problem in problems[:20])
    lines.append(
        f"Correct it, or write this{', with each ... filled in' * ('=...' in line)}:\n\n{cell}"
    )
    if body.launch and body.launch.command:
        lines.append(f"\nThen run the script with:\n\n{body.launch.run_line()}")
    return "\n".join(lines)


def _report(
    name: str, taken: Mapping[str, str], overridden: Mapping[str, str], header: Header, body: Body
) -> Iterator[str]:
    left_out = [f"{' '.join(header.left_out)}, as this is no batch job"] * bool(header.left_out)
    left_out += [f"{_as_line(overridden)}, for the line's options"] * bool(overridden)
    by_reason = body.left_out | {"which sbatch ignores too": header.unread}
    for why, lines in sorted(by_reason.items(), key=lambda item: min(item[1], default=0)):
        left_out += [f"line{'s' * (len({*lines}) > 1)} {format_ranks({*lines})}, {why}"] * bool(
            lines
        )
    rows = {
        "Took": [_as_line(taken)],
        "Set-up": "\n".join(body.setup).split("\n"),
        "Left out": left_out,
    }
    if launch := body.launch:
        unknown = "%spmd_run FILE ARGS, with the Python script that its launcher starts"
        rows["Run it"] = [launch.run_line() if launch.command else unknown]
        rows["Run it"] += [f"That lacks {each}." for each in launch.lost]
    if used := _ARGUMENT.search("\n".join([*body.setup, *rows.get("Run it", ())])):
        rows["Warning"] = [f"{used[0]} is an argument of the script, and is empty here."]
    yield f"From {name}:"
    for label, texts in rows.items():
        for at, text in enumerate(filter(None, texts)):
            yield f"  {label * (not at):<8} {text}"
