"""What a cell leaves in the notebook, and what its widget is sent."""

import json
from html.parser import HTMLParser

import nbformat
import pytest

from jupyter_spmd.notebook.display.saved_output import static_outputs
from jupyter_spmd.notebook.display.widget_state import images_in, latest_rows, snapshot_of
from jupyter_spmd.output.errors import error_report
from jupyter_spmd.output.wording import without_colour
from jupyter_spmd.protocol.events import Display, Notice, RankState

from ..output.transcripts import fail, finish, printed, transcript_of, write


def word(number):
    return str(number).translate(str.maketrans("0123456789", "abcdefghij"))


def show(transcript, rank, data):
    transcript.apply(Display(data | {"text/plain": "<Figure>"}, {}, ranks=frozenset({rank})))


def saved(transcript, apart=None):
    outputs = [
        nbformat.v4.new_output("display_data", data, metadata=metadata)
        for data, metadata, _ in static_outputs(transcript, apart)
    ]
    report = error_report(transcript, "")
    outputs.append(nbformat.v4.new_output("error", ename="", evalue="", traceback=report))
    cell = nbformat.v4.new_code_cell(outputs=outputs)
    return nbformat.writes(nbformat.v4.new_notebook(cells=[cell]))


FLOODS = {
    "empty lines": (2, lambda rank: "\n" * 30_000),
    "markup": (8, lambda rank: f"{word(rank)}{'<&>' * 3000}\n" * 30),
    "wide characters": (8, lambda rank: f"{rank} {'🙂' * 9000}\n" * 30),
    "control characters": (8, lambda rank: f"{rank}{chr(1) * 9000}\n" * 30),
    "colours": (4, lambda rank: (word(rank) + "\x1b[1;4;31;42m<\x1b[0m" * 600 + "\n") * 8),
    "distinct lines": (512, lambda rank: "".join(f"{word(rank * 99 + n)}\n" for n in range(40))),
    "many ranks": (4096, lambda rank: f"loss {rank / 7}\n" * 3),
}


@pytest.mark.parametrize("view", ["merged", "ranks"])
@pytest.mark.parametrize("flood", FLOODS)
def test_no_flood_makes_a_large_cell_or_message(flood, view):
    size, text_of = FLOODS[flood]
    transcript = printed([f"first\n{text_of(rank)}last\n" for rank in range(size)])
    apart = frozenset(range(size)) if view == "ranks" else None
    for rank in range(1, min(size, 600), 2):
        fail(transcript, rank, f"KeyError: {word(rank)}", text_of(rank)[:100_000], line=rank)
    snapshot = snapshot_of(transcript, latest_rows(transcript, apart), "", ())
    assert len(json.dumps(snapshot, ensure_ascii=False).encode()) < 500_000

    notebook = saved(finish(transcript), apart)
    assert len(notebook.encode()) < 1_000_000
    for kept in ("] first", "] last", "%spmd_output"):
        assert kept in notebook
    for rank in range(17, min(size, 600), 2):
        assert f"KeyError: {word(rank)} " in notebook


def test_a_flood_of_pictures_keeps_the_first_and_the_last_and_all_text():
    transcript = transcript_of(1)
    for number in range(100):
        write(transcript, 0, f"picture {number}\n")
        show(transcript, 0, {"image/png": f"<{number}>" + "A" * 50_000})
    assert sum(map(len, images_in(transcript.rows()).values())) < 2_100_000
    notebook = saved(finish(transcript))
    assert 800_000 < len(notebook) < 1_000_000
    assert [number for number in (0, 50, 99) if f"<{number}>" in notebook] == [0, 99]
    assert "picture 50" in notebook
    assert "<Figure> … left out; `%spmd_output ranks=0` shows it" in notebook


def test_thousands_of_small_displays_stay_within_the_limit():
    transcript = transcript_of(4)
    for number in range(8_000):
        show(transcript, number % 4, {"text/html": f"<b>{number}</b>"})
    assert len(saved(finish(transcript))) < 1_000_000


def test_one_large_display_is_shown():
    transcript = printed(["before\n"])
    show(transcript, 0, {"image/png": "A" * 3_000_000})
    before, (image, *_) = static_outputs(finish(transcript))
    assert before[0]["text/plain"].startswith("[0] before")
    assert len(image["image/png"]) == 3_000_000


def test_failed_and_odd_ranks_are_the_first_to_be_listed():
    losses = {400: "nan", 300: "900.0"}
    transcript = printed([f"loss {losses.get(r, 2 + r / 1000)}\n" * 150 for r in range(512)])
    fail(transcript, 500, "ValueError")
    texts = dict(snapshot_of(transcript, transcript.rows(), "", wanted=[200])["texts"])
    assert {"200", "300", "400", "500"} <= texts.keys()
    html = static_outputs(finish(transcript))[0][0]["text/html"]
    assert [rank for rank in (200, 300, 400, 500) if f">rank {rank}" in html] == [300, 400, 500]
    assert "%spmd_output ranks=N shows the others" in html


def test_each_ranks_text_is_left_out_where_the_log_has_it_all():
    for texts in (["a\n", "a\n"], ["a 1\n", ""]):
        transcript = printed(texts)
        fail(transcript, 1, "ValueError", "Traceback")
        assert "<details" not in static_outputs(finish(transcript))[-1][0]["text/html"]


def test_nothing_that_ranks_print_or_raise_is_markup():
    attack = '</pre></details><script>alert(1)</script>"><img src=x> $x$ \x1b[31m"><a>\x1b[0m'
    transcript = printed([f"{attack} {rank}\n" for rank in range(2)])
    fail(transcript, 1, attack, attack)
    transcript.apply(Notice(attack))
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(static_outputs(finish(transcript))[-1][0]["text/html"])
    assert tags == {
        "pre",
        "span",
        "b",
        "details",
        "summary",
        "style",
        "div",
        "class",
        "title",
        "code",
    }


def test_an_interrupted_loop_shows_one_traceback_and_where_the_others_were():
    transcript = transcript_of(8)
    for rank, line in enumerate([3, 4, 4, 4, 5, 3, 4, 4]):
        fail(
            transcript, rank, "KeyboardInterrupt", f"Traceback {line}", RankState.INTERRUPTED, line
        )
    assert without_colour("".join(error_report(transcript, ""))).splitlines()[:3] == [
        "[1-3,6-7] Traceback 4",
        "[0,5] KeyboardInterrupt at cell 1, line 3",
        "[4] KeyboardInterrupt at cell 1, line 5",
    ]
