"""Work for a node's agent, which needs no rank and so goes on beside any cell."""

from __future__ import annotations

from dataclasses import dataclass

from .codec import Message


@dataclass(frozen=True, kw_only=True)
class Errand(Message):
    """The base of what the hub passes between the notebook and that node's agent."""

    node: int
