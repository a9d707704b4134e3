"""`.gitignore`, with git itself as the judge."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_spmd import SpmdError
from jupyter_spmd.client.files.selection import Project
from jupyter_spmd.transfer.file_copy import EntryKind

from .trees import write

FOLDERS = ("", "a/", "b/", "a/a/", "a/b/", "a/b/a/", "b/x.py/")
NAMES = ("x.log", "y.py", "1", "#c", "!d", "e ", " f", "[g", "été")
GLOBS = ("a", "b", "*", "**", "*.log", "*.py", "?.*", "[ab]", "[!a]", "[[:digit:]]", "a*", "été")
ODD_LINES = ("#c", "\\#c", "\\!d", "e\\ ", "e ", "1  ", " f", "[g", "", "/", "!", "a\\", "a/ ")

patterns = st.builds(
    lambda negation, start, parts, end: negation + start + "/".join(parts) + end,
    st.sampled_from(("", "", "!")),
    st.sampled_from(("", "", "/")),
    st.lists(st.sampled_from(GLOBS), min_size=1, max_size=3),
    st.sampled_from(("", "", "/")),
)
texts = st.builds(
    lambda mark, newline, lines: mark + newline.join(lines),
    st.sampled_from(("", "\ufeff")),
    st.sampled_from(("\n", "\r\n")),
    st.lists(patterns | patterns | st.sampled_from(ODD_LINES), max_size=5),
)


def chosen(folder):
    return {entry.path for entry, _ in Project(folder, ()).found if entry.kind is EntryKind.FILE}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    root = tmp_path_factory.mktemp("repository")
    subprocess.run(["git", "init", "-q", root], check=True)
    write(root, {folder + name: "" for folder in FOLDERS for name in NAMES})
    return root


@settings(max_examples=200)
@given(texts, texts, texts)
def test_the_same_files_as_git(repository, private, top, nested):
    write(repository, {".git/info/exclude": private, ".gitignore": top, "a/.gitignore": nested})
    git = ["git", "-c", f"core.excludesFile={os.devnull}", "ls-files", "-zo", "--exclude-standard"]
    listed = subprocess.check_output(git, cwd=repository).decode()
    assert chosen(repository) == set(listed.split("\0")[:-1])


def test_parents_rules_hold_with_no_repository_but_not_those_for_dotfiles(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, {".gitignore": "*", "p/.gitignore": "*.pt\n/src/old\ndata/"})
    write(tmp_path / "p", dict.fromkeys(("src/a.py", "src/b.pt", "src/old", "data/c"), ""))
    assert chosen(tmp_path / "p/src") == {"a.py"}
    assert chosen(tmp_path / "p/data") == {"c"}  # it was asked for by name


def test_rules_above_a_repository_do_not_hold(tmp_path):
    write(tmp_path, {".gitignore": "*.py", "p/.git/HEAD": "", "p/src/a.py": ""})
    assert chosen(tmp_path / "p/src") == {"a.py"}


def test_lines_that_end_in_a_carriage_return_alone_still_exclude(tmp_path):
    write(tmp_path, {".gitignore": "*.pt\r.env\r", ".env": "", "a.pt": ""})
    assert chosen(tmp_path) == {".gitignore"}


def test_rules_that_would_silently_exclude_nothing_are_refused(tmp_path):
    write(tmp_path, {".gitignore": ".env\r\n".encode("utf-16")})
    with pytest.raises(SpmdError, match="Save it as UTF-8"):
        chosen(tmp_path)
