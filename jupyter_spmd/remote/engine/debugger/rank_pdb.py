"""IPython's debugger, for one thread in one task of a rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from ....protocol.events import DebuggerClosed, DebuggerOpened, Event, Onward, Prompted
from ....protocol.messages import Answer, Reply
from ....protocol.ranks import Ranks
from ...common.stacks import describe_frame, is_library, is_users
from ..runtime import stdio
from ..runtime.interrupts import InterruptGate
from ..runtime.prompts import Prompts
from . import frames
from .commands import Commands

_NO_PROMPT = (
    "breakpoint() needs a prompt, and this front end cannot show one. Run the cell in JupyterLab, "
    "Notebook or VS Code, or take the breakpoint out."
)


@dataclass(eq=False)
class Context:
    """What the debuggers of one task share."""

    gate: InterruptGate
    prompts: Prompts
    publish: Callable[[Event], None]
    only_among: Callable[[Ranks], contextlib.AbstractContextManager[Any]]
    muted: bool = False  # breakpoint() is ignored
    ended: bool = False
    halt_wanted: bool = False


class RankPdb(Commands):
    """Owns the stepping state of the thread that it has stopped, which alone calls it."""

    def __init__(self, shared: Context) -> None:
        super().__init__(nosigint=True)
        self._shared = shared
        self.is_open = self.evaluating = False
        self._began_at_breakpoint = False
        self._unasked = False  # the next stop is one that no debugger is waiting for
        self._live: list[FrameType] = []  # the stack, unless this is a post-mortem
        self._in_own_code = False  # whether to select the innermost frame that is not a library's
        self._interrupts_seen = 0
        self._to_raise: BaseException | None = None

    def set_trace(self, frame: FrameType | None = None, **_: Any) -> None:
        self.stop(frames.callers(frame or sys._getframe(1)), at_breakpoint=True)

    def stop(self, stack: list[FrameType], at_breakpoint: bool, header: str = "") -> None:
        """Prompt now. pdb's own way waits for the next line, which a sleep may put off for long."""
        if self.is_open or (at_breakpoint and self._shared.muted):
            return
        sys.settrace(None)
        self.reset()
        self.botframe = stack[0]
        self._began_at_breakpoint |= at_breakpoint
        with self._opened(stack, at_breakpoint, in_own_code=not at_breakpoint):
            if header:
                self.message(header)
            self.interaction(stack[-1], None)
        self._raise_what_is_due()

    def run(self, *arguments: Any, **options: Any) -> None:
        """For `%run -d` and `%%debug`. IPython's last call, with no code, is to leave pdb."""
        self.rcLines.clear()
        if arguments[0]:
            self.onward, self._unasked = Onward.STEP, True
            super().run(*arguments, **options)

    def interaction(self, frame: FrameType | None, subject: Any) -> None:
        if self.is_open:
            super().interaction(frame, subject)
        elif not self._shared.muted:  # pdb's and ipdb's own post_mortem come straight here
            traceback = getattr(subject, "__traceback__", subject)
            with self._opened([], at_breakpoint=True, traceback=traceback):
                super().interaction(frame, subject if hasattr(self, "do_exceptions") else traceback)
            self._raise_what_is_due()

    def post_mortem(self, error: BaseException, in_own_code: bool) -> None:
        self.reset()
        assert error.__traceback__ is not None
        self.botframe = error.__traceback__.tb_frame
        # Given the exception, pdb can also walk its causes. Older ones take only a traceback.
        subject = error if hasattr(self, "do_exceptions") else error.__traceback__
        with self._opened([], False, in_own_code, error.__traceback__):
            self.interaction(None, subject)
        self._raise_what_is_due()

    @contextlib.contextmanager
    def _opened(
        self,
        stack: list[FrameType],
        at_breakpoint: bool = False,
        in_own_code: bool = False,
        traceback: TracebackType | None = None,
    ) -> Iterator[None]:
        shared = self._shared
        at_breakpoint, self._unasked = at_breakpoint or self._unasked, False
        with shared.prompts.turn, stdio.fresh():
            self._live, self._in_own_code, self.stdout = stack, in_own_code, sys.stdout
            shown, selected = self.get_stack(None, traceback)
            self._interrupts_seen, self.onward = shared.gate.count, Onward.STEP
            try:
                self.is_open = shared.prompts.in_debugger = True
                shared.halt_wanted = False
                shared.publish(DebuggerOpened(describe_frame(*shown[selected]), at_breakpoint))
                yield
            finally:
                self._close()

    def _close(self) -> None:
        shared, stack, self._live = self._shared, self._live, []
        self.is_open = shared.prompts.in_debugger = False
        shared.prompts.leaving = None
        if self._was_interrupted:  # pdb swallows whatever a command raises
            self._to_raise = shared.gate.last_raised()
        if self._to_raise or (not stack and self.onward is not Onward.QUIT):
            self.onward = Onward.CONTINUE
        elif self.onward is Onward.QUIT and self._began_at_breakpoint:
            self.onward, shared.muted = Onward.MUTE, True
        if not self.onward.stays:
            self.detach()
        shared.publish(DebuggerClosed(self.onward))
        for frame in stack:
            traced = self.onward.stays and frames.runs_for_user(frame)
            frame.f_trace = self.trace_dispatch if traced else None
        if self.onward.stays:
            sys.settrace(self.trace_dispatch)

    def detach(self) -> None:
        if sys.gettrace() == self.trace_dispatch:
            sys.settrace(None)
        self.clear_all_breaks()
        self._began_at_breakpoint = False

    @property
    def _was_interrupted(self) -> bool:
        return self._shared.gate.count != self._interrupts_seen

    def _raise_what_is_due(self) -> None:
        if self._to_raise:
            try:
                raise self._to_raise
            finally:
                self._to_raise = None

    def get_stack(self, frame: Any, traceback: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack = [(each, each.f_lineno) for each in self._live]
        if not stack:
            stack = super().get_stack(frame, traceback)[0]
        cells = (at for at, (each, _) in enumerate(stack) if is_users(each.f_code.co_filename))
        stack = [e for e in stack[next(cells, 0) :] if not frames.is_machinery(e[0])] or stack
        own = [at for at, (each, _) in enumerate(stack) if not is_library(each.f_code.co_filename)]
        return stack, own[-1] if own and self._in_own_code else len(stack) - 1

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._shared.ended or not self.onward.stays:
            sys.settrace(None)
            return None
        if event == "call" and not frames.runs_for_user(frame):
            return None
        if event in ("call", "return") and frames.is_statement(frame):
            # So that stepping goes from one statement to the next, as in a script.
            if event == "call" and self.onward is Onward.STEP and frame is not self.stopframe:
                self.set_until(frame, max(self.stoplineno, 0))
            return self.trace_dispatch
        follow = super().trace_dispatch(frame, event, arg)
        self._raise_what_is_due()
        return follow

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if self.stop_here(frame):
            with self._opened(frames.callers(frame)):
                super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        with self._opened(frames.callers(frame)):
            super().user_line(frame)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        with self._opened(frames.callers(frame)):
            super().user_return(frame, return_value)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        # Stopping for an interrupt would keep it from ending the cell.
        if issubclass(exc_info[0], Exception):
            with self._opened(frames.callers(frame)):
                super().user_exception(frame, exc_info)

    def _cmdloop(self) -> None:
        self.preloop()
        resumed = False
        while not (resumed or self._was_interrupted):
            try:
                resumed = self._obey(self._next_command())
            except KeyboardInterrupt:
                self.message("--KeyboardInterrupt--")

    def _next_command(self) -> Answer:
        prompts = self._shared.prompts
        if self.cmdqueue:
            return Answer(text=self.cmdqueue.pop(0))
        if prompts.leaving:
            return Answer(reply=prompts.leaving)
        return prompts.ask(Prompted(self.prompt, command=True))

    def _obey(self, answer: Answer) -> bool:
        """Whether the rank is to run on."""
        match answer.reply:
            case Reply.TEXT:
                return self._run_command(answer.text, answer.ranks)
            case Reply.SHOW:
                self.print_stack_entry(self.stack[self.curindex])
                return False
            case Reply.CONTINUE:
                self.set_continue()
            case Reply.NO_PROMPT:
                self._to_raise = RuntimeError(_NO_PROMPT)
            case _:
                self.onward = Onward.QUIT
        return True

    def _run_command(self, line: str, given_to: Ranks) -> bool:
        assert self.curframe is not None
        if line.strip() in ("exit()", "quit()"):  # which Python 3.13 would call
            line = "quit"
        try:
            self.evaluating = True
            with (
                self._shared.only_among(given_to),
                frames.assignments_kept(self.curframe, self.variables),
            ):
                return bool(self.onecmd(self.precmd(line)))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a typo must not end the cell
            self.error(f"{type(error).__name__}: {error}")
            return False
        finally:
            self.evaluating = False
