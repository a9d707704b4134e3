"""`%spmd_fetch`, from local ranks that work in another folder."""

import os
import re

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.client.files import fetch
from jupyter_spmd.client.files.safe_paths import local_parts
from jupyter_spmd.client.ui.progress import ProgressLine
from jupyter_spmd.transfer.file_copy import Entry, EntryKind, FileListing

from ...harness.waiting import eventually
from .test_sync import ODD_NAMES
from .trees import drafts, read, sparse, write

RESULTS = {
    "results/loss.png": "L",
    "results/a/log": "A",
    "results/b/log": "B",
    "r0": "0",
    "r1": "1",
}
FOLDER = {"loss.png": "L", "a/log": "A", "b/log": "B"}


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("results/loss.png", {"loss.png": "L"}),
        ("results/loss.png 'my plots/new.png'", {"my plots/new.png": "L"}),
        ("results/loss.png plots/", {"plots/loss.png": "L"}),
        ("results/loss.png existing", {"existing/loss.png": "L"}),
        ("$RESULTS/", under("results", FOLDER)),
        ("results results", under("results", FOLDER)),
        ("results copy", under("copy", FOLDER)),
        ("results existing", under("existing/results", FOLDER)),
        ("results/*.png plots", {"plots/loss.png": "L"}),
        ("results/*/log", {"a/log": "A", "b/log": "B"}),
        ("results/** all", under("all", FOLDER)),
        ("r$RANK rank=1", {"r1": "1"}),
    ],
)
def test_where_copies_go_however_often_the_cell_runs(site, line, expected):
    write(site.there, RESULTS)
    (site.here / "existing").mkdir()
    for _ in range(2):
        site.notebook.run(f"%spmd_fetch {line}")
        assert read(site.here) == expected


def test_names_and_bytes_arrive_unchanged(site):
    noise = os.urandom(5 * 2**20 + 1)
    write(site.there, under("out", ODD_NAMES) | {"epoch=1.ckpt": noise, "$a [1]": "literal"})
    write(site.notebook.home, {"at home": "home"})
    site.notebook.run("%spmd_fetch out\n%spmd_fetch '$a [1]'\n%spmd_fetch ~/at\\ home")
    assert read(site.here) == under("out", ODD_NAMES) | {"$a [1]": "literal", "at home": "home"}
    said = site.notebook.run("%spmd_fetch epoch=1.ckpt").text
    assert re.fullmatch(
        rf"Fetched 1 file \(5.0 MiB\) from {site.there}/epoch=1.ckpt on \S+ to {site.here}/\S+",
        said,
    )
    assert (site.here / "epoch=1.ckpt").read_bytes() == noise
    call = "str(jupyter_spmd.current().fetch('out', 'again', rank=1, quiet=True))"
    assert site.notebook.value(call) == f"{site.here}/again"


def test_a_path_is_as_the_rank_sees_it(site):
    write(site.there, RESULTS)
    site.notebook.run("%spmd ranks=1 import os; os.chdir('results')")
    try:
        site.notebook.run("%spmd_fetch loss.png rank=1")
    finally:
        site.notebook.run(f"%spmd ranks=1 os.chdir('{site.there}')")
    assert read(site.here) == {"loss.png": "L"}


def test_a_second_fetch_takes_only_what_changed(site):
    write(site.there, RESULTS)
    eventually(lambda: "Nothing to fetch" in site.notebook.run("%spmd_fetch results").text)
    write(site.there, {"results/a/log": "C"})
    (site.here / "results/b/log").unlink()
    assert site.notebook.run("%spmd_fetch results").text.endswith("1 more had not changed.")
    assert read(site.here / "results") == FOLDER | {"a/log": "C"}


def test_a_log_is_not_replaced_by_a_copy_of_itself(site):
    with (site.there / "log").open("w") as log:
        assert "Nothing to fetch" in site.notebook.run(f"%spmd_fetch log {site.there}").text
        log.write("later")
    assert read(site.there) == {"log": "later"}


def test_no_link_is_made_or_written_through(site):
    write(site.there, {"run/step9.pt": "9"})
    (site.there / "run/latest.pt").symlink_to("step9.pt")
    (site.there / "run/loop").symlink_to(".")
    os.mkfifo(site.there / "run/fifo")
    write(outside := site.here.parent / "outside", {"mine": "mine"})
    (site.here / "run").symlink_to(outside)
    assert "outside the destination" in site.notebook.refuse("%spmd_fetch run")
    (site.here / "run").unlink()
    (site.here / "run").mkdir()
    (site.here / "run/step9.pt").symlink_to(outside / "mine")
    assert site.notebook.run("%spmd_fetch run").text.splitlines()[1] == (
        "Left out: run/fifo (neither a file nor a folder), run/loop (a link to a folder)"
    )
    assert read(site.here) == {"run/step9.pt": "9", "run/latest.pt": "9"}
    assert not any(path.is_symlink() for path in site.here.rglob("*"))
    assert read(outside) == {"mine": "mine"}


class Listing:
    """A node that answers with whatever it is given."""

    def __init__(self, names, is_pattern):
        kinds = {True: EntryKind.FOLDER, False: EntryKind.FILE}
        entries = (Entry(name, kinds[name == "run"]) for name in names)
        self.hear = lambda _: FileListing(tuple(entries), "/run", is_pattern)


@pytest.mark.parametrize("dest", ["", "/", "/new"])
@pytest.mark.parametrize(
    ("asked", "names"),
    [
        ("run", ["run", "run/../../escaped"]),
        ("run", ["run", "run//tmp/escaped"]),
        ("run", ["run", ".bashrc"]),
        ("run", [".bashrc"]),
        ("run", []),
        ("$RUN", [".."]),
        ("$RUN", ["/escaped"]),
        ("*", ["run", ".bashrc"]),
        ("*.png", ["train.py"]),
        ("**", ["../escaped"]),
        ("**", ["a\0b"]),
    ],
)
def test_names_outside_the_request_are_refused(tmp_path, asked, names, dest):
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    with pytest.raises(SpmdError, match="outside what was asked for"):
        fetch.receive(
            Listing(names, "*" in asked), asked, f"{inner}{dest}", "n", ProgressLine(None, True)
        )
    assert sorted(tmp_path.rglob("*")) == [inner.parent, inner]


@pytest.mark.parametrize(
    ("name", "safe"),
    [
        ("..\\..\\a", "..%5C..%5Ca"),
        ("C:a", "C%3Aa"),
        ("12:30.log", "12%3A30.log"),
        ("NUL", "%4EUL"),
        ("com1.txt", "%63om1.txt"),
        (".. ", "..%20"),
        ("config.", "config%2E"),
        ("console é.txt", "console é.txt"),
    ],
)
def test_names_on_windows(name, safe):
    assert local_parts(f"run/{name}", windows=True) == ["run", safe]


def test_an_interrupt_leaves_the_old_file(site):
    sparse(site.there / "big", 2**30)
    write(site.here, {"big": "old"})
    cell = site.notebook.start("%spmd_fetch big")
    cell.until(lambda cell: re.match(r"Fetching from \S+: .* of 1.0 GiB, at .*/s", cell.text))
    site.notebook.interrupt()
    assert cell.finish().error.startswith("Interrupted: The files that had arrived are whole.")
    assert read(site.here) == {"big": "old"}
    assert site.notebook.by_rank("rank") == [0, 1]


def test_a_write_that_fails_leaves_the_old_file(site):
    sparse(site.there / "big", 8 * 2**20)
    write(site.here, {"big": "old"})
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({}, -1))"
    site.notebook.run(limit.format(4 * 2**20))
    try:
        message = site.notebook.refuse("%spmd_fetch big")
    finally:
        site.notebook.run(limit.format(-1))
    assert message.startswith(f"{site.here}/big cannot be written (File too large)")
    assert (read(site.here), drafts(site.here)) == ({"big": "old"}, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Write `%spmd_fetch PATH [DEST] [rank=N]`."),
        ("''", "'' is not a path"),
        ("missing", "/missing. If it is on another node's own disk, add rank=N."),
        ("*.missing", "nothing matches"),
        ("$NOT_SET/", "$NOT_SET was not set when the ranks started"),
        ("/dev/null", "neither a file nor a folder"),
        ("r0 rank=2", "rank 2"),
        ("r0 rnak=1", "Did you mean rank=?"),
        ("results taken", "taken is in the way of a folder"),
        ("r0 taken/a", "taken cannot be used"),
        ("huge", "that is 8192.0 GiB, and"),
    ],
)
def test_bad_lines(site, line, message):
    write(site.there, RESULTS)
    write(site.here, {"taken": ""})
    sparse(site.there / "huge", 2**43)
    assert message in site.notebook.refuse(f"%spmd_fetch {line}")
    assert read(site.here) == {"taken": ""}
