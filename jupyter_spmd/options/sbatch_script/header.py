"""From a job script's #SBATCH lines to options."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from .. import values
from ..request import SHORT_FLAGS

_DIRECTIVE = re.compile(r"\s*#SBATCH\b(.*)")
_SHORT = {
    **{flag: "cpus-per-task" if name == "cpus" else name for flag, name in SHORT_FLAGS.items()},
    **{"-n": "ntasks", "-G": "gpus", "-D": "chdir", "-J": "job-name", "-o": "output"},
    **{
        "-e": "error",
        "-i": "input",
        "-a": "array",
        "-d": "dependency",
        "-b": "begin",
        "-W": "wait",
    },
}
_AS_OPTIONS = {
    **{name: name for name in ("time", "partition", "account", "qos", "constraint", "mem")},
    **{"chdir": "cwd", "container-image": "container", "container-mounts": "mounts"},
}
_SHAPE = (
    *("nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu", "cpus-per-task"),
    *("cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task", "gres"),
)
_FOR_BATCH_JOBS = (
    *("job-name", "output", "error", "input", "open-mode", "array", "requeue", "no-requeue"),
    *("mail-type", "mail-user", "signal", "dependency", "begin", "wait", "parsable", "wrap"),
)
_KNOWN = (*_AS_OPTIONS, *_SHAPE, *_FOR_BATCH_JOBS)


@dataclass
class Header:
    """`problems` have the option that would settle each, or an empty name."""

    options: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    unread: list[int] = field(default_factory=list)  # lines that sbatch takes for comments
    problems: list[tuple[str, str]] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)  # the known ones, by their long names
    others: list[str] = field(default_factory=list)


def read_header(script: str, as_sbatch_does: bool, launched_per_node: int | None) -> Header:
    """sbatch reads only lines that begin with #SBATCH, and none after the first command."""
    header, has_begun = Header(), False
    for number, line in enumerate(script.split("\n"), 1):
        if not (directive := _DIRECTIVE.match(line)):
            has_begun |= bool(line.strip()) and not line.lstrip().startswith("#")
        elif as_sbatch_does and (has_begun or line[0] != "#"):
            header.unread.append(number)
        else:
            try:
                _read_line(header, directive[1])
            except ValueError as problem:
                header.problems.append(("", f"line {number}: {problem}"))
    for flag, name in _AS_OPTIONS.items():
        if value := header.flags.get(flag):
            header.options[name] = "unlimited" if (name, value) == ("time", "0") else value
    _Shape(header).work_out(launched_per_node)
    if header.others:
        header.options["sbatch"] = shlex.join(header.others)
    return header


def _read_line(header: Header, text: str) -> None:
    try:
        words = shlex.split(re.sub(r"\s#[^'\"]*$|\s#\s.*", "", text))
    except ValueError:
        raise ValueError("a quote is never closed") from None
    if words and words[0] in ("hetjob", "packjob"):
        raise ValueError("a heterogeneous job has no one shape for all nodes")
    if words and not words[0].startswith("-"):
        raise ValueError(f"{words[0][:40]} is not a flag, which begins with - or --")
    for first, *rest in _flags(words):
        flag, _, value = first.partition("=") if first[:2] == "--" else (first[:2], "", first[2:])
        if name := _long_name(flag):
            header.flags[name] = " ".join((value, *rest)).strip("= ")
            header.left_out += [shlex.join([first, *rest])] * (name in _FOR_BATCH_JOBS)
        else:
            header.others += (first, *rest)


def _flags(words: list[str]) -> Iterator[list[str]]:
    starts = [at for at, word in enumerate(words) if re.match(r"--?[A-Za-z]", word)]
    return (words[a:b] for a, b in zip(starts, [*starts[1:], len(words)], strict=False))


def _long_name(flag: str) -> str:
    """sbatch takes any beginning of a flag that no other flag has."""
    if not flag.startswith("--") or flag[2:] in _KNOWN:
        return _SHORT.get(flag, flag[2:])
    longer = [name for name in _KNOWN if name.startswith(flag[2:])]
    return longer[0] if len(longer) == 1 and flag != "--container" else ""


class _Shape:
    """SLURM's tasks are launchers or ranks, and its counts are for a job, a node or a task."""

    def __init__(self, header: Header) -> None:
        self._header, self._flags = header, header.flags

    def work_out(self, launched_per_node: int | None) -> None:
        if nodes_range := re.fullmatch(r"([0-9]+)-[0-9]+", self._flags.get("nodes", "")):
            self._flags["nodes"] = nodes_range[1]
        tasks = self._count("ntasks-per-node", "procs") or self._count("tasks-per-node", "procs")
        total = self._count("ntasks", "procs")
        nodes = self._count("nodes", "nodes") or (-(-total // tasks) if total and tasks else 0)
        tasks = tasks or self._share(total, nodes, "tasks", "procs") or 1
        gpus = self._gpus(nodes, tasks)
        if not nodes and tasks > gpus.count > 0 and total:
            self._problem("nodes", f"--ntasks={total} does not say how many nodes they are on")
        tasks = self._count("ntasks-per-gpu", "procs") * gpus.count or tasks
        procs = tasks if tasks > 1 else launched_per_node or gpus.count or 1
        cpus = self._count("cpus-per-task", "cpus") * tasks
        cpus = cpus or self._count("cpus-per-gpu", "cpus") * gpus.count
        found = {
            "nodes": nodes,
            "gpus": gpus.count and gpus,
            "procs": procs * (procs != (gpus.count or 1)),
            "cpus": cpus and max(1, cpus // procs),
        }
        shape = {name: str(value) for name, value in found.items() if value}
        self._header.options = shape | self._header.options

    def _gpus(self, nodes: int, tasks: int) -> values.Gpus:
        resources = [each for each in self._flags.get("gres", "").split(",") if each]
        if others := [each for each in resources if each.split(":")[0] != "gpu"]:
            self._header.others.append(f"--gres={','.join(others)}")
        gres = next((each for each in resources if each not in others), "")
        given = self._flags | {"gres": gres if re.search(r":[0-9]+$|^$", gres) else f"{gres}:1"}
        for flag in filter(given.get, ("gpus-per-node", "gres", "gpus-per-task", "gpus")):
            kind, _, number = given[flag].removeprefix("gpu:").rpartition(":")
            if not re.fullmatch(r"[0-9]{1,5}", number):
                self._problem("gpus", f"--{flag}={given[flag][:40]} is not a number of GPUs")
                break
            count = int(number) * (tasks if flag == "gpus-per-task" else 1)
            count = self._share(count, nodes, "GPUs", "gpus") if flag == "gpus" else count
            return values.Gpus(count, kind)
        return values.Gpus()

    def _count(self, flag: str, option: str) -> int:
        if re.fullmatch(r"[0-9]{0,9}", text := self._flags.get(flag, "")):
            return int(text or 0)
        self._problem(option, f"--{flag}={text[:40]} is not a whole number")
        return 0

    def _share(self, total: int, nodes: int, what: str, option: str) -> int:
        if total % (nodes or 1):
            self._problem(option, f"{total} {what} cannot be divided evenly among {nodes} nodes")
        return total // (nodes or 1)

    def _problem(self, option: str, text: str) -> None:
        self._header.problems.append((option, text))
