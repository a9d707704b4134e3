"""How the lines of many ranks pair up into rows."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jupyter_spmd.output import mergedlog
from jupyter_spmd.output.batching import Batch
from jupyter_spmd.output.streaming import RowStream
from jupyter_spmd.protocol.events import Text

from .transcripts import finish, lines_of, log, merged, printed, steps, transcript_of, write


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        pytest.param(
            [log("step 1", "saving", "step 2"), steps([1, 2])],
            "[0-1] step 1|[0] saving|[0-1] step 2",
            id="an extra line",
        ),
        pytest.param(
            [steps([1, 2, 3]), steps([1, 3]), steps([1, 2, 3])],
            "[0-2] step 1|[0,2] step 2|[0-2] step 3",
            id="a skipped step",
        ),
        pytest.param(
            [steps([1, 2, 3, 4], "{}/4 done"), steps([2, 4], "{}/4 done")],
            "[0] 1/4 done|[0-1] 2/4 done|[0] 3/4 done|[0-1] 4/4 done",
            id="fewer steps, which no word names",
        ),
        pytest.param(
            [steps([0, 1, 2, 3, 0, 1, 2, 3]), steps([0, 2, 3, 0, 1, 2, 3])],
            "[0-1] step 0|[0] step 1|[0-1] step 2|[0-1] step 3|"
            "[0-1] step 0|[0-1] step 1|[0-1] step 2|[0-1] step 3",
            id="steps that start again",
        ),
        pytest.param(
            [steps([1, 2, 3]), steps([1, 1, 2, 3])],
            "[0-1] step 1|[1] step 1|[0-1] step 2|[0-1] step 3",
            id="a repeated step",
        ),
        pytest.param(
            [log("a", "b", "a", "b"), log("b", "a", "b", "a", "b")],
            "[1] b|[0-1] a|[0-1] b|[0-1] a|[0-1] b",
            id="an extra line like later ones",
        ),
        pytest.param(
            [steps(range(rank, 9, 3), "sample {}") for rank in range(3)],
            "[0-2] sample 0…2|[0-2] sample 3…5|[0-2] sample 6…8",
            id="indices are no steps",
        ),
        pytest.param(
            [log("step 7: overflow"), "", log("step 52: overflow"), ""],
            "[0] step 7: overflow|[2] step 52: overflow",
            id="one line each, at different steps",
        ),
        pytest.param(
            [steps([1, 2], "step {} lr 3e-4"), steps([1, 2]), steps([1, 2])],
            "[0] step 1 lr 3e-4|[1-2] step 1|[0] step 2 lr 3e-4|[1-2] step 2",
            id="one rank says more at each step",
        ),
        pytest.param(
            [steps(["1 a 0", "1 a 1", "2 a 0", "2 a 1"]), steps(["2 a 0", "2 a 1"])],
            "[0] step 1 a 0|[0] step 1 a 1|[0-1] step 2 a 0|[0-1] step 2 a 1",
            id="several lines a step",
        ),
        pytest.param(
            [steps([0.25, 0.5, 0.75], "'epoch': {}"), steps([0.25, 0.75], "'epoch': {}")],
            "[0-1] 'epoch': 0.25|[0] 'epoch': 0.5|[0-1] 'epoch': 0.75",
            id="parts of an epoch",
        ),
        pytest.param(
            [steps([10, 11, 12], "{},2.5"), steps([10, 12], "{},2.5")],
            "[0-1] 10,2.5|[0] 11,2.5|[0-1] 12,2.5",
            id="comma-separated",
        ),
        pytest.param(
            [steps([n, n + 50], "tokens this epoch: {}") for n in (100, 103)],
            "[0-1] tokens this epoch: 100…103|[0-1] tokens this epoch: 150…153",
            id="a measurement after the word is no step",
        ),
        pytest.param(
            [log("loss 3.0", "loss 2.0"), log("loss nan", "loss 2.1")],
            "[0] loss 3.0|[1] loss nan|[0-1] loss 2.0…2.1",
            id="a nan keeps its place",
        ),
        pytest.param(
            [log("10:00:01 a", "10:00:02 a"), log("10:00:02 a", "10:00:03 a")],
            "[0-1] 10:00:01…02 a|[0-1] 10:00:02…03 a",
            id="seconds are no steps",
        ),
    ],
)
def test_steps_stay_apart(texts, expected):
    assert merged(texts) == expected.split("|")


lines = st.tuples(st.sampled_from(["step", "loss", "saved"]), st.integers(-5, 20))
logs = st.lists(st.lists(lines, max_size=12), min_size=1, max_size=6)


def texts_of(logs):
    return [log(*(f"{word} {number}" for word, number in each)) for each in logs]


def assert_nothing_is_lost(logs, rows):
    for rank, each in enumerate(logs):
        own = [re.split("[ …]", row.text) for row in rows if rank in row.ranks]
        for (word, number), (shown, *ends) in zip(each, own, strict=True):
            assert shown == word
            assert int(ends[0]) <= number <= int(ends[-1])


def trickle(texts, random, look):
    """Passes the texts through a batch in random pieces, and calls `look` now and then."""
    batch, transcript, unsent = Batch(), transcript_of(len(texts)), dict(enumerate(texts))
    while unsent := {rank: text for rank, text in unsent.items() if text}:
        rank, cut = random.choice(list(unsent)), random.randint(1, 30)
        batch.add(rank, Text(unsent[rank][:cut]))
        unsent[rank] = unsent[rank][cut:]
        if random.random() < 0.3 or not any(unsent.values()):
            for event in batch.take():
                transcript.apply(event)
            look(transcript)
    return finish(transcript)


randoms = st.randoms(use_true_random=False)


@given(logs)
def test_each_rank_has_its_lines_in_order_and_each_value_is_in_its_range(logs):
    assert_nothing_is_lost(logs, printed(texts_of(logs)).rows())


@given(logs, randoms)
def test_how_text_arrives_does_not_matter(logs, random):
    texts = texts_of(logs)
    assert lines_of(trickle(texts, random, lambda each: each.rows(last=5))) == merged(texts)


@given(logs, randoms)
def test_settling_rows_early_loses_nothing(logs, random):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mergedlog, "_SETTLE_AFTER_ENTRIES", 0)
        transcript = trickle(texts_of(logs), random, lambda each: each.rows(last=5))
    assert_nothing_is_lost(logs, transcript.rows())


@given(logs, randoms)
def test_a_terminal_loses_nothing(logs, random):
    stream, rows, clock = RowStream(), [], iter(range(10**6))
    transcript = trickle(
        texts_of(logs), random, lambda each: rows.extend(stream.take(each, next(clock)))
    )
    assert_nothing_is_lost(logs, rows + stream.take(transcript, next(clock), everything=True))


@given(
    st.lists(st.sets(st.integers(0, 30), min_size=2), min_size=2, max_size=6),
    st.sets(st.tuples(st.integers(0, 5), st.integers(0, 30))),
)
def test_a_step_is_one_row_whichever_ranks_print_it_and_whatever_else_they_print(printers, extras):
    texts = [
        "".join(
            f"step {step} loss {1 + rank / 10}\n" + "retrying\n" * ((rank, step) in extras)
            for step in sorted(own)
        )
        for rank, own in enumerate(printers)
    ]
    rows = [row for row in printed(texts).rows() if row.text != "retrying"]
    assume(len(set(map(len, printers))) > 1)  # else the number might as well be a measurement
    assert all(row.text.split()[1].isdecimal() for row in rows)
    if not extras:
        assert {row.text.split()[1]: row.ranks for row in rows} == {
            str(step): {rank for rank, own in enumerate(printers) if step in own}
            for step in set().union(*printers)
        }


def test_unrelated_lines_come_as_they_were_printed():
    transcript = transcript_of(4)
    for rank, text, time in [
        (3, "slow disk", 0),
        (2, "two", 1.0),
        (1, "one", 1.1),
        (0, "saved", 2),
        (3, "retrying", 3),
        (0, "finished", 4),
    ]:
        write(transcript, rank, f"{text}\n", time)
    texts = [row.text for row in transcript.rows()]
    assert texts == ["slow disk", "one", "two", "saved", "retrying", "finished"]


def test_a_count_in_which_ranks_take_turns_to_differ_stops_standing_out():
    turns = [
        steps(["31/32" if n % 8 == r else "32/32" for n in range(40)], "ok {}") for r in range(8)
    ]
    assert sum(row.odd for row in printed(turns).rows()) == 3
    always = [steps([15 if rank == 6 else 16] * 40, "size {}") for rank in range(8)]
    assert sum(row.odd for row in printed(always).rows()) == 40
