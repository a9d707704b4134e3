"""Making this process what `python -u FILE` or `python -u -m MODULE` would be."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import difflib
import gc
import io
import os
import pkgutil
import runpy
import string
import sys
import tempfile
import traceback
import types
from collections.abc import Callable
from functools import partial
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader

from ....protocol.errors import SpmdError
from ....protocol.expansion import expand, unset_in
from ....protocol.work import Script
from ...paths import BUNDLE
from ..runtime.import_caches import invalidate_import_caches

RUNPY = runpy.run_path.__code__.co_filename
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_run_as_main = vars(runpy)["_run_module_as_main"]  # what the interpreter itself calls for -m


def prepare(script: Script) -> Callable[[], object]:
    """Returns what runs it."""
    env = os.environ
    # A shell would drop the word, and the script would take the next one for it.
    for name in unset_in((script.target, *script.arguments), env):
        raise SpmdError(
            f"${name} is not set on the ranks. Write {{{name}}} for the notebook's variable, "
            f"or '${name}' for the text itself."
        )
    target = expand(script.target, env)
    # torchrun has a macro of its own, for arguments that the shell has left alone.
    arguments = [
        string.Template(expand(word, env)).safe_substitute(local_rank=env["LOCAL_RANK"])
        for word in script.arguments
    ]
    if script.enters:
        os.chdir(script.folder)
        os.environ["PWD"] = script.folder
    elif not script.is_module:
        target = os.path.join(script.folder, target)
    tempfile.tempdir = None  # the fork server's may not be this run's TMPDIR
    sys.argv = ["-m" if script.is_module else target, *arguments]
    sys.orig_argv = [sys.executable, "-u", *["-m"] * script.is_module, target, *arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    for name in ("__IPYTHON__", "display"):
        vars(builtins).pop(name, None)
    if script.is_module:
        _import_from(script.folder or os.getcwd())
        return partial(_run_as_main, target)
    path = os.path.join(os.getcwd(), target)
    if pkgutil.get_importer(path):  # a folder or a zip
        _import_from(path)
        return partial(_run_as_main, "__main__", False)
    source = _read(path)
    _import_from(os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def call_excepthook(error: BaseException) -> None:
    try:
        with contextlib.suppress(SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
    except Exception as problem:  # noqa: BLE001 - the first error matters more
        print("Error in sys.excepthook:", file=sys.stderr)
        traceback.print_exception(problem, chain=False)


def wind_up() -> None:
    """What Python does as it ends, short of ending."""
    # multiprocessing's handler would wait for pools that nothing has told to stop.
    joins_children = getattr(sys.modules.get("multiprocessing.util"), "_exit_function", None)
    if joins_children:
        atexit.unregister(joins_children)
    atexit._run_exitfuncs()
    if joins_children:
        atexit.register(joins_children)
    for file in (each for each in gc.get_objects() if type(each) in _FILES):
        with contextlib.suppress(OSError, ValueError):  # it is closed
            file.flush()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        hint = "Name a file beside the notebook or on the nodes, or a module with -m."
        folder, name = os.path.split(path)
        with contextlib.suppress(OSError):
            others = [each for each in os.listdir(folder) if each.endswith(".py") and each != name]
            if close := difflib.get_close_matches(name, others, 1, 0.75):
                hint = f"Did you mean {close[0]}?"
        raise SpmdError(f"{path} cannot be read ({error.strerror}). {hint}") from None


def _import_from(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry not in ("", BUNDLE)]
    invalidate_import_caches()
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path.insert(0, folder)
    # The fork server's imports must not hide the user's modules, such as a comm.py or a trace.py.
    with contextlib.suppress(OSError):
        names = {name.removesuffix(".py") for name in os.listdir(folder)}
        hidden = {name for name in names & sys.modules.keys() if _is_hidden(name, folder)}
        for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
            del sys.modules[name]


def _is_hidden(name: str, folder: str) -> bool:
    loaded, own = getattr(sys.modules[name], "__spec__", None), PathFinder.find_spec(name, [folder])
    if name == "jupyter_spmd" or not (loaded and loaded.has_location and own and own.origin):
        return False
    return os.path.realpath(own.origin) != os.path.realpath(str(loaded.origin))
