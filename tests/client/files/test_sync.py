"""`%spmd_sync`, to local ranks that work in another folder."""

import os
import stat

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.client.files import selection

from ...harness.waiting import eventually
from .trees import drafts, read, sparse, write

ODD_NAMES = {'my data/it\'s "é" 模型.txt': "odd", "$HOME {x}.py": "", "-r\n.txt": "newline"}


def test_only_changed_files_are_copied_and_none_is_deleted(site):
    files = {"train.py": "1", "src/model.py": "2", **ODD_NAMES}
    write(site.here, files)
    write(site.there, {"results.txt": "theirs"})
    (site.here / "empty").mkdir()
    said = site.notebook.run("%spmd_sync").text
    assert said.startswith(f"Copied 5 files (12 B) to {site.there} on ")
    assert read(site.there) == files | {"results.txt": "theirs"}
    assert (site.there / "empty").is_dir()
    assert read(site.here) == files

    assert "is up to date, with 5 files" in site.notebook.run("%spmd_sync").text

    (site.here / "train.py").unlink()
    write(site.here, {"src/model.py": "3"})
    with (site.there / "src/model.py").open() as reader:
        assert site.notebook.value("jupyter_spmd.current().sync(quiet=True)") == ["src/model.py"]
        assert reader.read() == "2"  # it was replaced, not written over
    assert read(site.there) == files | {"results.txt": "theirs", "src/model.py": "3"}


def test_what_is_ignored_or_belongs_to_this_machine_stays(site):
    kept = {".gitignore": "*.pt\n", "a.py": "", "env/settings.py": "", ".config/a": ""}
    never = ".git/HEAD .ssh/id a/.ipynb_checkpoints/b .jupyter_spmd/c __pycache__/d.pyc big.pt"
    environments = "any name/pyvenv.cfg", "any name/lib/e.py", "conda/conda-meta/history"
    write(site.here, kept | dict.fromkeys((*never.split(), *environments), ""))
    site.notebook.run("%spmd_sync")
    assert read(site.there) == kept
    assert not (site.there / "__pycache__").exists()


def test_the_home_folders_settings_stay(site):
    write(site.notebook.home, {".bashrc": "", "notes/.keep": ""})
    site.notebook.run("%cd ~\n%spmd_sync")
    assert [name for name in read(site.there) if "." in name] == ["notes/.keep"]


def test_a_folder_keeps_its_place_beside_the_notebook(site):
    write(site.here, {"pkg/nets/model.py": "SIZE = 3", "other.py": "", "my nb/a.ipynb": ""})
    write(site.here.parent, {"library/tool.py": ""})
    assert f"to {site.there}/pkg/nets on" in site.notebook.run("%spmd_sync pkg/nets/").text
    assert site.notebook.run("%spmd import pkg.nets.model as m; print(m.SIZE)").text == "[0-1] 3"
    site.notebook.run("%spmd_sync ../library")
    assert read(site.there).keys() == {"pkg/nets/model.py", "library/tool.py"}
    site.notebook.run("%spmd_sync 'my nb'")
    site.notebook.run("os.chdir('my nb')\n%spmd_sync ..")
    assert read(site.there).keys() == read(site.here).keys() | {"library/tool.py"}


def test_the_ranks_own_folder_is_recognised_under_another_name(site):
    sparse(site.there / "past the limit", 2**31)
    (link := site.here / "link").symlink_to(site.there)
    said = site.notebook.run(f"os.chdir('{link}')\n%spmd_sync").text
    assert said.startswith(f"Nothing to copy: {site.there} is the ranks' own folder too")
    assert os.listdir(site.there) == ["past the limit"]


@pytest.mark.usefixtures("no_torch")
def test_a_working_folder_within_the_project_is_not_copied_into_itself(open_notebook, tmp_path):
    write(tmp_path, {"a.py": "", "run/out.txt": ""})
    notebook = open_notebook()
    notebook.run(f"%allocate host=local cwd={tmp_path}/run state_dir={tmp_path}/state")
    notebook.run("%spmd_sync")
    assert read(tmp_path / "run").keys() == {"a.py", "out.txt"}


def test_modes(site):
    def mode(name):
        return stat.S_IMODE((site.there / name).stat().st_mode)

    write(site.here, {"run.sh": "#!/bin/sh\necho ran", "token": "", "theirs": "new"})
    write(site.there, {"theirs": "old"})
    (site.here / "token").chmod(0o600)
    (site.there / "theirs").chmod(0o640)
    site.notebook.run("%spmd_sync")
    assert (mode("token"), mode("theirs"), mode("run.sh") & 0o111) == (0o600, 0o640, 0)
    (site.here / "run.sh").chmod(0o755)
    site.notebook.run("%spmd_sync")
    assert site.notebook.run("%spmd !./run.sh").text == "[0-1] ran"


def test_links_and_special_files(site):
    write(site.here, {"configs/base.yaml": "base"})
    write(site.here.parent, {"outside/shared.py": "shared"})
    for name, target in {
        "default.yaml": site.here / "configs/base.yaml",
        "configs/up": "..",
        "shared.py": "../outside/shared.py",
        "data": "../outside",
        "broken": "nowhere",
    }.items():
        (site.here / name).symlink_to(target)
    os.mkfifo(site.here / "fifo")
    assert site.notebook.run("%spmd_sync").text.splitlines()[1] == (
        "Left out: broken (No such file or directory), data (a link to a folder elsewhere), "
        "fifo (neither a file nor a folder)"
    )
    assert os.readlink(site.there / "default.yaml") == "configs/base.yaml"
    assert os.readlink(site.there / "configs/up") == ".."
    assert not (site.there / "shared.py").is_symlink()
    assert (site.there / "shared.py").read_text() == "shared"
    assert "up to date" in site.notebook.run("%spmd_sync").text


def test_nothing_is_removed_to_make_way(site):
    write(site.here, {"a.txt": "", "logs": ""})
    write(site.there, {"logs/old": "kept"})
    assert f"{site.there}/logs is a folder, and yours is a file" in site.notebook.refuse(
        "%spmd_sync"
    )
    (site.here / "logs").unlink()
    write(site.here, {"logs/old": "kept", "latest/old": "other"})
    (site.there / "latest").symlink_to("logs")
    assert "latest is a link to" in site.notebook.refuse("%spmd_sync")
    assert os.listdir(site.there / "logs") == ["old"]
    assert (site.there / "logs/old").read_text() == "kept"


def test_a_fetched_file_does_not_replace_a_newer_result(site):
    write(site.there, {"model.pt": "epoch 1"})
    site.notebook.run("%spmd_fetch model.pt")
    write(site.there, {"model.pt": "epoch 2"})
    remembered = (
        "open(jupyter_spmd.client.files.fetched_index.Fetched()._file).read()"  # for later kernels
    )
    assert str(site.here / "model.pt") in site.notebook.value(remembered)
    assert site.notebook.run("%spmd_sync").text.endswith("since you fetched them: model.pt")
    assert read(site.there) == {"model.pt": "epoch 2"}
    write(site.here, {"model.pt": "edited"})
    site.notebook.run("%spmd_sync")
    assert read(site.there) == {"model.pt": "edited"}


def test_fetching_everything_keeps_what_was_edited_here(site):
    write(site.here, {"model.py": "first"})
    site.notebook.run("%spmd_sync")
    write(site.there, {"loss.txt": "1"})
    os.utime(site.there / "model.py", (0, 0))
    write(site.here, {"model.py": "edited"})
    assert site.notebook.run("%spmd_fetch *").text.endswith("to replace it): model.py")
    assert read(site.here) == {"model.py": "edited", "loss.txt": "1"}
    site.notebook.run("%spmd_fetch model.py")
    assert read(site.here)["model.py"] == "first"


@pytest.mark.usefixtures("no_torch")
def test_another_projects_file_in_the_home_folder_is_kept(notebook, tmp_path):
    write(tmp_path, {"train.py": "another project's", "project/train.py": "mine"})
    notebook.run("%allocate host=local cwd=~\n%cd project")
    assert "What was there before is kept in" in notebook.run("%spmd_sync").text
    assert [path.read_text() for path in tmp_path.rglob("replaced/*/*")] == ["another project's"]
    write(tmp_path, {"project/train.py": "edited"})
    assert "kept in" not in notebook.run("%spmd_sync").text


def test_a_large_folder_is_refused_with_its_largest_files(site):
    sparse(site.here / "runs/last.ckpt", 40 * 2**30)
    sparse(site.here / "data.bin", 300 * 2**20)
    lines = site.notebook.refuse("%spmd_sync").splitlines()
    assert lines[0].endswith("has 40.3 GiB, and a sync is limited to 500 MiB.")
    assert lines[2:4] == ["   40.0 GiB  runs/last.ckpt", "    300 MiB  data.bin"]
    eventually(lambda: not drafts(site.there))  # A refusal does not wait for the markers to go.
    assert read(site.there) == {}


def test_too_many_files_are_refused_with_the_fullest_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SYNC_ENTRIES", 10)
    write(tmp_path, {f"images/{n}.png": "" for n in range(20)})
    with pytest.raises(SpmdError, match=r"(?s)more than the 10 files.*images/ \(10 files\)"):
        selection.Project(tmp_path, ())


def test_edits_within_one_second_and_of_one_size_are_picked_up(site):
    def edit(value):
        write(site.here, {"edited.py": f"def value(): return {value}"})
        site.notebook.run("%spmd_sync")

    edit(1)
    site.notebook.run("%%spmd\n%load_ext autoreload\n%autoreload 2\nfrom edited import value")
    for value in range(2, 9):
        edit(value)
        assert site.notebook.by_rank("value()") == [value] * 2
    edit(9)
    site.notebook.run("%spmd_restart")
    assert site.notebook.by_rank("__import__('edited').value()") == [9, 9]


def test_a_module_that_was_missing_can_be_imported(site):
    site.notebook.run(f"%spmd import sys; sys.path.append('{site.there}/lib')")
    assert "ModuleNotFoundError" in site.notebook.fail("%spmd import latecomer").error
    write(site.here, {"lib/latecomer.py": "print('imported')"})
    site.notebook.run("%spmd_sync")
    assert site.notebook.run("%spmd import latecomer").text == "[0-1] imported"


def test_it_works_beside_a_running_cell_and_in_auto_mode(site):
    site.notebook.run(
        "%%spmd wait=false\nimport os, time\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    write(site.here, {"go": ""})
    site.notebook.run("%spmd_auto on")
    try:
        assert site.notebook.run("%spmd_sync").text.startswith("Copied 1 file")
    finally:
        site.notebook.run("%spmd_auto off")
    site.notebook.run("%spmd_output")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing", "missing does not exist"),
        ("a.py", "a.py is not a folder"),
        ("$NOT_SET/", "$NOT_SET does not exist"),
        ("my folder", "Write `%spmd_sync [FOLDER]`. Quote a path that has spaces."),
        ("rank=1", "%spmd_sync has no option 'rank'"),
    ],
)
def test_bad_lines(site, line, message):
    write(site.here, {"a.py": ""})
    assert message in site.notebook.refuse(f"%spmd_sync {line}")


def test_paths_and_options_complete(site):
    def complete(code):
        return site.notebook.client.complete(code, reply=True)["content"]["matches"]

    write(site.here, {"my src/a.py": "", "my.txt": ""})
    write(site.there, {"runs/a b.png": ""})
    assert complete("%spmd_sync m") == ["my\\ src/"]
    assert complete("%spmd_sync 'my s") == ["my src/"]
    assert eventually(lambda: complete("%spmd_fetch runs/")) == ["runs/a\\ b.png"]
    assert complete("%spmd_fetch runs m") == ["my\\ src/"]
    assert complete("%spmd_fetch runs ra") == ["rank="]
    (site.here / "conf.py").touch()
    assert sorted(complete("%spmd_run procs=2 co")) == ["cold", "conf.py"]
    assert complete("%spmd_run train.py co") == ["conf.py"]
    assert complete("%spmd_run wait=f") == ["false"]
    assert complete("%spmd_forward 6006 ") == ["rank=", "stop"]
