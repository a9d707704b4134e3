"""The magics for files and ports."""

from __future__ import annotations

import os
import re

from IPython.core.magic import magics_class

from ...client import session
from ...protocol.errors import SpmdError
from ...protocol.expansion import expand
from ..parsing.magic_options import MagicsWithOptions, names_of, read_number, read_switch
from ..parsing.words import Piece, Word, split_words
from .declaring import line_magic


@magics_class
class FileMagics(MagicsWithOptions):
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
            elif (name := names_of(magic)(word.key)) == "rank":
                rank = read_number(name, word.value(self._namespace))
            elif read_switch(name, {name: word.value(self._namespace)}):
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

    @line_magic
    def spmd_sync(self, line: str) -> None:
        """Copy changed local files to the ranks' working folder.

          %spmd_sync [FOLDER]

        The default is the notebook's folder. One within it keeps its path, so after
        `%spmd_sync src` the ranks can `import src.model`. What .gitignore excludes stays here, and
        nothing is deleted there. %autoreload on the ranks, or %spmd_restart, picks up the edits.
        """
        folders, _ = self._arguments("spmd_sync", line, "[FOLDER]", range(2))
        session.current().sync(*map(self._local_path, folders))

    @line_magic
    def spmd_fetch(self, line: str) -> None:
        """Copy a file or folder back from a rank's node.

          %spmd_fetch PATH [DEST] [rank=N]

        PATH is as rank N (default 0) sees it, with its $VAR and ~, and may be a pattern such as
        plots/*.png. DEST is the copy's name, or a folder to put it in (default: the notebook's).
        """
        paths, rank = self._arguments("spmd_fetch", line, "PATH [DEST] [rank=N]", range(1, 3))
        remote = paths[0].value(self._namespace, expands=True)
        session.current().fetch(remote, *map(self._local_path, paths[1:]), rank=rank or 0)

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
        ports = [read_number("port", text) for text in texts if text != "stop"]
        if len(ports) > 1:
            raise SpmdError("%spmd_forward takes one port at a time, as in `%spmd_forward 6006`.")
        if "stop" in texts:
            urls = session.current().stop_forwarding(*ports, rank=rank)
            print(f"Closed {', '.join(urls)}" if urls else "No such port is forwarded.")
        elif ports:
            session.current().forward(ports[0], rank=rank or 0)
        else:
            print(session.current()._forwards.describe())
