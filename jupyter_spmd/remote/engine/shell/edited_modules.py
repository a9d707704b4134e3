"""What a rank does about modules that were edited after it imported them.

With autoreload on it reloads them, in IPython's place. Otherwise it warns.
"""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ....protocol.codec import to_json
from ....protocol.work import ImportedCode, ImportedFile
from ....transfer import atomic_files
from ..hooks.after_import import after_import
from ..hooks.source_files import Source, SourceFiles
from ..patches import Ipython
from ..runtime import stdio
from .reloading import Namespace, reload

_RELOADS = re.compile(r"\b(auto)?reload\b")
_MAX_NAMED = 5


class EditedModules:
    """Remembers the edits that have been warned of, or have failed to load. Main thread only."""

    def __init__(self, shell: InteractiveShell, files: SourceFiles) -> None:
        self._shell, self._files, self._folder = shell, files, os.getcwd()
        self._warned: set[Source] = set()
        self._broken: set[Source] = set()
        after_import("IPython.extensions.autoreload", lambda _: Ipython.AUTORELOAD.wrap(self._wrap))

    def _wrap(self, plain: Any) -> Any:
        def autoreload(magics: Any, line: str = "") -> None:
            plain(magics, line)
            self._reload(at_once=not line.split() or "now" in line.lower().split())

        return autoreload

    @property
    def _reloader(self) -> Any:
        assert self._shell.magics_manager is not None
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        return magics and magics._reloader

    def before_cell(self, code: str, warns: bool) -> None:
        """One rank `warns` for all, as thousands would swamp a shared file system."""
        self._reload()
        if warns and not _RELOADS.search(code):
            self._warn([source for _, source in self._files.changed()])

    def before_visit(self, code: str) -> None:
        """Nothing is reloaded under a running loop unless that is asked for."""
        if (stale := [each for _, each in self._files.changed()]) and not _RELOADS.search(code):
            print(
                f"Warning: the loop still runs the old {self._name(stale)}. With autoreload "
                "loaded, `%spmd at=step %autoreload now` picks up the edit."
            )

    def _warn(self, stale: list[Source]) -> None:
        if broken := [source for source in stale if source in self._broken]:
            stdio.warn(f"the ranks run the old {self._name(broken)}, as the new one fails to load.")
        if news := [source for source in stale if source not in self._warned | self._broken]:
            self._warned.update(news)
            stdio.warn(
                f"the ranks still run the old {self._name(news)}. To pick up edits and keep the "
                "variables, run `%spmd %load_ext autoreload` and `%spmd %autoreload 2`."
            )

    def _name(self, sources: list[Source]) -> str:
        names = [source.path.removeprefix(f"{self._folder}/") for source in sources]
        more = len(names) - _MAX_NAMED
        return ", ".join(names[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")

    def _reload(self, at_once: bool = False) -> None:
        """Raises the error of an edit that cannot be loaded, the first time that it is tried."""
        if not (reloader := self._reloader):
            return
        reloader.modules_mtimes.update(dict.fromkeys(self._files.imported, math.inf))
        due = {
            name: source
            for name, source in (self._files.changed() if at_once or reloader.enabled else ())
            if name not in reloader.skip_modules
            and (at_once or reloader.check_all or name in reloader.modules)
        }
        # One may need another's new code, so each gets a second try, as do those that had failed.
        waiting = due if set(due.values()) - self._broken else {}
        errors = {name: error for name in waiting if (error := self._try(name))}
        if len(errors) < len(waiting):
            errors = {name: error for name in errors if (error := self._try(name))}
        news = [error for name, error in errors.items() if due[name] not in self._broken]
        self._broken.update(due[name] for name in errors)
        if news:
            stdio.warn(f"{self._name([due[name] for name in errors])} failed to reload.")
            raise news[0]

    def _try(self, name: str) -> BaseException | None:
        module, known = sys.modules[name], self._files.imported[name]
        try:
            added = reload(module, self._importers())
        except BaseException as error:
            self._files.imported[name] = known
            if isinstance(error, KeyboardInterrupt):
                raise
            return error
        linecache.checkcache(known.path)
        self._reloader._report(f"Reloading '{name}'.")
        for each in added if self._reloader.autoload_obj else ():  # %autoreload 3
            self._shell.user_ns.setdefault(each, vars(module)[each])
        return None

    def _importers(self) -> Iterator[tuple[Namespace, str]]:
        assert self._shell.history_manager is not None
        for cell in self._shell.history_manager.input_hist_parsed:
            yield self._shell.user_ns, cell
        for name, source in self._files.in_use().items():
            with contextlib.suppress(OSError, ValueError), open(source.path) as file:
                yield vars(sys.modules[name]), file.read()

    def report(self, known: int) -> str:
        """For the notebook to compare with its own files, unless it has this checksum already."""
        inside = [s for s in self._files.in_use().values() if s.path.startswith(f"{self._folder}/")]
        reloads = bool(self._reloader and self._reloader.enabled)
        checksum = zlib.crc32(repr((sorted(inside), reloads)).encode()) if inside or reloads else 0
        if checksum == known:
            return ""
        files = []
        for source in inside:
            with contextlib.suppress(OSError):  # it is gone
                name, stamp = self._name([source]), atomic_files.stamp(os.stat(source.path))
                files.append(ImportedFile(name, source.digest, stamp))
        return to_json(ImportedCode(tuple(files), reloads, checksum))
