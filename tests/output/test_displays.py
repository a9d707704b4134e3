"""Rich output from many ranks."""

from jupyter_spmd.output.displays import Displays
from jupyter_spmd.protocol.events import Cleared, Display

from .transcripts import transcript_of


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
