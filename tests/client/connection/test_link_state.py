"""The link's state machine, on a clock that the test sets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd import SpmdError
from jupyter_spmd.client.connection.link_state import LinkEvent, LinkMachine, Phase
from jupyter_spmd.transport.base import NeedsUser, TransportError


class Link(LinkMachine):
    def __init__(self):
        self.now = 1000.0
        super().__init__(clock=lambda: self.now)

    def hears(self, *news):
        """Returns the phase after each."""
        return [self.note(each).phase for each in news]


@pytest.fixture
def link():
    link = Link()
    assert link.hears(LinkEvent.DIALLED, LinkEvent.ATTACHED) == [Phase.ATTACHING, Phase.CONNECTED]
    return link


def test_a_drop_while_first_attaching_means_starting_over():
    link = Link()
    assert link.hears(LinkEvent.DIALLED, LinkEvent.HEARD, LinkEvent.DROPPED)[1:] == [
        Phase.ATTACHING,
        Phase.DETACHED,
    ]
    assert not link.state.is_resumable
    assert link.hears(LinkEvent.ATTACHED) == [Phase.DETACHED]


def test_silence_needs_no_new_connection(link):
    assert link.hears(LinkEvent.WENT_SILENT, LinkEvent.HEARD) == [Phase.SILENT, Phase.CONNECTED]
    assert not link.wake.is_set()


def test_after_a_drop_it_is_connected_only_once_the_hub_is_heard(link):
    assert link.hears(LinkEvent.DROPPED, LinkEvent.DIALLED, LinkEvent.HEARD) == [
        Phase.DOWN, Phase.SILENT, Phase.CONNECTED
    ]  # fmt: skip
    assert link.wake.is_set()


@pytest.mark.parametrize(
    ("problem", "phase", "needs_user"),
    [
        (None, Phase.DOWN, False),  # as when the job is suspended
        (TransportError("no route"), Phase.DOWN, False),
        (NeedsUser("a code"), Phase.NEEDS_LOGIN, True),
        (SpmdError("wrong password"), Phase.LOGIN_REFUSED, True),
    ],
)
def test_a_failed_try_says_who_tries_next(link, problem, phase, needs_user):
    link.hears(LinkEvent.DROPPED)
    state = link.note(LinkEvent.TRY_ENDED, problem)
    assert (state.phase, state.problem, state.needs_user) == (phase, problem, needs_user)
    assert state.is_resumable
    assert link.note(LinkEvent.DIALLED).problem is None


def test_a_background_try_that_fails_after_the_users_has_worked_changes_nothing(link):
    link.hears(LinkEvent.DROPPED, LinkEvent.DIALLED)
    assert link.note(LinkEvent.TRY_ENDED, NeedsUser("a code")).phase is Phase.SILENT


def test_tries_get_rarer_from_when_the_hub_was_last_heard(link):
    link.hears(LinkEvent.WENT_SILENT)
    link.now += 20
    link.hears(LinkEvent.DROPPED, LinkEvent.DIALLED, LinkEvent.DROPPED)
    gaps = [link.state.gap_between_tries(link.now + later) for later in (0, 180, 10**6)]
    assert gaps == [1, 10, 30]
    link.hears(LinkEvent.DIALLED, LinkEvent.HEARD, LinkEvent.DROPPED)
    assert link.state.gap_between_tries(link.now) == 0


def test_a_hub_that_has_said_that_it_is_ending_is_not_dialled_again(link):
    assert link.note(LinkEvent.HUB_IS_ENDING, "it was idle").phase is Phase.CONNECTED
    assert link.hears(LinkEvent.DROPPED) == [Phase.LOST]
    assert link.state.hub_ending == "it was idle"


def test_a_lost_link_is_attached_anew(link):
    assert link.hears(LinkEvent.CLOSED, LinkEvent.DIALLED) == [Phase.LOST, Phase.ATTACHING]


def test_a_release_that_fails_leaves_the_link_as_it_was(link):
    before = link.state
    assert link.note(LinkEvent.RELEASE_BEGUN).is_releasing
    assert link.note(LinkEvent.RELEASE_ENDED) == before


@given(st.lists(st.sampled_from(LinkEvent)))
def test_the_first_ending_is_final_and_only_an_ending_has_a_sentence(history):
    link, first = Link(), None
    for at, news in enumerate(history):
        state = link.note(news, None if news is LinkEvent.TRY_ENDED else f"said at {at}")
        if news in (LinkEvent.JOB_ENDED, LinkEvent.RELEASED):
            first = first or state
        assert state is (first or state)
        assert bool(state.ending) == (state.phase in (Phase.ENDED, Phase.RELEASED)) == bool(first)
