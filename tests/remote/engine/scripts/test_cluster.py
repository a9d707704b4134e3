"""Scripts on nodes that cannot see the notebook's folder."""

from ....client.files.trees import write
from ....harness.waiting import eventually

SCRIPT = """
import os, sys, nets.size
print(nets.size.SIZE, open(sys.argv[1]).read(), os.environ["SLURM_PROCID"] == os.environ["RANK"])
"""


def test_the_script_beside_the_notebook_is_the_one_that_runs(cluster, notebook, tmp_path):
    files = {"train.py": SCRIPT, "nets/size.py": "SIZE = 1", "a.json": "a", "data.bin": "data"}
    write(here := tmp_path / "project", files)
    cluster.write("scripted/train.py", "print('stale')")
    cluster.write("scripted/there.py", "print('only there')")
    notebook.run("%cd project")
    notebook.run(
        f"%allocate {cluster.options} {cluster.without_torch} nodes=2 procs=2 cwd=scripted"
    )
    notebook.run("%spmd kept = rank")
    try:
        copied, kept, printed = notebook.run("%spmd_run train.py a.json").text.splitlines()
        assert copied == "Copied to /home/spmd/scripted: a.json, nets/size.py, train.py"
        folder = kept.removeprefix("What was there before is kept in ").removesuffix(": train.py")
        assert cluster.shell(f"cat {folder}/train.py") == "print('stale')"
        assert printed == "[0-3] 1 a True"

        write(here, {"nets/size.py": "SIZE = 2", "a.json": "b"})
        assert notebook.run("%spmd_run nodes=1 -m train a.json").text == (
            "Copied to /home/spmd/scripted: a.json, nets/size.py\n[0-1] 2 b True"
        )
        assert notebook.run("%spmd_run there.py").text == "[0-3] only there"
        assert notebook.by_rank("kept") == [0, 1, 2, 3]

        write(here, {"old.py": ""})
        notebook.run("%spmd_sync")
        write(here, {"data.bin": "edited"})
        (here / "old.py").unlink()
        warning, _, printed = notebook.run("%spmd_run train.py data.bin").text.splitlines()
        assert warning.endswith("still on the cluster, where it can run: old.py")
        assert printed == "[0-3] 2 edited True"

        limit = "jupyter_spmd.client.files.script_sync.MAX_FILES_SEEN"
        assert "has more than 3 files" in notebook.refuse(f"{limit} = 3\n%spmd_run train.py")
        notebook.run(f"{limit} = 100")

        write(here, {"sleep.py": "import time; time.sleep(3600)"})
        notebook.run("%spmd_run wait=false sleep.py")
        notebook.run("%spmd_restart")
        assert notebook.by_rank("'kept' in globals()") == [False] * 4
        notebook.run("%spmd_run wait=false sleep.py")
    finally:
        notebook.close()
        cluster.shell("rm -rf scripted")
    eventually(cluster.is_clean)
