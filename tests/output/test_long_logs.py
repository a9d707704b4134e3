"""What is kept of floods and long logs."""

import pytest

from jupyter_spmd.output.rows import OMITTED
from jupyter_spmd.protocol.events import Cleared

from .transcripts import fail, finish, lines_of, log, merged, printed, steps, transcript_of, write


@pytest.mark.parametrize(
    "line",
    [
        "[rank6]:[E0301 07:35:31.288000 ProcessGroupNCCL.cpp:3] Watchdog caught it",
        "CUDA out of memory, skipping batch",
        "train.py:3: warning: slow",
    ],
)
def test_a_flood_keeps_torchs_alarms(line):
    assert f"[0] {line}" in merged([steps(range(20_000)) + log(line) + steps(range(20_000))])


def test_a_flood_keeps_its_start_its_end_and_the_first_of_each_alarm():
    def line(rank, step):
        loss = "nan" if rank == 2 and 20_000 <= step < 20_900 else 1 + rank
        return f"step {step} loss {loss}" + "\nERROR: disk full" * (step in (9_000, 9_001))

    texts = [log(*(line(rank, step) for step in range(40_000))) for rank in range(3)]
    rows = merged(texts)
    gap = rows.index(f"[0-2] {OMITTED}")
    assert rows[gap + 1 : gap + 4] == [
        "[0-2] ERROR: disk full",
        "[2] step 20000 loss nan",
        rows[gap],
    ]
    assert rows[:gap] == [f"[0-2] step {step} loss 1…3" for step in range(gap)]
    end = rows[gap + 4 :]
    assert end == [f"[0-2] step {step} loss 1…3" for step in range(40_000 - len(end), 40_000)]


def test_a_flood_keeps_the_last_words_of_a_rank_that_left_it():
    transcript = printed([steps(range(50_000)), steps(range(25_000)) + "giving up\n"])
    fail(transcript, 1, "ValueError")
    rows = lines_of(finish(transcript))
    assert rows[rows.index("[1] step 24999") + 1] == f"[0-1] {OMITTED}"
    assert rows[-1] == "[0] step 49999"


@pytest.mark.slow
@pytest.mark.parametrize("silent", [0, 3])
def test_many_ranks_have_as_long_a_log_as_a_few(silent):
    transcript, padding = transcript_of(256 + silent), "x" * 1000
    for step in range(120):
        for rank in range(256):
            write(transcript, rank, f"step {step} rank {rank} {padding}\n", time=step)
        if step % 10 == 0:
            assert transcript.rows(last=3)[-1].text.startswith(f"step {step} ")
    assert OMITTED in transcript.logs[7].text()
    assert lines_of(transcript) == [f"[0-255] step {n} rank 0…255 {padding}" for n in range(120)]

    transcript.apply(Cleared(False, ranks=frozenset(range(256))))
    assert lines_of(transcript) == []


def test_a_rank_that_starts_late_still_joins_the_rows_of_the_others():
    transcript = transcript_of(3)
    for rank in range(3):
        write(transcript, rank, steps(range(1_500)), time=1_000 + 5 * rank)
        transcript.rows(last=1)
    assert lines_of(transcript) == [f"[0-2] step {step}" for step in range(1_500)]


def test_a_rank_that_logs_alone_has_the_room_of_the_silent_ones():
    assert len(merged([steps(range(5_000)), *[""] * 4095])) == 5_000
