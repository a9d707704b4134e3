"""Ranks that agree share a log, which must change nothing but the cost."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.output import mergedlog
from jupyter_spmd.output import transcript as transcripts
from jupyter_spmd.protocol.events import Cleared, Display, Finished, RankState, Text

from .transcripts import finish, lines_of, steps, transcript_of

WORLD = 6
EVERYONE = frozenset(range(WORLD))
PICTURE = {"text/plain": "a picture", "text/html": "<b>picture</b>"}

rank_sets = st.sampled_from(
    [EVERYONE, EVERYONE, {0}, {1, 2, 3, 4, 5}, {0, 1, 2}, {3, 4, 5}, {2, 4}]
)
words = st.sampled_from(["a\n", "b\n", "part", "\r50%", "\x1b[A", "error: 7\n", "loss nan\n"])
stepping = st.builds(lambda at, n: steps(range(at, at + n)), st.integers(0, 5), st.integers(1, 30))
texts = st.builds(Text, words | stepping, st.floats(0, 3))
events = st.one_of(
    *[texts] * 6,
    st.builds(Cleared, st.booleans()),
    st.builds(Finished, st.just(RankState.DONE)),
    st.just(Display(PICTURE, {})),
    st.just(Display(PICTURE, {}, "id")),
    st.just(Display({"text/plain": "updated"}, {}, "id", update=True)),
)


@given(st.lists(st.tuples(events, rank_sets), max_size=25), st.sampled_from([900, 450_000]))
def test_sharing_a_log_changes_no_row_and_no_ranks_text(history, budget):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mergedlog, "_SETTLE_AFTER_ENTRIES", 20)
        patch.setattr(transcripts, "_RANK_BUDGET", budget)
        shared, apart = transcript_of(WORLD), transcript_of(WORLD)
        for rank in EVERYONE:
            apart.apply(Text("", ranks=frozenset({rank})))
        assert len(set(apart.logs.values())) == WORLD
        for event, ranks in history:
            for transcript in (shared, apart):
                transcript.apply(replace(event, ranks=frozenset(ranks)))
            assert list(map(str, shared.rows(last=9))) == list(map(str, apart.rows(last=9)))
        assert lines_of(finish(shared)) == lines_of(finish(apart))
    for rank in EVERYONE:
        assert shared.logs[rank].text() == apart.logs[rank].text()


def test_thousands_of_ranks_that_agree_have_one_log_and_a_rank_that_differs_its_own():
    transcript, everyone = transcript_of(4096), frozenset(range(4096))
    transcript.apply(Text("step 1\n", ranks=everyone))
    transcript.apply(Text("saving\n", ranks=frozenset({0})))
    transcript.apply(Text("step 2\n", ranks=everyone))
    assert lines_of(transcript) == ["[0-4095] step 1", "[0] saving", "[0-4095] step 2"]
    assert len(set(transcript.logs.values())) == 2
    assert transcript.logs[4095].text() == "step 1\nstep 2"
