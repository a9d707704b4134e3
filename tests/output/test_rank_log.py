"""How one rank's text becomes lines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_spmd.output.ranklog import RankLog

from .transcripts import transcript_of, write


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


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["step {}\n", "a -{}.5 0x1f\n", "\n", "part {}", "\r{}%", "Error {}\n"]
            ),
            st.sampled_from([1, 3, 40, 200, 700]),
        ),
        max_size=12,
    )
)
def test_lines_that_were_put_off_end_as_if_each_had_been_read_at_once(writes):
    lazy, eager = RankLog(2_000), RankLog(2_000)
    for line, count in writes:
        for text in (lines := [line.format(at) for at in range(count)]):
            eager.write(text)
            eager.excerpt()
        lazy.write("".join(lines))
    assert (lazy.serial, +lazy.printed) == (eager.serial, +eager.printed)
    assert lazy.text() == eager.text()
