"""Rows for a terminal, which cannot take back what it has shown."""

from jupyter_spmd.output.streaming import RowStream
from jupyter_spmd.protocol.events import Display

from .transcripts import printed, transcript_of, write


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
