"""The options of each magic, and reading their values."""

from __future__ import annotations

import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.magic import Magics

from ...options import request, values
from ...options.batch_request import OPTIONS as BATCH_OPTIONS
from ...options.request import ENV_PREFIX
from ...options.sbatch_script import adopt
from ...options.sbatch_script.adopt import OPTIONS
from ...protocol.errors import SpmdError
from .words import read_options, split_words

OPTION_NAMES = {
    "allocate": (*OPTIONS, ENV_PREFIX),
    "spmd": ("ranks", "wait", "view", "at", "setup"),
    "spmd_interrupt": ("ranks",),
    "spmd_pull": ("rank",),
    "spmd_push": ("ranks",),
    "spmd_fetch": ("rank",),
    "spmd_forward": ("rank", "stop"),
    "spmd_output": ("ranks", "cell", "wait"),
    "spmd_run": ("cold", "nodes", "procs", "wait", "view", ENV_PREFIX),
    "spmd_submit": (*BATCH_OPTIONS, ENV_PREFIX),
    "spmd_keep": ("every", "steps", "dir", "ranks"),
    "spmd_resume": ("job", "dir", "setup", "dry_run"),
    "spmd_diff": ("ref", "rtol", "atol", "strict", "ranks"),
    "spmd_profile": ("steps", "trace", "ranks"),
    "spmd_restart": ("cold", "nodes", "procs"),
}
_SWITCHES = {"wait": True} | dict.fromkeys(
    ("cold", "setup", "dry_run", "strict"), False
)  # defaults
_PATHS = ("dir",)  # on the cluster, where `$VAR` and `~` are expanded


class MagicsWithOptions(Magics):
    @property
    def _namespace(self) -> Mapping[str, Any]:
        """In a function, its own variables come first, as with IPython's magics."""
        assert self.shell is not None
        everywhere, frame = self.shell.user_ns, inspect.currentframe()
        while frame and frame.f_globals is not everywhere:
            frame = frame.f_back
        return ChainMap(frame.f_locals if frame else {}, everywhere)

    def _options(self, magic: str, line: str) -> dict[str, str]:
        is_switch, expands = _SWITCHES.__contains__, _PATHS.__contains__
        return read_options(line, self._namespace, names_of(magic), is_switch, expands)

    def _names_and_options(self, magic: str, line: str) -> tuple[list[str], dict[str, str]]:
        """Of a line that names variables, with spaces or commas between them."""
        names, options = list[str](), dict[str, str]()
        for word in split_words(line):
            if not word.key:
                text = word.value(self._namespace) if len(word.pieces) == 1 else word.as_typed
                names += filter(None, re.split(r",(?![^\[(]*[\])])", text))  # as in x[0,1]
                continue
            option = names_of(magic)(word.key)
            options[option] = word.value(self._namespace, option in _PATHS)
        return names, options


def names_of(magic: str) -> Callable[[str], str]:
    known = OPTION_NAMES.get(magic, ())

    def name_of(key: str) -> str:
        if (name := request.standard_name(key)) not in known:
            raise request.unknown_option(key, known, f"%{magic}")
        return name

    return name_of


def read_job_options(
    line: str, setup: str, namespace: Mapping[str, Any], name_of: Callable[[str], str]
) -> dict[str, str]:
    """Of `%allocate` or `%spmd_submit`, with the cell's body as more set-up."""
    options = read_options(
        line,
        namespace,
        name_of,
        is_switch=lambda name: name == "dry_run",
        expands=lambda name: name not in OPTIONS or OPTIONS[name].expands,
    )
    if setup.strip():
        options["setup"] = f"{options.get('setup', '')}\n{setup}"  # a cell's line 1 is the magic's
    return options


def read_request(line: str, setup: str, namespace: Mapping[str, Any]) -> request.Request:
    options = read_job_options(line, setup, namespace, adopt.option_name)
    for name in re.findall(r"^[ \t]*([a-z_]+)=\S*[ \t\r]*$", setup, re.MULTILINE):
        if name in OPTIONS and not re.search(rf"\$\{{?{name}\b", setup):
            print(f"Warning: {name}= in the cell's body is shell. Options go on the first line.")
    return adopt.read_request(options, print)


def read_switch(name: str, options: dict[str, str]) -> bool:
    return values.read_option(
        name, values.switch, options.pop(name) if name in options else _SWITCHES[name]
    )


def read_count(name: str, text: str) -> int:
    return int(getattr(request.make_request({name: text}), name))


def read_number(name: str, text: str) -> int:
    if not re.fullmatch(r"\[?-?[0-9]{1,9}\]?", text.strip()):
        raise SpmdError(
            f"{text[:40]!r} is not a {name}'s number. Give one whole number, such as 3."
        )
    return int(text.strip("[] "))
