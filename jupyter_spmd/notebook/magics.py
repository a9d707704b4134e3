"""The magics. They parse a line, call the Python API and print."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    no_var_expand,
)

from ..client import api, held
from ..protocol.errors import SpmdError
from ..protocol.expansion import expand
from ..protocol.ranks import name_ranks
from ..schedulers import request, values
from ..schedulers.request import ENV_PREFIX, OPTIONS
from .options import Piece, Word, read_options, split_leading_options, split_words
from .recall import show_exactly

OPTION_NAMES = {
    "allocate": (*OPTIONS, ENV_PREFIX),
    "spmd": ("ranks", "wait", "view"),
    "spmd_pull": ("rank",),
    "spmd_fetch": ("rank",),
    "spmd_forward": ("rank", "stop"),
    "spmd_output": ("ranks", "cell", "wait"),
    "spmd_restart": ("cold", "nodes", "procs"),
}
_SWITCHES = {"cold": False, "wait": True}  # and their defaults
_POST_MORTEM = re.compile(r"%debug(_rank)?|(import i?pdb\s*;?\s*)?i?pdb\.pm\(\)")


def _names_of(magic: str) -> Callable[[str], str]:
    known = OPTION_NAMES.get(magic, ())

    def name_of(key: str) -> str:
        if (name := request.standard_name(key)) not in known:
            raise request.unknown_option(key, known, f"%{magic}")
        return name

    return name_of


def read_request(line: str, setup: str, namespace: dict[str, Any]) -> request.Request:
    options = read_options(
        line,
        namespace,
        request.option_name,
        is_switch=lambda name: name == "dry_run",
        expands=lambda name: name not in OPTIONS or OPTIONS[name].expands,
    )
    options["setup"] = f"{options.get('setup', '')}\n{setup}"
    return request.make_request(options)


def _describe_options() -> str:
    helps = {name: option.help for name, option in OPTIONS.items()}
    helps[ENV_PREFIX + "NAME"] = "An environment variable for the ranks."
    return "\n".join(f"          {name:<11} {text}" for name, text in helps.items()).lstrip()


@magics_class
class SpmdMagics(Magics):
    @property
    def _namespace(self) -> dict[str, Any]:
        assert self.shell is not None
        namespace: dict[str, Any] = self.shell.user_ns
        return namespace

    def _options(self, magic: str, line: str) -> dict[str, str]:
        return read_options(line, self._namespace, _names_of(magic), _SWITCHES.__contains__)

    def _arguments(
        self, magic: str, line: str, usage: str, counts: range
    ) -> tuple[list[Word], int | None]:
        """The words that are not options, and rank= if it is given."""
        arguments, rank = [], None
        for word in split_words(line):
            if word.key is None:
                arguments.append(word)
            elif magic == "spmd_fetch" and not arguments and "rank" not in word.key.lower():
                # A checkpoint's name, such as epoch=3.ckpt.
                arguments.append(Word(None, (Piece(f"{word.key}=", "bare"), *word.pieces)))
            elif (name := _names_of(magic)(word.key)) == "rank":
                rank = _number(name, word.value(self._namespace))
            elif _switch(name, {name: word.value(self._namespace)}):
                arguments += split_words(name)
        if len(arguments) not in counts:
            hint = " Quote a path that has spaces." if arguments and "PORT" not in usage else ""
            raise SpmdError(f"Write `%{magic} {usage}`.{hint}")
        return arguments, rank

    def _local_path(self, word: Word) -> str:
        """Unlike a shell, this keeps a `$NAME` that is not set, or `$OUT/` would be the root."""
        template = word.value(self._namespace, expands=True)
        unset = {name: f"${name}" for name in re.findall(r"\w+", template)}
        return expand(template, {**unset, **os.environ, "HOME": os.path.expanduser("~")})

    @no_var_expand
    @line_cell_magic
    def allocate(self, line: str, cell: str = "") -> None:
        """Get nodes and start the ranks, or re-attach to them.

          %allocate nodes=2 gpus=4 host=mycluster time=2h

        As %%allocate, the cell's body is shell set-up, such as `module load`. Options are
        key=value, and {name} in a value is the notebook's variable:

          OPTIONS
        """
        wanted = read_request(line, cell, self._namespace)
        if wanted.dry_run:
            print(api.dry_run(wanted))
        else:
            api.allocate_request(wanted)

    allocate.__doc__ = str(allocate.__doc__).replace("OPTIONS", _describe_options())

    @no_var_expand
    @line_cell_magic
    def spmd(self, line: str, cell: str | None = None) -> None:
        """Run a cell, or one line, on the ranks.

          %%spmd [ranks=0-3,6] [wait=false] [view=ranks]
          %spmd [ranks=0] [wait=false] [view=ranks] CODE

        ranks= takes numbers, ranges, all (the default) or leaders (one per node). The variables
        rank, local_rank, world_size and device are predefined, and your own last between cells.
        With wait=false, the cell runs in the background, and %spmd_output follows it.
        view= is merged (the default), ranks for each rank's own text, or the one rank to show.
        """
        if cell is None:
            line, cell = split_leading_options(line)
            if not cell.strip():
                raise SpmdError(
                    "%spmd needs code on its line. For a whole cell, start it with %%spmd."
                )
        options = self._options("spmd", line)
        if _POST_MORTEM.fullmatch(cell.strip()):  # as a cell, it would replace the failure
            chosen = options.get("ranks", "")
            api.current().debug(int(chosen) if chosen.isdecimal() else None)
            return
        api.current().run(
            cell,
            ranks=options.get("ranks", "all"),
            wait=_switch("wait", options),
            view=options.get("view", "merged"),
        )

    @no_var_expand
    @line_magic
    def debug_rank(self, line: str) -> None:
        """Open pdb on a rank: where it failed, where it has stopped, or where it is running.

          %debug_rank [N]

        With no number: a rank that has stopped, else the one that failed first. At the prompt,
        `ranks` lists the ranks, `rank N` switches, `all COMMAND` runs on all that are stopped, and
        `c` or `q` lets them run on.
        """
        words = split_words(line)
        keys = {(word.key or "rank").lstrip("-").lower() for word in words}
        if len(words) > 1 or keys - {"rank", "ranks"}:
            raise SpmdError("%debug_rank takes one rank, as in `%debug_rank 3`.")
        api.current().debug(_number("rank", words[0].value(self._namespace)) if words else None)

    @no_var_expand
    @line_magic
    def spmd_pull(self, line: str) -> None:
        """Copy variables from the ranks into the notebook, under the same names.

          %spmd_pull NAME... [rank=N]

        Each becomes a list by rank or, with rank=N, that rank's value. Tensors arrive on the CPU.
        """
        names, rank = list[str](), None
        for word in split_words(line):
            value = word.value(self._namespace)
            if word.key:
                rank = _number(_names_of("spmd_pull")(word.key), value)
            else:
                names += filter(None, value.split(","))
        if not names:
            raise SpmdError("%spmd_pull needs a variable's name, as in `%spmd_pull loss rank=0`.")
        self._namespace.update(api.current().pull_many(names, rank=rank))

    @no_var_expand
    @line_magic
    def spmd_sync(self, line: str) -> None:
        """Copy changed local files to the ranks' working folder.

          %spmd_sync [FOLDER]

        The default is the notebook's folder. One within it keeps its path, so after
        `%spmd_sync src` the ranks can `import src.model`. What .gitignore excludes stays here, and
        nothing is deleted there. %autoreload on the ranks, or %spmd_restart, picks up the edits.
        """
        folders, _ = self._arguments("spmd_sync", line, "[FOLDER]", range(2))
        api.current().sync(*map(self._local_path, folders))

    @no_var_expand
    @line_magic
    def spmd_fetch(self, line: str) -> None:
        """Copy a file or folder back from a rank's node.

          %spmd_fetch PATH [DEST] [rank=N]

        PATH is as rank N (default 0) sees it, with its $VAR and ~, and may be a pattern such as
        plots/*.png. DEST is the copy's name, or a folder to put it in (default: the notebook's).
        """
        paths, rank = self._arguments("spmd_fetch", line, "PATH [DEST] [rank=N]", range(1, 3))
        remote = paths[0].value(self._namespace, expands=True)
        api.current().fetch(remote, *map(self._local_path, paths[1:]), rank=rank or 0)

    @no_var_expand
    @line_magic
    def spmd_forward(self, line: str) -> None:
        """Open a node's port, such as TensorBoard's, on this machine's loopback.

          %spmd_forward PORT [rank=N]
          %spmd_forward [PORT] [rank=N] stop

        It prints the URL. With no argument, it lists the forwards. As with `ssh -L`, other users of
        this machine can reach the port.
        """
        words, rank = self._arguments("spmd_forward", line, "PORT [rank=N] [stop]", range(3))
        texts = [word.value(self._namespace) for word in words]
        ports = [_number("port", text) for text in texts if text != "stop"]
        if len(ports) > 1:
            raise SpmdError("%spmd_forward takes one port at a time, as in `%spmd_forward 6006`.")
        if "stop" in texts:
            urls = api.current().stop_forwarding(*ports, rank=rank)
            print(f"Closed {', '.join(urls)}" if urls else "No such port is forwarded.")
        elif ports:
            api.current().forward(ports[0], rank=rank or 0)
        else:
            print(api.current()._forwards.describe())

    @no_var_expand
    @line_magic
    def spmd_output(self, line: str) -> None:
        """Show each rank's exact output in the last %%spmd cell, or in an earlier one.

          %spmd_output [ranks=3] [cell=7] [wait=false]

        cell= is the number that the notebook shows beside the cell. One that is still running is
        followed to its end or until you interrupt, which leaves it running; wait=false shows its
        output so far instead.
        """
        options = self._options("spmd_output", line)
        cell = _number("cell", options["cell"]) if "cell" in options else None
        allocation, chosen = api.current(), options.get("ranks", "all")
        if _switch("wait", options) and allocation.is_running(cell):
            allocation.follow(ranks=chosen, cell=cell)
            return
        rich = hasattr(self.shell, "kernel")
        show_exactly(allocation._events_of(cell), allocation._select(chosen), rich)

    @no_var_expand
    @line_magic
    def spmd_status(self, line: str) -> None:
        """Show the job, its time left, and each rank's state, memory and (if busy) where it is."""
        self._options("spmd_status", line)
        print(api.current().status())

    @no_var_expand
    @line_magic
    def spmd_interrupt(self, line: str) -> None:
        """Interrupt the cells that run in the background, and wait for them to end."""
        self._options("spmd_interrupt", line)
        api.current().interrupt(wait=True)

    @no_var_expand
    @line_magic
    def spmd_restart(self, line: str) -> None:
        """Start fresh ranks on the nodes that are held, whatever the old ones are doing.

          %spmd_restart [cold] [nodes=1] [procs=2]

        The variables go. `cold` also imports torch again, as after an upgrade. nodes= and procs=
        change the world, within what was allocated, until they are given again.
        """
        options = self._options("spmd_restart", line)
        allocation, cold = api.current(), _switch("cold", options)
        allocation.restart(cold=cold, **{name: _count(name, n) for name, n in options.items()})
        print(f"Restarted, with fresh {name_ranks(range(allocation.world_size))}.")

    @no_var_expand
    @line_magic
    def deallocate(self, line: str) -> None:
        """Give the nodes back. The ranks' variables go with them."""
        self._options("deallocate", line)
        print(api.release_current())
        held.give_up()


def _switch(name: str, options: dict[str, str]) -> bool:
    try:
        return values.switch(options.pop(name)) if name in options else _SWITCHES[name]
    except ValueError as wanted:
        raise SpmdError(f"{name}= takes {wanted}.") from None


def _count(name: str, text: str) -> int:
    return int(getattr(request.make_request({name: text}), name))


def _number(name: str, text: str) -> int:
    if not re.fullmatch(r"\[?-?[0-9]{1,9}\]?", text.strip()):
        raise SpmdError(
            f"{text[:40]!r} is not a {name}'s number. Give one whole number, such as 3."
        )
    return int(text.strip("[] "))
