"""The logs of many ranks."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jupyter_spmd.output import mergedlog
from jupyter_spmd.output.batching import Batch
from jupyter_spmd.output.displays import Displays
from jupyter_spmd.output.ranklog import RankLog
from jupyter_spmd.output.rows import OMITTED
from jupyter_spmd.output.streaming import RowStream
from jupyter_spmd.protocol.events import Cleared, Display, Text

from .transcripts import fail, finish, lines_of, merged, printed, transcript_of, write


def log(*lines):
    return "".join(f"{line}\n" for line in lines)


def steps(numbers, form="step {}"):
    return log(*map(form.format, numbers))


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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\r\nb\r\n", ["a", "b"]),
        ("no end", ["no end"]),
        ("\r1%\r2%\r", ["2%"]),
        ("\r100%\r    \rmessage\n\r100%\r    \r", ["message"]),
        ("old\x1b[2K\x1b[1Gnew\n", ["new"]),
        ("old\r\x1b[K\n", [""]),
        ("\x1b[?25lkept\r\x1b[?25h\n", ["kept"]),
        ("1/3\b\b\b2/3\b\b\b3/3\b\n", ["3/3"]),
        ("\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\a\n", ["link"]),
        ("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1", ["outer 1", "inner 1"]),
        ("\router 0\n\rinner 0\x1b[A\n\r       \x1b[A\router 1\n", ["outer 1"]),
        ("a\nb\nc\n\x1b[2AB\nC\nd\n", ["a", "B", "C", "d"]),
        ("\x1b[5Atop\n", ["top"]),
    ],
)
def test_lines_are_as_a_terminal_leaves_them_however_they_arrive(text, expected):
    for size in (1, 2, 3, 7, len(text)):
        transcript = transcript_of(1)
        for start in range(0, len(text), size):
            write(transcript, 0, text[start : start + size])
        assert [row.text for row in transcript.rows()] == expected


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


def test_a_terminal_gets_a_displays_last_state():
    transcript, stream = transcript_of(2), RowStream()
    for text, update in (("start", False), ("half", True), ("end", True)):
        transcript.apply(Display({"text/plain": text}, {}, "x", update, ranks=frozenset({0, 1})))
        assert [row.text for row in stream.take(transcript, 0)] == ["start"] * (not update)
    assert list(map(str, stream.take(transcript, 0, everything=True))) == ["[0-1] end"]
    assert stream.take(transcript, 0, everything=True) == []


def test_a_terminal_waits_briefly_for_an_extra_line_and_longer_for_a_slow_rank():
    transcript, stream = transcript_of(2), RowStream()

    def shown(now):
        return list(map(str, stream.take(transcript, now)))

    write(transcript, 0, "step 1\n")
    assert shown(0) == []
    write(transcript, 1, "step 1\n")
    write(transcript, 0, "saving\nstep 2\n")
    assert (shown(1), shown(4), shown(20)) == (["[0-1] step 1"], ["[0] saving"], [])
    write(transcript, 1, "step 2\n")
    write(transcript, 0, "step 3\n")
    assert (shown(21), shown(60)) == (["[0-1] step 2"], ["[0] step 3"])
    write(transcript, 0, "step 4\n")
    write(transcript, 1, "step 3\nstep 4\n")
    assert shown(61) == ["[1] step 3", "[0-1] step 4"]


def test_a_terminal_gets_nested_bars_once():
    transcript, stream = transcript_of(1), RowStream()
    for piece in ("\router 0", "\n", "\rinner 1", "\x1b[A", "\router 1", "\n", "\r  \x1b[A", "\n"):
        write(transcript, 0, piece)
        assert stream.take(transcript, 0) == []
    write(transcript, 0, "\rdone\nnext\n")
    assert [row.text for row in stream.take(transcript, 0)] == ["outer 1", "done", "next"]


def test_a_terminal_gets_what_tqdm_writes_above_its_bar():
    transcript, stream = printed(["\r 1%\r   \rmessage\n\r 2%"]), RowStream()
    assert [row.text for now in (0, 1) for row in stream.take(transcript, now)] == ["message"]
    assert [row.text for row in stream.open] == [" 2%"]


def test_a_terminal_gets_the_rest_of_a_line_that_a_prompt_has_interrupted():
    transcript, stream = printed(["loading"]), RowStream()
    shown = stream.take(transcript, 0, everything=True) + stream.take(transcript, 0, True)
    write(transcript, 0, " done\n")
    shown += stream.take(transcript, 1)
    assert [row.text for row in shown] == ["loading", "loading done"]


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


def picture(name, ranks, **options):
    data = {"image/png": name, "text/plain": f"<Image at {id(ranks)}>"}
    return Display(data, {}, ranks=frozenset(ranks), **options)


def pictures(transcript):
    return [(row.label, row.shown.data["image/png"]) for row in transcript.rows()]


def test_equal_displays_show_once_beside_an_extra_one_and_after_updates():
    transcript = transcript_of(3)
    for event in (picture("own", [1]), picture("a", [0, 1]), picture("a", [2])):
        transcript.apply(event)
    transcript.apply(picture("b", [0, 1, 2], display_id="x"))
    transcript.apply(picture("c", [2], display_id="x", update=True))
    assert pictures(transcript) == [("[1]", "own"), ("[0-2]", "a"), ("[0-1]", "b"), ("[2]", "c")]

    transcript.apply(Cleared(True, ranks=frozenset({0, 1, 2})))
    assert len(pictures(transcript)) == 4
    transcript.apply(picture("d", [0, 1, 2]))
    assert pictures(transcript) == [("[0-2]", "d")]


def test_a_flood_of_displays_keeps_the_first_and_the_last_in_memory():
    displays = Displays(budget=10_000)
    held = [displays.hold(picture(f"{n:1000}", [0])) for n in range(100)]
    assert held[0].data
    assert held[-1].data
    assert sum(shown.size for shown in held if shown.data) <= 10_000


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["step {}\n", "a -{}.5 0x1f\n", "\n", "part {}", "\r{}%", "Error {}\n"]
            ),
            st.sampled_from([1, 3, 40, 200]),
        ),
        max_size=12,
    )
)
def test_lines_that_were_put_off_end_as_if_each_had_been_read_at_once(writes):
    lazy, eager = RankLog(2_000), RankLog(2_000)
    for line, count in [("first {}\n", 100), *writes]:
        for text in (lines := [line.format(at) for at in range(count)]):
            eager.write(text)
            eager.excerpt()
        lazy.write("".join(lines))
    assert (lazy.serial, +lazy.printed) == (eager.serial, +eager.printed)
    assert lazy.text() == eager.text()
