"""One pdb prompt for all of a task's stopped ranks. It adds `ranks`, `rank N` and `all`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...output.allowance import Allowance
from ...output.ranklog import RankLog
from ...output.replies import group_replies
from ...output.transcript import Transcript
from ...protocol import events, messages
from ...protocol.errors import SpmdError
from ...protocol.events import Onward, RankState
from ...protocol.messages import Answer, Reply
from ...protocol.ranks import Ranks, format_ranks, name_ranks, ranks_by_value
from ..connection.requests import HubConnection

_REPLY_CHARS = 100_000
_PLACES_SHOWN = 8
# Narrow, so that `rank + 1` and `all(x)` stay Python.
_SWITCH = re.compile(r"rank\s+\[?([0-9]{1,9})\]?", re.IGNORECASE)
_SWITCH_OR_ASSIGN = re.compile(r"rank\s*=\s*([0-9]{1,9})")
_ALL = re.compile(r"all(?:\s+([^\s(=].*))?", re.IGNORECASE | re.DOTALL)
_COMMANDS = (
    "`ranks` lists the ranks, `rank N` switches, `all COMMAND` runs on all that are stopped."
)


class Debugger:
    """Owns the ranks that this debugger holds, and the one in focus. The user's thread calls it."""

    def __init__(self, connection: HubConnection, transcript: Transcript, echo: bool) -> None:
        """With `echo`, it also shows what its ranks print between stops."""
        self._connection, self._transcript, self._echo = connection, transcript, echo
        self.held: set[int] = set()
        self.focus: int | None = None
        self.dead: set[int] = set()
        self._due: set[int] = set()  # expected back at a prompt
        self._streaming: int | None = None  # shown as it comes; the others' text is collected
        self._collected: dict[int, RankLog] = {}
        self._followers: Ranks = frozenset()  # they go on if the focus does
        self._carry_on: set[int] = set()  # in mid-step when the user continued
        self._repeat = ""
        self._left_out: Ranks = frozenset()
        self._explained = False
        self._allowance = Allowance()

    @property
    def stopped(self) -> Ranks:
        return frozenset(
            self.held & self._transcript.prompts.keys() & self._transcript.stops.keys()
        )

    @property
    def _verb(self) -> str:
        return "ended" if self._transcript.kind is events.TaskKind.DEBUG else "stopped"

    @property
    def is_busy(self) -> bool:
        """Whether a command is still running, other than on ranks that wait for stopped ones."""
        states = self._transcript.states
        return any(states[rank] is RankState.RUNNING for rank in self._due)

    def event(self, event: events.Event) -> None:
        if not (ranks := event.ranks & self.held):
            return
        match event:
            case events.Text() | events.Display():
                stepping = (
                    self._streaming if self._connection.ui.frontend.logs_above_prompts else None
                )
                for rank in ranks:
                    if self._echo or rank == stepping or rank in self._transcript.stops:
                        self._show(rank, event)
            case events.DebuggerOpened() if event.at_breakpoint:
                self._carry_on -= ranks
            case events.Prompted():
                self._due -= ranks
                if late := ranks & self._carry_on:
                    self._carry_on -= late
                    self._send(late, reply=Reply.CONTINUE)
            case events.DebuggerClosed():
                self._closed(ranks, event.onward)
            case events.Finished():
                self._finished(ranks, event)

    def _show(self, rank: int, event: events.Text | events.Display) -> None:
        if rank == self._streaming:
            if shown := self._allowance.admit(event):
                self._connection.ui.frontend.show(shown)
        elif rank not in self._carry_on:
            log = self._collected.setdefault(rank, RankLog(_REPLY_CHARS))
            log.write(event.text) if isinstance(event, events.Text) else log.display(event, None)

    def _closed(self, ranks: Ranks, onward: Onward) -> None:
        if onward is Onward.STEP:
            return
        self._due -= ranks
        self._carry_on -= ranks
        if not onward.stays:
            self.held -= ranks
        if self.focus in ranks:
            self.flush()
            self._streaming = None
            if onward in (Onward.QUIT, Onward.MUTE):
                self.leave()
            else:
                self._carry_on |= self._due - self._followers
                self._send(self._followers & self.stopped, reply=Reply.CONTINUE)
                self._due.clear()
            self._followers = frozenset()
            if onward is Onward.MUTE:
                print("The ranks run on, and ignore breakpoint() for the rest of the cell.")

    def _finished(self, ranks: Ranks, event: events.Finished) -> None:
        self.flush()
        self.held -= ranks
        self._due -= ranks
        self._carry_on -= ranks
        news = f"The cell has ended on {name_ranks(ranks)}."
        if event.failure and event.failure.summary == events.RESTARTED:
            news = "The ranks were restarted."
        elif event.state is RankState.DEAD and event.failure:
            news = f"{name_ranks(ranks).capitalize()} died: it {event.failure.summary}."
            self.dead |= ranks
        elif event.state is RankState.FAILED and event.failure:
            news = f"The cell failed on {name_ranks(ranks)}: {event.failure.summary}"
        if self.focus in ranks or event.state is not RankState.DONE:
            print(news, flush=True)

    def flush(self) -> None:
        text = group_replies(self._collected)
        if text and (shown := self._allowance.admit(events.Text(f"{text}\n"))):
            self._connection.ui.frontend.show(shown)
        self._collected = {}

    def leave(self) -> None:
        if self.held:
            self.held, self._due, self._carry_on = set(), set(), set()
            self._connection.send(messages.Leave())

    def take(self, ranks: Ranks, focus: int | None = None) -> None:
        """Ranks that have stopped, and that the hub has granted."""
        if not ranks:
            return
        first = not self.stopped and not self._due
        self.held |= ranks
        self._announce(ranks)
        if first:
            self._switch(min(ranks) if focus is None else focus)

    def _announce(self, ranks: Ranks) -> None:
        places = ranks_by_value({rank: self._transcript.stops[rank].where for rank in ranks})
        lines = [f"[{format_ranks(r)}] {self._verb} at {place}" for place, r in places.items()]
        if lines[_PLACES_SHOWN:]:
            lines[_PLACES_SHOWN:] = ["… and elsewhere"]
        if len(self._transcript.busy) > 1 and not self._explained:
            self._explained = True
            lines.append(_COMMANDS)
        print("\n".join(lines), flush=True)

    def settle(self) -> bool:
        """Before a prompt: whether the focus is at one. If not, it moves to a rank that is."""
        self.flush()
        if self.focus in self.stopped:
            return True
        if self.focus in self._due:
            print(
                f"Rank {self.focus} is waiting for ranks that are stopped, and goes on when they "
                "do. `all n` steps them together."
            )
        self._switch(min(self.stopped))
        return False

    def obey(self, line: str) -> None:
        assert self.focus is not None
        self._allowance.renew()
        prompts = self._transcript.prompts
        if not (asked := prompts[self.focus]).command:  # such as `cl`'s, which `all` asks of all
            self._send((r for r in self.stopped if prompts[r].prompt == asked.prompt), line)
            return
        command = line.strip() or self._repeat
        self._repeat = ""
        if command.lower() == "ranks":
            print(self._list_ranks())
        elif switch := _SWITCH.fullmatch(command):
            self._go_to(int(switch[1]))
        elif switch := _SWITCH_OR_ASSIGN.fullmatch(command):
            print(f"*** `rank {switch[1]}` switches, and `!{command}` sets the variable.")
        elif not (to_all := _ALL.fullmatch(command)):
            self._followers = self.stopped - {self.focus}
            self._streaming = self.focus
            self._send([self.focus], line)
        elif not to_all[1] or to_all[1].split()[0] in ("all", "ranks", "interact", "commands"):
            print("*** `all` takes one pdb command, as in `all p x.shape` or `all n`.")
        else:
            self._repeat, self._followers, self._streaming = command, frozenset(), None
            self._send_to_all(to_all[1])

    def _send_to_all(self, command: str) -> None:
        ready = {rank for rank in self.stopped if self._transcript.prompts[rank].command}
        if (left_out := self._transcript.busy - ready) and left_out != self._left_out:
            print(f"Left out, since not at this prompt: {name_ranks(left_out)}.", flush=True)
        self._left_out = left_out
        self._send(ready, command)

    def halt(self) -> None:
        """Bring the ranks that are running a command back to the prompt."""
        self._connection.send(messages.Halt(frozenset(self._due), abandon=True))

    def end_of_file(self) -> None:
        self._send(self.stopped & {self.focus}, reply=Reply.END_OF_FILE)

    def _go_to(self, rank: int) -> None:
        state = self._transcript.states.get(rank)
        if rank in self.stopped:
            self._switch(rank)
        elif state is None:
            others = name_ranks(self._transcript.states)
            print(f"*** Rank {rank} is not here: this prompt serves {others}.")
        elif not state.busy:
            print(f"*** The cell has ended on rank {rank} ({state.value}).")
        else:
            request = messages.Debug(rank, task=self._transcript.task)
            try:
                self._connection.call(request, messages.Debugging)
            except SpmdError as error:
                print(f"*** {error}")
                return
            self.held.add(rank)
            self._due.add(rank)
            self.focus = self._streaming = rank

    def _switch(self, rank: int) -> None:
        self.focus = self._streaming = rank
        if self._transcript.prompts[rank].command:
            self._send([rank], reply=Reply.SHOW)

    def _list_ranks(self) -> str:
        report = self._connection.call(messages.GetStatus(), messages.StatusReport)
        groups: dict[tuple[str, str], list[int]] = {}
        for status in report.ranks:
            state = self._verb if status.state is RankState.PAUSED else status.state.value
            groups.setdefault((state, status.detail), []).append(status.rank)
        labels = {key: f"[{format_ranks(ranks)}]" for key, ranks in groups.items()}
        width = max(map(len, labels.values()))
        return "\n".join(
            f"{'>' if self.focus in groups[key] else ' '} {label:<{width}} {' '.join(key)}".rstrip()
            for key, label in labels.items()
        )

    def _send(self, ranks: Iterable[int], text: str = "", reply: Reply = Reply.TEXT) -> None:
        if chosen := frozenset(ranks):
            self._due |= chosen
            self._transcript.apply(events.Answered(ranks=chosen))
            self._connection.send(Answer(chosen, text, reply))
