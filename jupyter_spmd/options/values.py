"""Reading option values as people type them. Each reader raises ValueError with what it wants."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ..protocol.errors import SpmdError

Value = TypeVar("Value")

MAX_HOSTS = 64  # the notebook logs in to each

_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([a-z]+)\s*"
_SLURM_TIME = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9})(?::([0-9]{1,9}))?(?::([0-9]{1,9}))?")
_TIME_SPELLINGS = "a time such as 90m, 2h, 1h30m, 1d or 2:00:00"
JOB_ID = re.compile(r"[1-9][0-9]{0,9}(_[0-9]{1,9})?(;[\w.-]+)?")

# sbatch flags that the allocation depends on, and the option to use instead.
_OWN_FLAGS = {
    **dict.fromkeys(("-N", "--nodes"), "use nodes="),
    **dict.fromkeys(("-n", "--ntasks", "--ntasks-per-node"), "use procs="),
    **dict.fromkeys(("-J", "--job-name"), "use name="),
    **dict.fromkeys(("-o", "--output", "-e", "--error"), "the log is kept under state_dir="),
    **dict.fromkeys(("-a", "--array", "-W", "--wait", "--wrap", "--requeue"), "leave it out"),
}


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    type: str = ""

    def __str__(self) -> str:
        return f"{self.type}:{self.count}" if self.type else str(self.count)


def read_option(name: str, reader: Callable[[str], Value], given: object) -> Value:
    try:
        return reader(str(given))
    except ValueError as wanted:
        raise SpmdError(f"{name}= takes {wanted}.") from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(text)

    return read


def one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(" or ".join(words))
        return word

    return read


def gpus(text: str) -> Gpus:
    match = re.fullmatch(r"(?i:gpu:)?(?:([\w.-]+):)?([0-9]{1,2})", text.strip())
    if not match:
        raise ValueError("the number of GPUs on each node, such as 4 or h100:4")
    return Gpus(int(match[2]), match[1] or "")


def seconds(text: str) -> int:
    """Units, or SLURM's forms, in which `30` is minutes and `1:30` is minutes and seconds."""
    text = text.strip().lower()
    if match := _SLURM_TIME.fullmatch(text):
        days, *clock = match.groups()
        units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
        return int(days or 0) * 86400 + sum(
            int(n or 0) * u for n, u in zip(clock, units, strict=True)
        )
    amounts = re.findall(_AMOUNT, text)
    if not re.fullmatch(f"(?:{_AMOUNT})+", text) or any(u not in _UNIT_SECONDS for _, u in amounts):
        raise ValueError(_TIME_SPELLINGS)
    return math.ceil(sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in amounts))


def time_limit(text: str) -> str:
    """In the form that sbatch takes."""
    if text.strip().lower() in ("unlimited", "infinite"):
        return "UNLIMITED"
    if not (total := seconds(text)):
        raise ValueError(f"{_TIME_SPELLINGS}, or unlimited")
    minutes, second = divmod(total, 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hour:02}:{minute:02}:{second:02}"


def linger(text: str) -> float:
    if text.strip().lower() == "job":
        return math.inf
    try:
        return seconds(text)
    except ValueError:
        raise ValueError(f"{_TIME_SPELLINGS}, or job") from None


def memory(text: str) -> str:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    if not match:
        raise ValueError("an amount such as 64G, or 0 for all of a node's")
    amount, unit = match[1], match[2] or ""
    if "." not in amount:
        return amount + unit
    # sbatch takes no fractions.
    return f"{math.ceil(float(amount) * 1024 ** ('KMGT'.index(unit or 'M') - 1))}M"


def switch(text: str) -> bool:
    text = text.strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text in ("true", "yes", "on", "1")


def line(text: str) -> str:
    if not text.strip() or re.search(r"[\0-\x1f]", text.strip()):
        raise ValueError("one line of text")
    return text.strip()


def job(text: str) -> str:
    if not (JOB_ID.fullmatch(text.strip()) or re.fullmatch(r"\$(\w+|\{\w+\})", text.strip())):
        raise ValueError("a job's id, such as 4711, or $SLURM_JOB_ID")
    return text.strip()


def mounts(text: str) -> tuple[str, ...]:
    entries = tuple(filter(None, map(str.strip, text.split(","))))
    if not all(re.fullmatch(r"[^:\s]+(:[^:\s]+){0,2}", entry) for entry in entries):
        raise ValueError("FROM, FROM:TO or FROM:TO:FLAGS, with commas between and no spaces")
    return entries


def command(text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text.replace("\\\n", " ")))
    except ValueError:
        raise ValueError("a command whose quotes are all closed") from None
    if not words or re.match(r"\w+=", words[0]) or {"&&", "||", "|", ";", "&"} & set(words):
        raise ValueError(
            'one command with its arguments, such as wrap="apptainer exec --nv x.sif". '
            "Other commands go in setup=, and variables in env.NAME="
        )
    return words


def variables(*templates: str | None) -> list[str]:
    """The names that `$NAME` and `${NAME}` refer to, but for HOME, which is always set."""
    found = re.findall(r"\$[$~]|\$\{?([A-Za-z_]\w*)", " ".join(filter(None, templates)), re.ASCII)
    return [name for name in dict.fromkeys(found) if name not in ("", "HOME")]


def shell_lines(text: str) -> str:
    if re.search(r"^\s*#SBATCH\b", text, re.MULTILINE):
        raise ValueError(
            "no #SBATCH lines here, where they would have no effect. "
            'Give them as options, such as time=2h or sbatch="--exclusive"'
        )
    # Lines pasted from a site's web page bring no-break spaces, which bash takes for letters.
    return "\n".join(map(str.rstrip, text.replace("\xa0", " ").split("\n"))).strip()


def sbatch_flags(text: str) -> tuple[str, ...]:
    return _flags(text, 'sbatch="--exclusive --reservation=lab"', _OWN_FLAGS)


def srun_flags(text: str) -> tuple[str, ...]:
    own = _OWN_FLAGS | dict.fromkeys(("-c", "--cpus-per-task"), "use cpus=")
    return _flags(text, 'srun="--environment=pytorch"', own)


def _flags(text: str, example: str, own: dict[str, str]) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError:
        raise ValueError("flags whose quotes are all closed") from None
    if words and not words[0].startswith("-"):
        raise ValueError(f"flags, such as {example}")
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        if flag in own:
            raise ValueError(f"flags other than {flag}, which jupyter_spmd controls: {own[flag]}")
    return words


def hosts(text: str) -> tuple[str, ...]:
    names = tuple(re.findall(r"[^\s,'\"()]+", re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text)))
    is_range = re.search(r"\w\[[0-9]", text)
    if not 0 < len({*names}) == len(names) <= MAX_HOSTS or is_range or "local" in names:
        raise ValueError(f"up to {MAX_HOSTS} different SSH hosts, written out, such as a,b")
    return names
