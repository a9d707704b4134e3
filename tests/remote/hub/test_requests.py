"""Each request gets its handler's reply or a refusal, and none ends the hub."""

import asyncio

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.protocol import messages
from jupyter_spmd.protocol.codec import decode, encode
from jupyter_spmd.protocol.errors import Code
from jupyter_spmd.protocol.streams import StreamData, StreamMessage
from jupyter_spmd.remote.hub.requests import Dispatcher, Handler


def reply_to(request, handlers):
    sent = []
    requests = Dispatcher(handlers, lambda _, data: sent.append(data), asyncio.run, "job.log")
    requests.dispatch(b"notebook", request if type(request) is bytes else encode(request, 7))
    ((reply, number, _),) = map(decode, sent)
    assert number == 7
    return reply


def refuse(*_):
    raise SpmdError("Not now.", code=Code.BUSY)


async def refuse_later(*_):
    refuse()


def test_a_handler_serves_the_subclasses_of_its_request():
    handlers = {StreamMessage: Handler(lambda *_: messages.Done())}
    assert reply_to(StreamData(node=0), handlers) == messages.Done()


@pytest.mark.parametrize(
    "handler", [Handler(refuse), Handler(refuse_later), Handler(pytest.fail, checks=(refuse,))]
)
def test_a_refusal_keeps_its_code(handler):
    refusal = reply_to(messages.Release(), {messages.Release: handler})
    assert refusal == messages.Refused("Not now.", Code.BUSY)


def test_a_fault_of_the_hubs_own_is_logged_and_named(caplog):
    refusal = reply_to(messages.Release(), {messages.Release: Handler(lambda *_: 1 / 0)})
    assert refusal.reason.endswith("ZeroDivisionError('division by zero'). See job.log.")
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("request_", [messages.Release(), b'{"type":"Novelty","number":7}\n'])
def test_a_request_that_this_hub_lacks_names_the_way_on(request_):
    assert "older jupyter_spmd, which has no" in reply_to(request_, {}).reason
