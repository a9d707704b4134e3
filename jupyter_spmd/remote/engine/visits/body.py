"""Running a visit's code. IPython's own way cannot be entered while it runs the host."""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
import time
import traceback
from collections.abc import Iterator

from IPython.display import display

from ....protocol.errors import SpmdError
from ....protocol.events import Failure
from ..runtime.tracebacks import drop_our_frames, users_frames, without_torchs_frames
from ..shell.ipython import MAX_TRACEBACK_CHARS, RankShell, summary_of


def execute(shell: RankShell, code: str, cell: int) -> None:
    """In the host's variables, which for a script are its globals. A last value is displayed."""
    source = shell.transform_cell(code)  # type: ignore[no-untyped-call]
    file = f"<ipython-input-{cell}-visit>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace, statements = vars(sys.modules["__main__"]), ast.parse(source, file).body
    last = statements[-1] if statements and not source.rstrip().endswith(";") else None
    leading = statements[:-1] if isinstance(last, ast.Expr) else statements
    if namespace is not shell.user_ns and "get_ipython()" in source:
        raise SpmdError("A script has no magics and no ! lines. Write this in plain Python.")
    exec(compile(ast.Module(leading, []), file, "exec", dont_inherit=True), namespace)
    if isinstance(last, ast.Expr):
        expression = compile(ast.Expression(last.value), file, "eval", dont_inherit=True)
        if (value := eval(expression, namespace)) is not None:
            display(value)


@contextlib.contextmanager
def showing_new_figures() -> Iterator[None]:
    """matplotlib would show them at the end of the host, and with the host's own."""

    def numbers() -> set[int]:
        return set(plt.get_fignums() if (plt := sys.modules.get("matplotlib.pyplot")) else ())

    before = numbers()
    yield
    for number in sorted(numbers() - before):
        pyplot = sys.modules["matplotlib.pyplot"]
        display(pyplot.figure(number))
        pyplot.close(number)


def failure(error: BaseException) -> Failure:
    """It names no lines, since no frames are kept for the debugger."""
    drop_our_frames(error)
    frames = None if isinstance(error, SyntaxError) else users_frames(error)
    shown = frames and without_torchs_frames(frames)
    text = "".join(traceback.format_exception(None, error, shown)).rstrip()
    return Failure(summary_of(error), text[-MAX_TRACEBACK_CHARS:], time=time.time())
