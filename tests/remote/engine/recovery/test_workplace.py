"""What users do to their folders and environments while the ranks run."""

import shutil


def test_a_restart_outlasts_a_deleted_folder_and_a_missing_python(
    notebook, python_without, tmp_path
):
    python, folder = python_without("torch"), tmp_path / "clone"
    folder.mkdir()
    notebook.run(f"%allocate host=local python={python} cwd={folder}")
    shutil.rmtree(folder)
    refusal = notebook.refuse("%spmd_restart")
    assert f"{folder} cannot be entered" in refusal
    assert "the ranks keep their variables" in refusal
    folder.mkdir()
    (folder / "new.py").touch()
    notebook.run("%spmd_restart\n%spmd import new")

    python.rename(python.with_name("away"))
    assert "keep their variables" in notebook.refuse("%spmd_restart cold")
    python.with_name("away").rename(python)
    notebook.run("%spmd_restart cold")
    assert notebook.by_rank("rank") == [0]
