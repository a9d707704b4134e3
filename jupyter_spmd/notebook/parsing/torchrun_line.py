"""Finding the script on a magic's line, which may have been pasted with its launcher.

Words are as they were typed, with their quotes.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from ...protocol.errors import SpmdError

_PYTHON = re.compile(r"!?([^\s=]*/)?python[0-9.]*")
_TORCHRUN = re.compile(r"!?([^\s=]*/)?torchrun")
_OTHER_LAUNCHER = re.compile(r"!?(srun|sbatch|mpirun|mpiexec|accelerate|deepspeed|bash|sh|uv)")
_ASSIGNMENT = re.compile(r"-{0,2}[A-Za-z_][\w.-]*=")
_VARIABLE = re.compile(r"!?([A-Z_][A-Z0-9_]*=.*)", re.DOTALL)
_SHELL = re.compile(r"\|[|&]?|&&?|;|<|[12&]?>>?(&[12]|[\w./~$-]+)?")
_SHAPE = {"nproc-per-node": "procs", "nnodes": "nodes"}
# They say how torchrun's agents find and start each other, which is already settled.
_SETTLED = re.compile(
    r"rdzv-(backend|endpoint|id|conf)|master-(addr|port)|node-rank|local-addr"
    r"|monitor-interval|start-method"
)
_ABOUT_OUTPUT = re.compile(r"log-dir|r|redirects|t|tee|local-ranks-filter|logs-specs|duplicate-.*")
_WITHOUT_VALUE = ("no-python", "run-path", "virtual-local-rank")


class Parts(NamedTuple):
    options: list[str]  # ours
    is_module: bool
    command: list[str]  # the script and its arguments
    implied: tuple[str, ...]  # of nodes and procs, those that torchrun would take to be 1


def without_launcher(typed: list[str], magic: str, switches: Collection[str]) -> Parts:
    words = deque(typed)
    options: list[str] = []
    foreign: dict[str, str] = {}  # torchrun's flags that we lack, as typed
    flagged: set[str] = set()
    is_module = in_torchrun = False
    while words:
        word = words.popleft()
        flag, has_value, value = word.lstrip("-").partition("=")
        flag = flag.replace("_", "-")
        if word in ("-m", "--module"):
            is_module = not (words and words[0] == "torch.distributed.run")
            if not is_module:
                words[0] = "torchrun"
        elif _TORCHRUN.fullmatch(word) and not is_module:
            in_torchrun = True
        elif _PYTHON.fullmatch(word) or word in ("-u", "--standalone", "--", "\\"):
            pass
        elif word == "torch.distributed.launch" or (
            _OTHER_LAUNCHER.fullmatch(word) and not is_module
        ):
            raise SpmdError(
                f"%{magic} starts the ranks itself, as torchrun does. Leave out {word} and its "
                f"flags: `%{magic} train.py ARGS`."
            )
        elif word[0] == "-" and (in_torchrun or flag in _SHAPE or _SETTLED.fullmatch(flag)):
            if words and not (has_value or flag in _WITHOUT_VALUE):
                value = words.popleft()
            value = value.strip("'\"")
            if flag in _SHAPE:
                flagged.add(_SHAPE[flag])
                options += _count(word.partition("=")[0], _SHAPE[flag], value)
            elif not (_SETTLED.fullmatch(flag) or (flag, value) == ("max-restarts", "0")):
                foreign[flag] = word.partition("=")[0][:40]
        elif (variable := _VARIABLE.fullmatch(word)) and not is_module:
            options.append(f"env.{variable[1]}")
        elif word.lstrip("-").replace("-", "_") in switches and not is_module:
            options.append(word)
        elif word[0] in "-=" or _ASSIGNMENT.match(word) or (words and words[0][0] == "="):
            options.append(word)
            is_bare_flag = word[0] == "-" and not has_value and not re.match(r"-\w[0-9]", word)
            if (is_bare_flag or word[-1] == "=") and len(words) > 1 and words[0][0] != "-":
                options.append(words.popleft())
        elif foreign:
            line = [f"%{magic}", *options, *["-m"] * is_module, word, *["ARGS"] * bool(words)]
            raise _refusal(foreign, magic, " ".join(line))
        else:
            implied = tuple(name for name in ("nodes", "procs") if name not in flagged)
            command = _without_shell([word, *words], magic)
            return Parts(options, is_module, command, implied if in_torchrun else ())
    raise SpmdError(
        f"%{magic} needs a script, as in `%{magic} train.py --lr 0.1` or `%{magic} -m pkg.train`."
    )


def _count(typed: str, name: str, value: str) -> list[str]:
    if name == "procs" and value in ("gpu", "auto"):
        return []
    if number := re.fullmatch(r"([0-9]+|\{\w+\})(:\1)?", value):
        return [f"{name}={number[1]}"]
    raise SpmdError(f"{typed} needs one number here, not {value[:40]!r}. Write {name}=N.")


def _refusal(foreign: dict[str, str], magic: str, spelling: str) -> SpmdError:
    if "no-python" in foreign:
        return SpmdError(f"%{magic} runs Python only. Name the Python script or module instead.")
    hint = (
        " Each rank's output is kept anyway." if any(map(_ABOUT_OUTPUT.fullmatch, foreign)) else ""
    )
    return SpmdError(
        f"%{magic} has nothing like torchrun's {', '.join(foreign.values())}. "
        f"Write `{spelling[:400]}`.{hint}"
    )


def _without_shell(words: list[str], magic: str) -> list[str]:
    for word in filter(_SHELL.fullmatch, words):
        raise SpmdError(
            f"No shell reads a %{magic} line, so `{word[:40]}` would go to the script. Leave it "
            "out, or quote it if that is what you mean."
        )
    return [word for word in words if word != "\\"]
