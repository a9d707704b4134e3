"""What pulls, pushes and the fetching of a trace have in common."""

from __future__ import annotations

import contextlib
import keyword
import platform
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...output.transcript import Transcript
from ...protocol import messages
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.events import RankState
from ...protocol.ranks import Ranks
from ...protocol.work import Procedure
from ..cells.calls import describe_problems
from ..cells.follower import Follower
from ..cells.results import CellInterrupted
from ..connection.requests import HubConnection
from ..ui.frontend import View
from ..ui.progress import ProgressLine
from .direct import DirectConnector


def check_names(names: Iterable[str], remedy: str) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise SpmdError(f"{str(name)[:40]!r} is not a variable's name. {remedy}")


@dataclass(frozen=True)
class Steps:
    """Runs the steps of one pull or push on the ranks."""

    connection: HubConnection
    verb: str
    names: tuple[str, ...]
    connector: DirectConnector
    progress: ProgressLine

    @property
    def same_python(self) -> bool:
        minors = {node.python_version.rpartition(".")[0] for node in self.connector.link.nodes}
        return minors == {".".join(platform.python_version_tuple()[:2])}

    @property
    def quoted(self) -> str:
        return f"`{'`, `'.join(self.names)}`"

    def run(
        self, ranks: Ranks, step: Procedure[Any], view: View | None = None, at_once: bool = False
    ) -> Transcript:
        follower = Follower(self.connection, view or View())
        transcript = follower.follow(messages.Run(ranks, step.as_call(), at_once=at_once))
        # The step may have ended before the interrupt reached it. The next one must not begin.
        if follower.interrupts and transcript.ranks_in(RankState.DONE) == ranks:
            if not step.is_interruptible:
                raise CellInterrupted(
                    f"The ranks had already been given {self.quoted}.", transcript
                )
            raise self._interrupted(transcript)
        return transcript

    def _interrupted(self, transcript: Transcript) -> CellInterrupted:
        said = f"The {self.verb} was interrupted, and nothing was changed."
        return CellInterrupted(said, transcript)

    def check(self, transcript: Transcript, hint: str = "") -> Transcript:
        if transcript.ranks_in(RankState.INTERRUPTED) or not transcript.ended:
            raise self._interrupted(transcript)
        if problems := describe_problems(transcript):
            raise SpmdError(
                f"Nothing was {self.verb.rstrip('e')}ed. {problems}{hint and chr(10)}{hint}"
            )
        return transcript


@contextlib.contextmanager
def transfer(connector: DirectConnector, verb: str, names: Iterable[str]) -> Iterator[Steps]:
    link = connector.link
    with link.connected() as connection, ProgressLine(link.ui, quiet=False) as progress:
        try:
            yield Steps(connection, verb, tuple(names), connector, progress)
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:
                raise
            # The frames' memoryviews would keep a bytearray from being resized.
            traceback.clear_frames(interrupt.__traceback__)
            raise Interrupted(f"The {verb} was interrupted, and nothing was changed.") from None
