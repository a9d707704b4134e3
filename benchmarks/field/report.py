"""The rows as Markdown, and what they were measured on."""

from __future__ import annotations

import datetime
import math
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import psutil

from .contenders import CONTENDERS, Contender
from .kernel import environment
from .results import FAR_BEHIND, Row

_NAMES = {kind.name for kind in CONTENDERS}
_LEGEND = (
    "4 gloo ranks unless said. Medians, and in brackets the range, or from 8 samples on the middle "
    f"half. By default, slow work is done once by a peer that is {FAR_BEHIND} times behind another."
)


def source_folder() -> Path:
    """Of the jupyter_spmd that a kernel imports."""
    command = [sys.executable, "-c", "import jupyter_spmd; print(*jupyter_spmd.__path__)"]
    return Path(subprocess.check_output(command, cwd="/", env=environment(), text=True).strip())


def setting(kinds: Sequence[type[Contender]], source: Path) -> dict[str, str]:
    packages = dict.fromkeys([*(kind.package for kind in kinds), "torch", "ipykernel"])
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=source, capture_output=True, text=True).stdout.strip()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "Date": f"{datetime.date.today()}" + f", at commit {commit}" * bool(commit),
        "Versions": f"{versions}, Python {platform.python_version()}",
        "Hardware": f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}",
        "Before the run": f"{psutil.cpu_percent(1):.0f}% of the CPU was in use",
    }


def markdown(rows: Sequence[Row], names: Sequence[str], facts: dict[str, str]) -> str:
    notes: list[str] = []

    def cite(note: str) -> str:
        if note not in notes:
            notes.append(note)
        return f"[{notes.index(note) + 1}]"

    def entry(row: Row, name: str) -> str:
        if name in row.failed:
            return f"failed {cite(f'{name}: {row.failed[name]}')}"
        if name in row.absent:
            return f"n/a {cite(row.absent[name])}"
        return _summary(row.samples[name]) if name in row.samples else ""

    table = [["Work", "Unit", *names, "Baseline", "Target"], ["---"] * (len(names) + 4)]
    for row in rows:
        title = f"{row.title} {cite(row.note)}" if row.note else row.title
        entries = [entry(row, name) for name in names]
        baselines = (f"{name}: {entry(row, name)}" for name in row.samples if name not in _NAMES)
        table.append([title, row.unit, *entries, "; ".join(baselines), "; ".join(row.verdicts())])
    parts = (
        [f"| {' | '.join(cells)} |" for cells in table],
        [_LEGEND],
        [f"{number}. {note}" for number, note in enumerate(notes, 1)],
        [f"- {name}: {fact}" for name, fact in facts.items()],
    )
    return "\n\n".join("\n".join(part) for part in parts if part)


def _summary(samples: list[float]) -> str:
    median = _figure(statistics.median(samples))
    if len(samples) == 1:
        return f"{median} (once)"
    low, *_, high = statistics.quantiles(samples) if len(samples) >= 8 else sorted(samples)
    return median if low == high else f"{median} ({_figure(low)}-{_figure(high)})"


def _figure(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"
