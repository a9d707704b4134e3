"""The hub's part in pulls and pushes: it puts the notebook's requests to the nodes."""

from __future__ import annotations

from collections.abc import Awaitable

from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.transfers import OpenPush, PushOpened, ReadPayload
from ..core import Core
from ..rank_set import RankSet
from ..refusals import explain_death
from ..requests import Caller

_TIMEOUT_S = 50  # so that the notebook hears why before it gives up


def _ranks_of(core: Core) -> RankSet:
    """The notebook's, unless a script has paused for this."""
    return core.state.current if core.state.current.between_steps else core.state.notebook


async def read_payload(core: Core, request: ReadPayload, caller: Caller) -> None:
    notebook, ranks = _ranks_of(core), frozenset({request.rank})
    if core.state.script and not notebook.is_script:
        raise SpmdError("A script has started since. Pull again.")
    for frame in await core.agents.exchange(notebook, request, ranks, timeout=_TIMEOUT_S):
        caller.reply(frame.message, frame.payload)
        return
    if ranks <= notebook.dead:
        raise SpmdError(f"Nothing was pulled: {explain_death(notebook, ranks)}")
    raise SpmdError(f"Nothing was pulled: rank {request.rank} did not answer. Try again.")


def open_push(core: Core, push: OpenPush, caller: Caller) -> Awaitable[Message]:
    """It is sent on at once, since the task that unpacks a small push is right behind it."""
    notebook = _ranks_of(core)
    frames = core.agents.exchange(notebook, push, push.ranks, caller.payload, _TIMEOUT_S)

    async def combine() -> Message:
        opened = []
        for frame in await frames:
            if not isinstance(frame.message, PushOpened):
                return frame.message  # a refusal
            opened.append(frame.message)
        if len(opened) < len(set(map(notebook.node_of, push.ranks))):
            raise SpmdError("A node was lost. See %spmd_status.")
        endpoints = tuple(endpoint for each in opened for endpoint in each.endpoints)
        return PushOpened(endpoints, min(each.stored for each in opened))

    return combine()
