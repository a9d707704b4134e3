"""The hub's record of which notebook or terminal is at each rank's prompt.

A rank is held from a claim until it runs on for good. Without an owner, only `input()` and a
`breakpoint()` that nobody has opened yet go on waiting; any other stop is ended at once.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ...protocol import events
from ...protocol.events import Onward, TaskKind
from ...protocol.messages import Answer, Claim, Halt, Reply
from ...protocol.ranks import Ranks, name_ranks
from .core import Core
from .rank_set import RankSet
from .requests import Caller
from .tasks import TaskRecord


class PromptOwners:
    """Owns the claims on the current rank set's prompts, and answers for those who have gone."""

    def __init__(self, core: Core) -> None:
        self._core = core
        core.listeners.append(self._after)
        self._muted: set[int] = set()  # running tasks whose debugger was quit at a breakpoint
        self.by_rank: dict[int, bytes] = {}
        self._debugged: set[int] = set()  # held by a debugger, and not just for one `input()`
        self._unopened: set[int] = set()

    @property
    def _ranks(self) -> RankSet:
        return self._core.state.current

    def hold(self, peer: bytes, ranks: Collection[int]) -> None:
        self.by_rank |= dict.fromkeys(ranks, peer)
        self._debugged.update(ranks)
        self._unopened.difference_update(ranks)

    def withdraw(self, rank: int) -> None:
        self._forget(frozenset({rank}))

    def claim(self, claim: Claim, caller: Caller) -> Claim:
        """Grant the ranks that are at a prompt and are nobody else's."""
        peer, wanted = caller.peer, claim.ranks & self._ranks.prompting
        granted = frozenset(rank for rank in wanted if self.by_rank.get(rank, peer) == peer)
        self.by_rank |= dict.fromkeys(granted, peer)
        self.hold(peer, [rank for rank in granted if self._ranks.ranks[rank].stop])
        return Claim(granted)

    def answer(self, answer: Answer, caller: Caller) -> None:
        self._pass_on(replace(answer, ranks=answer.ranks & self._held_by(caller.peer)))

    def halt(self, halt: Halt, caller: Caller) -> None:
        self._send(replace(halt, ranks=halt.ranks & self._held_by(caller.peer)))

    def let_go(self, peer: bytes, vanished: bool) -> None:
        held = self._held_by(peer)
        debugged = held & self._debugged
        self._forget(held)
        for task in self._ranks.running_tasks() if vanished else ():
            if task.kind is TaskKind.CELL and (left := debugged & task.busy):
                text = f"The debugger on {name_ranks(left)} went away, so the cell ran on."
                self._core.emit(events.Notice(text, task=task.number), self._ranks)
        prompting = self._ranks.prompting
        stopped = frozenset(rank for rank in debugged & prompting if self._ranks.ranks[rank].stop)
        self._pass_on(Answer(stopped, reply=Reply.QUIT))
        # They are stepping, watching breakpoints or running a command. Their next stop ends that.
        self._send(Halt(debugged - stopped, abandon=True))

    def end_prompts(self, task: TaskRecord) -> None:
        """After an interrupt, whose signal reaches only a rank's main thread."""
        self._pass_on(Answer(frozenset(task.busy), reply=Reply.CONTINUE))

    def end_questions(self) -> None:
        """With no notebook, `input()` would wait for ever."""
        ranks = self._ranks.ranks
        unheld = self._ranks.prompting - self.by_rank.keys()
        self._pass_on(Answer(frozenset(r for r in unheld if not ranks[r].stop), reply=Reply.QUIT))

    def _after(self, event: events.Event, rank_set: RankSet) -> None:
        match event:
            case events.DebuggerOpened(at_breakpoint=True) if event.task not in self._muted:
                self._unopened |= event.ranks - self._debugged
            case events.Prompted():
                unwanted = event.ranks - self.by_rank.keys() - self._unopened
                stopped = frozenset(rank for rank in unwanted if self._ranks.ranks[rank].stop)
                self._pass_on(Answer(stopped, reply=Reply.QUIT))
            case events.Answered():
                self._forget(event.ranks - self._debugged)
            case events.DebuggerClosed() if not event.onward.stays:
                self._forget(event.ranks)
                if event.onward is Onward.MUTE and (task := rank_set.running.get(event.task)):
                    self._muted = self._muted.intersection(rank_set.running) | {task.number}
                    late = frozenset(self._unopened & task.busy)
                    self._unopened -= late
                    self._pass_on(Answer(late, reply=Reply.QUIT))
            case events.Finished() if self.by_rank or self._debugged or self._unopened:
                self._forget(event.ranks)

    def _held_by(self, peer: bytes) -> Ranks:
        return frozenset(rank for rank, owner in self.by_rank.items() if owner == peer)

    def _forget(self, ranks: Ranks) -> None:
        for rank in ranks:
            self.by_rank.pop(rank, None)
        self._debugged -= ranks
        self._unopened -= ranks

    def _pass_on(self, answer: Answer) -> None:
        if answer.ranks and (ranks := answer.ranks & self._ranks.prompting):
            for task in self._ranks.running_tasks():
                if answered := ranks & task.busy:
                    self._core.emit(events.Answered(task=task.number, ranks=answered), self._ranks)
            self._send(replace(answer, ranks=ranks))

    def _send(self, message: Answer | Halt) -> None:
        self._core.agents.send(self._ranks, message, message.ranks)
