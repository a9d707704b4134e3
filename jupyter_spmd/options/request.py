"""What the user asked for. Each option is declared here; parsing, help and completion follow."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..protocol.errors import SpmdError
from . import values
from .values import Gpus

MAX_RANKS = 16_384
MAX_VALUE_CHARS = 100_000
ENV_PREFIX = "env."
PLACE_OPTIONS = ("host", "ssh_config", "ssh", "state_dir")
FOR_THE_QUEUE = ("time", "partition", "account", "qos", "constraint", "mem", "sbatch")
SHORT_FLAGS = {
    "-N": "nodes",
    "-t": "time",
    "-p": "partition",
    "-A": "account",
    "-q": "qos",
    "-C": "constraint",
    "-c": "cpus",
}

_SLURM_AND_TORCHRUN_NAMES = {
    "gpus_per_node": "gpus",
    "gres": "gpus",
    "nnodes": "nodes",
    "nproc_per_node": "procs",
    "ntasks_per_node": "procs",
    "cpus_per_task": "cpus",
    "jobid": "job",
    "chdir": "cwd",
    "container_image": "container",
    "container_mounts": "mounts",
}
# SLURM's flags that look like one of our options, and mean something else.
_FALSE_FRIENDS = {
    **dict.fromkeys(("-n", "ntasks"), "counts over all nodes. Give the ranks per node, as procs="),
    "-G": "counts over all nodes. Give the GPUs per node, as gpus=",
    "gpus_per_task": "has no effect here. Give the GPUs per node, as gpus=",
    **dict.fromkeys(("-J", "job_name"), "is set by jupyter_spmd. To name an allocation, use name="),
}
_COUNTS = ("nodes", "procs")  # %spmd_restart takes these too, and has no profile to take back
_SET_FOR_EACH_RANK = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_PORT")


@dataclass(frozen=True)
class Option:
    help: str
    read: Callable[[str], Any] = values.line
    expands: bool = False  # `$VAR` and `~` in it mean the cluster's
    locates: bool = False  # it says where to look for an allocation, not what the allocation is

    def parse(self, name: str, text: str) -> Any:
        try:
            return self.read(text)
        except ValueError as wanted:
            raise SpmdError(f"{name}={text[:80]!r} will not do: {name}= takes {wanted}.") from None


def _option(
    help: str, read: Callable[[str], Any] = values.line, default: Any = None, **traits: bool
) -> Any:
    return field(default=default, metadata={"option": Option(help, read, **traits)})


@dataclass(frozen=True)
class Origin:
    """The profile that a request was filled in from."""

    name: str
    files: tuple[str, ...]
    options: Mapping[str, str]  # its own fingerprint

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.files)})"


@dataclass(frozen=True)
class Request:
    nodes: int = _option("Nodes (default 1).", values.whole_number(1, 4096), 1)
    gpus: Gpus = _option("GPUs per node: 4 or h100:4.", values.gpus, Gpus())  # noqa: RUF009
    procs: int | None = _option(
        "Ranks per node (default: one per GPU).", values.whole_number(1, 512)
    )
    host: str | None = _option("An SSH alias, user@host[:port], or local.", locates=True)
    hosts: tuple[str, ...] = _option("Several hosts without SLURM: a,b.", values.hosts, ())
    scheduler: str | None = _option(
        "slurm, or none to run on the host itself whatever it looks like.",
        values.one_of("slurm", "none"),
    )
    ssh_config: str | None = _option("An SSH config file in place of ~/.ssh/config.", locates=True)
    ssh: str = _option(
        "paramiko (the default), or openssh for the system's client.",
        values.one_of("paramiko", "openssh"),
        "paramiko",
        locates=True,
    )
    time: str | None = _option("Time limit: 90m, 2h, 1d, or as in SLURM.", values.time_limit)
    partition: str | None = _option("As in SLURM.")
    account: str | None = _option("As in SLURM.")
    qos: str | None = _option("As in SLURM.")
    constraint: str | None = _option("As in SLURM.")
    cpus: int | None = _option("CPUs per rank.", values.whole_number(1, 4096))
    mem: str | None = _option("Memory per node: 64G.", values.memory)
    sbatch: tuple[str, ...] = _option("Any further sbatch flags.", values.sbatch_flags, ())
    srun: tuple[str, ...] = _option("Further flags for the ranks' srun.", values.srun_flags, ())
    python: str | None = _option("The ranks' interpreter.", expands=True)
    cwd: str | None = _option("The ranks' working folder.", expands=True)
    setup: str = _option("Shell lines to run first, such as `module load`.", values.shell_lines, "")
    state_dir: str = _option(
        "A folder that all nodes share (default ~/.jupyter_spmd).",
        default="~/.jupyter_spmd",
        expands=True,
        locates=True,
    )
    container: str | None = _option("An image for pyxis to run the ranks in.", expands=True)
    mounts: tuple[str, ...] = _option(
        "The container's further mounts: /data,/from:/to:ro.", values.mounts, (), expands=True
    )
    wrap: tuple[str, ...] = _option(
        "A command prefix, such as `apptainer exec --nv x.sif`.", values.command, (), expands=True
    )
    profile: str | None = _option("A set of options from spmd.toml, or none.", locates=True)
    job: str | None = _option(
        "Re-attach to this job, or start ranks in a job that you hold.", values.job, locates=True
    )
    name: str | None = _option("A name by which any notebook can re-attach.", locates=True)
    linger: float | None = _option(
        "How long to wait, idle with no notebook attached, before ending: a time, or job.",
        values.linger,
    )
    dry_run: bool = _option(
        "Print the job script and submit nothing.", values.switch, False, locates=True
    )
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The options' text: all that it was made from, and the part that came from no profile.
    given: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    typed: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    origin: Origin | None = None

    @property
    def ranks_per_node(self) -> int:
        return self.procs or self.gpus.count or 1

    def fingerprint(self) -> dict[str, str]:
        """The options that shape the allocation, as text that holds no secret."""
        shape = {
            name: getattr(self, name)
            for name, option in OPTIONS.items()
            if not option.locates and getattr(self, name) != getattr(_DEFAULTS, name)
        }
        if self.procs == (self.gpus.count or 1):
            del shape["procs"]
        for name, separator in (("sbatch", " "), ("srun", " "), ("mounts", ","), ("hosts", ",")):
            if name in shape:
                shape[name] = separator.join(shape[name])
        if self.wrap:
            shape["wrap"] = shlex.join(self.wrap)
        if self.linger is not None:
            shape["linger"] = "job" if self.linger == float("inf") else f"{self.linger:.0f}s"
        hidden = {ENV_PREFIX + name: value for name, value in self.env.items()}
        if self.setup:
            hidden["setup"] = self.setup
        digests = {k: "#" + hashlib.sha256(v.encode()).hexdigest()[:8] for k, v in hidden.items()}
        return {name: str(value) for name, value in shape.items()} | digests


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Request) if f.metadata}
_DEFAULTS = Request()


def standard_name(key: str) -> str:
    name = key.lstrip("-").lower().replace("-", "_")
    name = "from" if name == "from_" else name  # as Python has to spell it
    return _SLURM_AND_TORCHRUN_NAMES.get(name, name)


def option_name(key: str, known: Collection[str] = (), magic: str = "%allocate") -> str:
    """The declared name for a key in any of its spellings. `known` replaces those of a request."""
    flag, key = key, key.lstrip("-")
    if key.lower().startswith(ENV_PREFIX):
        return ENV_PREFIX + key[len(ENV_PREFIX) :]
    name = SHORT_FLAGS.get(flag) or standard_name(key)
    if advice := _FALSE_FRIENDS.get(flag) or _FALSE_FRIENDS.get(name):
        raise SpmdError(f"SLURM's {flag} {advice}.")
    if name == "env":
        raise SpmdError("Set each variable by itself, as env.NAME=value.")
    if name not in (known := known or OPTIONS):
        as_flag = f' Other flags of sbatch go in sbatch="{flag[:40]} ...".'
        raise SpmdError(f"{unknown_option(key, known, magic)}{as_flag if flag != key else ''}")
    return name


def unknown_option(key: str, known: Iterable[str], magic: str) -> SpmdError:
    names = list(known)
    if close := difflib.get_close_matches(key.lower(), names, n=1):
        hint = f"Did you mean {close[0]}=?"
    else:
        hint = f"It takes {', '.join(names) or 'none'}."
    return SpmdError(f"{magic} has no option {key[:40]!r}. {hint}")


def make_request(options: Mapping[str, Any]) -> Request:
    """From the text of a magic or the arguments of a call alike. It reads no profile."""
    flat = {option_name(key): value for key, value in options.items() if key != "env"}
    flat |= {ENV_PREFIX + name: value for name, value in (options.get("env") or {}).items()}
    settings, env, given = {}, {}, {}
    for name, value in flat.items():
        if value is None:
            continue
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if len(text) > MAX_VALUE_CHARS or "\0" in text:
            raise SpmdError(f"{name}= must be text of at most {MAX_VALUE_CHARS:,} characters.")
        given[name] = text
        if name.startswith(ENV_PREFIX):
            env[_variable_name(name.removeprefix(ENV_PREFIX))] = text
        elif text or name in _COUNTS:  # an empty one takes back a profile's value
            settings[name] = OPTIONS[name].parse(name, text)
    if hosts := settings.get("hosts"):
        for name, implied in (("host", hosts[0]), ("nodes", len(hosts))):
            if settings.setdefault(name, implied) != implied:
                raise SpmdError(f"hosts= gives the nodes, one for each name. Leave out {name}=.")
    request = Request(**settings, env=env, given=given, typed=given)
    if (ranks := request.nodes * request.ranks_per_node) > MAX_RANKS:
        raise SpmdError(f"That is {ranks:,} ranks, and the limit is {MAX_RANKS:,}. Ask for fewer.")
    return request


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise SpmdError(f"env.{name[:40]}: a variable's name is letters, digits and underscores.")
    if _SET_FOR_EACH_RANK.fullmatch(name):
        raise SpmdError(
            f"env.{name} cannot be set: jupyter_spmd sets it for each rank. Leave it out."
        )
    return name
