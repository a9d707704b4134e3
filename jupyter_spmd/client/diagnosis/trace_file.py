"""Writing the ranks' traces as one file of the Trace Event Format, on one clock."""

from __future__ import annotations

import contextlib
import gzip
import statistics
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...protocol.errors import SpmdError
from ...protocol.profiling import PackTrace, Traced
from ...protocol.ranks import Ranks
from ...transfer.atomic_files import replacing
from ..variables.download import sources
from ..variables.steps import Steps

MAX_TRACE_BYTES = 256 * 2**20  # a browser's tab has to hold several times that


def checked(name: str) -> Path:
    """Before anything is profiled. The ending also keeps a slip from replacing a script."""
    file = Path(name).expanduser()
    if not file.name.lower().endswith((".json", ".json.gz")):
        raise SpmdError("trace= takes a file that ends in .json or .json.gz, such as run.json.")
    if not file.parent.is_dir() or file.is_dir():
        raise SpmdError(f"{file} cannot be made on the notebook's machine. Pass another trace=.")
    return file


def choose(sizes: Mapping[int, int], first: Sequence[int]) -> Ranks:
    """As many as fit: the `first`, and then ranks that are spread evenly among all."""
    ranks = sorted(sizes)
    spread = sorted(range(len(ranks)), key=lambda at: f"{at:032b}"[::-1])
    chosen, total = set[int](), 0
    for rank in dict.fromkeys((*first, *(ranks[at] for at in spread))):
        if not chosen or total + sizes[rank] <= MAX_TRACE_BYTES:
            chosen.add(rank)
            total += sizes[rank]
    return frozenset(chosen)


def origins(traces: Mapping[int, Traced]) -> dict[str, int]:
    """By host, what its clock showed at one moment. A gap within the noise is taken for none."""
    by_host: dict[str, list[tuple[int, ...]]] = {}
    for _, each in sorted(traces.items()):
        by_host.setdefault(each.host, []).append(each.marks)
    # A rank can only be late in noticing the moment.
    marks = {host: [*map(min, zip(*all_of, strict=False))] for host, all_of in by_host.items()}
    first, found = next(iter(marks.values())), {}
    for host, own in marks.items():
        gaps = [mine - theirs for mine, theirs in zip(own, first, strict=False)] or [0]
        gap = statistics.median_low(gaps)
        noise = statistics.median_low(abs(each - gap) for each in gaps)
        found[host] = min(first, default=0) + gap * (abs(gap) > 3 * noise)
    return found


def write(steps: Steps, file: Path, traces: Mapping[int, Traced], first: Sequence[int]) -> Ranks:
    """Returns the ranks that it has."""
    chosen = choose({rank: each.size for rank, each in traces.items()}, first)
    pack = PackTrace(origins(traces), steps.connector.identity)
    packed = steps.check(steps.run(chosen, pack, at_once=True))
    sizes = {
        rank: each.size for rank, each in sorted(PackTrace.read_results(packed.results).items())
    }
    steps.progress.begin("Fetching the trace", sum(sizes.values()))
    opener, comma = gzip.open if file.suffix.lower() == ".gz" else open, b""
    try:
        with (
            replacing(file) as draft,
            opener(draft, "wb") as out,
            contextlib.closing(sources(steps, packed.task, sizes)) as parts,
        ):
            out.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
            for _, source in parts:
                if events := zlib.decompress(source.read()):
                    out.writelines((comma, events))
                    comma = b",\n"
            out.write(b"\n]}\n")
    except OSError as error:
        raise SpmdError(f"{file} could not be written: {error.strerror or error}.") from None
    return chosen
