import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.output.batching import Batch
from jupyter_spmd.output.folding import fold
from jupyter_spmd.output.streaming import RowStream
from jupyter_spmd.output.transcript import Transcript
from jupyter_spmd.protocol.events import Started, TaskKind, Text


def transcript_of(size):
    transcript = Transcript()
    transcript.apply(Started(TaskKind.CELL, 1, "", ranks=frozenset(range(size))))
    return transcript


def write(transcript, rank, text):
    transcript.apply(Text(text, ranks=frozenset({rank})))


def merged(texts):
    transcript = transcript_of(len(texts))
    for rank, text in enumerate(texts):
        write(transcript, rank, text)
    return transcript.rows()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["loss=2.45", "loss=2.31", "loss=10.0"], ["loss=2.31…10.0"]),
        (["lr 1e-4", "lr 3e-05"], ["lr 3e-05…1e-4"]),
        (["x=-1.5", "x=2"], ["x=-1.5…2"]),
        (["1,234 tokens", "987 tokens"], ["987…1,234 tokens"]),
        (["on cuda:0", "on cuda:3"], ["on cuda:0…3"]),
        (["tensor([3.])", "tensor([4.5])"], ["tensor([3.…4.5])"]),
        (["loss 1", "loss nan", "loss inf"], ["loss 1", "loss nan", "loss inf"]),
        (["\x1b[31mx", "\x1b[32mx"], ["\x1b[31mx", "\x1b[32mx"]),
    ],
)
def test_folding(texts, expected):
    assert [text for _, text in fold(dict(enumerate(texts)))] == expected


def test_steps_stay_apart_when_one_rank_prints_more():
    rows = merged(["step 1\nsaving\nstep 2\n", "step 1\nstep 2\n"])
    assert list(map(str, rows)) == ["[0-1] step 1", "[0] saving", "[0-1] step 2"]


lines = st.tuples(st.sampled_from(["step", "loss", "saved"]), st.integers(-5, 20))
logs = st.lists(st.lists(lines, max_size=8), min_size=1, max_size=5)


def texts_of(logs):
    return ["".join(f"{word} {number}\n" for word, number in log) for log in logs]


@given(logs)
def test_each_rank_has_its_lines_in_order_and_each_value_is_in_its_range(logs):
    rows = merged(texts_of(logs))
    for rank, log in enumerate(logs):
        own = [re.split("[ …]", row.text) for row in rows if rank in row.ranks]
        for (word, number), (shown, *ends) in zip(log, own, strict=True):
            assert shown == word
            assert int(ends[0]) <= number <= int(ends[-1])


@given(logs, st.randoms(use_true_random=False))
def test_how_text_arrives_does_not_matter(logs, random):
    texts, batch, transcript = texts_of(logs), Batch(), transcript_of(len(logs))
    unsent = dict(enumerate(texts))
    while unsent := {rank: text for rank, text in unsent.items() if text}:
        rank, cut = random.choice(list(unsent)), random.randint(1, 12)
        batch.add(rank, Text(unsent[rank][:cut]))
        unsent[rank] = unsent[rank][cut:]
        if random.random() < 0.3 or not any(unsent.values()):
            for event in batch.take():
                transcript.apply(event)
    assert transcript.rows() == merged(texts)


def test_a_terminal_gets_each_row_once_and_waits_only_briefly_for_a_slow_rank():
    transcript, stream = transcript_of(2), RowStream()
    write(transcript, 0, "step 1\n")
    assert stream.take(transcript, now=0) == []
    write(transcript, 1, "step 1\n")
    write(transcript, 0, "saving\n")
    assert list(map(str, stream.take(transcript, now=0.5))) == ["[0-1] step 1"]
    assert list(map(str, stream.take(transcript, now=2))) == ["[0] saving"]
    assert stream.take(transcript, now=4, everything=True) == []
