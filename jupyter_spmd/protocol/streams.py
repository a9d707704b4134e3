"""Work for a node's agent, which needs no rank and so goes on beside any cell.

Each request opens a stream of bytes between the notebook and the agent. The hub sees only the
messages below. What the two ends say about files through a stream is in `transfer/file_copy.py`.
"""

from __future__ import annotations

from .codec import Message


class StreamMessage(Message, kw_only=True):
    """The base of what the hub passes between the notebook and that node's agent."""

    node: int
    stream: str = ""  # random, so that nothing meant for an earlier notebook reaches a later one


class StreamOpened(StreamMessage):
    """The base of the notebook's requests."""


class SyncFolder(StreamOpened):
    folder: str  # within the working folder
    token: str  # names the markers by which the machines find out what they share
    source: str = ""  # before a script, the folder's path on the notebook's machine


class FetchPath(StreamOpened):
    path: str  # a template for `expand`
    rank: int


class DialPort(StreamOpened):
    """Once connected, the agent writes its host name. The rest is the server's."""

    port: int


class StreamData(StreamMessage):
    """Its payload is the data. None at all means that the sender has no more, but still reads."""


class StreamCredit(StreamMessage):
    arrived: int = 0  # bytes that have left the link
    read: int = 0  # bytes that have also left the receiver's memory


class StreamClosed(StreamMessage):
    problem: str = ""
    is_answer: bool = False  # it lies with the request, not with the link or the node
