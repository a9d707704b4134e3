"""Reading the command with which a job script starts its training."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
import shlex
from dataclasses import dataclass, field

_PYTHON = re.compile(r"python[0-9.]*")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_SPREADERS = ("srun", "mpirun", "mpiexec")
_LAUNCHING_MODULE = re.compile(r"torch\.distributed\.(run|launch)|accelerate\.commands\.launch")
_CHORES = ("pip", "venv", "ensurepip", "ipykernel", "site", "torch.utils.collect_env")
_WRAPPERS = (
    *("apptainer", "singularity", "shifter", "enroot", "podman-hpc", "numactl"),
    *("uv", "pixi", "poetry", "conda", "mamba", "micromamba"),
)
_SRUN_OPTIONS = {"--container-image": "container", "--container-mounts": "mounts"}
_SRUN_KEPT = re.compile(r"--(environment|network|(no-)?container-[\w-]+)")
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`")
_SHELLS_OWN = re.compile(r"[0-9&]?[<>].*|[|&;]+")
_SPACE = "\0"  # within a substitution, while the command is split into words


@dataclass
class Launch:
    """`command` is the script and its arguments, and is empty if they cannot be told."""

    spread: int  # 2 with a launcher such as torchrun, 1 with only srun or mpirun, and else 0
    command: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    env: list[str] = field(default_factory=list)
    per_node: int | None = None
    python: str = ""
    lost: list[str] = field(default_factory=list)  # what the line for %spmd_run lacks

    def run_line(self) -> str:
        words = (*(f"env.{each}" for each in self.env), *self.command)
        return " ".join(["%spmd_run", *map(_typed, words)])


def words_of(text: str) -> list[str]:
    guarded = _SUBSTITUTION.sub(lambda found: re.sub(r"\s", _SPACE, found[0]), text)
    with contextlib.suppress(ValueError):  # quotes within quotes
        words = shlex.split(guarded.replace("\\\n", " ").replace("\\$", "$"))
        return [word.replace(_SPACE, " ") for word in words]
    return []


def _without_shell(words: list[str]) -> tuple[list[str], bool]:
    """With the launching command in place of `bash -c TEXT`, and whether the text had others."""
    for at, word in enumerate(words[1:-1], 1):
        if re.fullmatch(r"-l?c", word) and {"bash", "sh"} & {*map(posixpath.basename, words[:at])}:
            before = itertools.takewhile(lambda w: not re.search(r"(^|/)(ba)?sh$", w), words)
            parts = re.split(r"&&|;|\n", words[at + 1].replace("\\\n", " ").strip())
            launching = next(filter(read_launch, map(str.strip, reversed(parts))), "")
            # A leading variable is a prefix such as a profiler, and usually empty.
            inner = itertools.dropwhile(re.compile(r"\$\{?\w+\}?").fullmatch, words_of(launching))
            return [*before, *inner], len(parts) > 1
    return words, False


def read_launch(text: str) -> Launch | None:
    """None unless the command runs a program of the user's."""
    words, has_more = _without_shell(words_of(text))
    names = [posixpath.basename(word) for word in words]
    if not names or names[0] in ("echo", "printf", "which", "type", "command", "pip", "module"):
        return None
    at = next((at for at, n in enumerate(names) if n in _LAUNCHERS or _PYTHON.fullmatch(n)), None)
    is_spread = any(name in _SPREADERS for name in names[:at])
    if at is None:
        is_program = is_spread or re.match(r"(bash|sh) +[^-]|\./", text)
        has_launcher = bool(re.search(r"--nproc[-_]per[-_]node", text))
        return Launch(2 * has_launcher) if is_program or has_launcher else None
    rest = list(itertools.takewhile(lambda word: not _SHELLS_OWN.fullmatch(word), words[at + 1 :]))
    start = _start_of_command(rest)
    flags = " ".join(rest[:start])
    has_launcher = names[at] in _LAUNCHERS or bool(_LAUNCHING_MODULE.search(flags))
    if start is None and not (is_spread or (has_launcher and "install" not in names)):
        return None
    launch = Launch(2 * has_launcher or is_spread, [] if start is None else rest[start:])
    launch.command = [word for word in launch.command if word not in ("$@", "$*")]
    if number := re.search(r"--(?:nproc[-_]per[-_]node|num_gpus)[= ]([0-9]{1,3})\b", flags):
        launch.per_node = int(number[1])
    if "/" in words[at]:
        launch.python = posixpath.join(posixpath.dirname(words[at]), "python")
        launch.python = words[at] if _PYTHON.fullmatch(names[at]) else launch.python
    launch.lost += [f"{names[at]}'s own flags"] * (names[at] in _LAUNCHERS[1:])
    launch.lost += ["the other commands in its bash -c"] * has_more
    for flag in filter(re.compile(r"--(export=ALL,|chdir)").match, words[:at]):
        launch.lost.append(f"srun's {flag.partition('=')[0]}")
    _read_prefix(launch, words[:at], names[:at])
    return launch


def _start_of_command(words: list[str]) -> int | None:
    """Launchers have too many flags to know which take values."""
    for at, (word, following) in enumerate(itertools.pairwise([*words, ""])):
        if word == "-c" or (word == "-m" and following in _CHORES):
            return None
        if word in ("-m", "--module") and not _LAUNCHING_MODULE.fullmatch(following):
            return at
        if word.endswith(".py") and not word.startswith("-"):
            return at
    return None


def _read_prefix(launch: Launch, words: list[str], names: list[str]) -> None:
    wrap = next((at for at, name in enumerate(names) if name in _WRAPPERS), len(words))
    if words[wrap:]:
        launch.options["wrap"] = shlex.join(words[wrap:])
    kept = []
    for word, following in itertools.pairwise([*words[:wrap], "-"]):
        flag, has_value, value = word.partition("=")
        if not has_value and not following.startswith("-") and following not in _SPREADERS:
            value = following
        if flag in _SRUN_OPTIONS:
            launch.options[_SRUN_OPTIONS[flag]] = value
        elif _SRUN_KEPT.fullmatch(flag):
            kept.append(f"{flag}={value}" if value else flag)
        elif has_value and re.fullmatch(r"[A-Z_][A-Z0-9_]*", flag):
            launch.env.append(word)
    if kept:
        launch.options["srun"] = shlex.join(kept)


def _typed(word: str) -> str:
    """For a magic's line, where `${NAME}` is the rank's and `{name}` would be the notebook's."""
    if "$" not in word:
        return word if re.fullmatch(r"[\w@%+=:,./~-]+", word) else shlex.quote(word)
    word = re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", word)
    return f'"{word}"' if re.search(r"[\s']", word) and not _SUBSTITUTION.search(word) else word
