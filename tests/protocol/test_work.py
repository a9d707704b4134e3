"""Work and results on their way through a hub that does not know them."""

from dataclasses import dataclass

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.protocol.codec import Message, decode, encode
from jupyter_spmd.protocol.events import Text, read_events
from jupyter_spmd.protocol.messages import Run
from jupyter_spmd.protocol.ranks import Ranks
from jupyter_spmd.protocol.work import Cell, PostMortem, Procedure, Script
from jupyter_spmd.remote.engine.calls import Procedures


@dataclass(frozen=True)
class Counted:
    ranks: Ranks


@dataclass(frozen=True)
class Count(Procedure[Counted]):
    among: Ranks
    above: int


def sent(work):
    return decode(encode(Run(frozenset({0}), work))).message.work


@pytest.mark.parametrize("work", [Cell("1"), Script("a.py", ("-x",), False), PostMortem()])
def test_work_arrives_as_its_own_kind(work):
    assert sent(work) == work


def test_a_new_procedure_needs_only_its_declaration_and_its_handler():
    engine = Procedures()
    call = sent(Count(frozenset({1, 2, 5}), above=1).as_call())
    with pytest.raises(SpmdError, match="older jupyter_spmd, which has no Count"):
        engine.read(call)
    engine.register(Count, lambda it: Counted(frozenset(r for r in it.among if r > it.above)))
    result = engine.perform(engine.read(call))
    assert Count.read_results({0: result, 1: ""}) == {0: Counted(frozenset({2, 5}))}


def test_a_journal_opens_with_events_of_a_later_release():
    lines = [b'{"type":"Metric","number":1,"task":1}', encode(Text("a", task=1))]
    assert list(read_events(lines, [1])) == [Text("a", task=1)]


def test_two_messages_cannot_share_a_name(monkeypatch):
    monkeypatch.setattr(Message, "types", dict(Message.types))
    with pytest.raises(AssertionError, match="would have one name"):
        type("Text", (Message,), {})
