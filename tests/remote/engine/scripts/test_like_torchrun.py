"""A script sees and gives what it would under torchrun."""

import json
import os
import subprocess
import sys
import time

import pytest

TRAIN = """
    import atexit, builtins, json, logging, os, sys, threading, time
    import torch, torch.distributed as dist
    import layers

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 32
        def __getitem__(self, at):
            return torch.full((4,), at / 32)

    def finish():
        found["threads ended first"] = not late.is_alive()
        with open(f"{os.environ['OUT']}-{os.environ['RANK']}.json", "w") as file:
            json.dump(found, file)

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(layers.make())
        optimizer = torch.optim.Adam(model.parameters())
        sampler = torch.utils.data.DistributedSampler(Numbers())
        for batch in torch.utils.data.DataLoader(Numbers(), 4, sampler=sampler, num_workers=1):
            model(batch).square().mean().backward()
            optimizer.step()
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK OMP_NUM_THREADS".split()
        found = {
            "weights": [each.tolist() for each in model.parameters()],
            "main": [__file__, __spec__, __package__, sorted(n for n in globals() if "__" in n)],
            "argv": [sys.argv, sys.orig_argv[1:]],
            "path": sys.path,
            "cwd": os.getcwd(),
            "env": [os.environ[name] for name in names],
            "threads": torch.get_num_threads(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "interactive": hasattr(sys, "ps1"),
            "builtins": sorted(dir(builtins)),
            "logging": len(logging.root.handlers),
        }
        (late := threading.Timer(0.1, int)).start()
        atexit.register(finish)
        dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_result_equals_torchruns(project):
    project.write("job/train.py", TRAIN)
    project.write("job/layers.py", "import torch\nmake = lambda: torch.nn.Linear(4, 2)")
    line = "--standalone --nproc-per-node=2 job/train.py --name 'a b' '--id=$local_rank' -m"
    shell = f"OUT=theirs {sys.executable} -m torch.distributed.run {line}"
    with subprocess.Popen(["bash", "-c", shell], cwd=project.home) as torchrun:
        cell = project.run(f"%spmd_run OUT=ours torchrun {line}".replace("=2 ", "=2 \\\n  "))
    assert torchrun.returncode == 0
    assert cell.text == "As under torchrun, --nnodes is 1. For more ranks, add --nnodes=2."
    for rank in range(2):
        ours, theirs = (
            json.loads((project.home / f"{whose}-{rank}.json").read_text())
            for whose in ("ours", "theirs")
        )
        ours["builtins"].remove("spmd_step")  # the one name that a script gains
        assert ours == theirs
        assert ours["argv"][0] == ["job/train.py", "--name", "a b", f"--id={rank}", "-m"]
    assert not (project.home / "ours-2.json").exists()


def test_each_run_starts_clean_and_sees_edits(project):
    project.script(
        """
        sys.dont_write_bytecode = False
        import comm
        sys.dont_write_bytecode = True
        import json, random, tempfile, numpy, torch
        print(comm.VALUE, hasattr(json, "mark"), os.environ.get("MARK"), "total" in globals())
        json.mark = os.environ["MARK"] = "left"
        draws = random.random(), numpy.random.rand(), torch.rand(1).item()
        open("draws", "a").write("%r %r %r " % draws)
        """
    )
    one_second = time.time() + 3600  # for both versions, however long the first run takes
    project.write("comm.py", "VALUE = 1")  # the name of a module that ipykernel has
    os.utime(project.home / "comm.py", (one_second, one_second))
    assert project.run("%spmd_run env.MARK=$WORLD_SIZE s.py").text == "[0-3] 1 False 4 False"
    project.write("comm.py", "VALUE = 2")
    os.utime(project.home / "comm.py", (one_second, one_second))
    assert project.run("%spmd_run s.py").text == "[0-3] 2 False None False"
    assert len(set((project.home / "draws").read_text().split())) == 2 * 4 * 3


def test_a_module_from_another_folder(project):
    project.write("sub/pkg/__init__.py", "SIZE = 3")
    project.write(
        "sub/pkg/train.py",
        """
        import os, sys
        from . import SIZE
        print(__name__, __spec__.name, SIZE, sys.argv[1:], sys.path[0] == os.getcwd())
        """,
    )
    project.run("%cd sub\nlr, more = 0.5, ['a b', 2]")
    try:
        cell = project.run("%spmd_run procs=2 -m pkg.train --lr {lr} {more} cold")
    finally:
        project.run("%cd ..")
    assert cell.text == "[0-3] __main__ pkg.train 3 ['--lr', '0.5', 'a b', '2', 'cold'] True"
    assert not (project.home / "pkg").exists()


def test_spawned_workers_import_the_script(project):
    project.script(
        """
        import multiprocessing
        def name(): return __name__
        if __name__ == "__main__" and rank == 3:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(name))
        """
    )
    result = project.value("jupyter_spmd.current().run_script('s.py', quiet=True).by_rank")
    assert result[3].strip() == "__mp_main__"


@pytest.mark.slow
def test_cold_is_in_time_for_what_torch_reads_on_import(project):
    project.script(
        """
        fresh = "torch" not in sys.modules
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch, torch._dynamo, torch.distributed as dist
        dist.init_process_group("gloo")
        print(fresh, torch._dynamo.config.verbose)
        assert not (fresh and rank)
        dist.barrier()
        """
    )
    warm = project.run("%spmd_run s.py").text
    assert "put cold or env.TORCHDYNAMO_VERBOSE=... before" in warm
    assert warm.endswith("[0-3] False False")
    cell = project.fail("%spmd_run cold nodes=1 s.py")
    assert cell.text == "[0-1] True True"
    assert "[0] waited in barrier (s.py, line 9)" in cell.error


@pytest.mark.parametrize("where", ["os.environ['MASTER_PORT'] = port", "pass"])
def test_a_script_that_spawns_its_own_ranks(project, where):
    project.script(f"""
        import socket, torch, torch.distributed as dist
        def work(index, port):
            {where}
            dist.init_process_group("gloo", rank=index, world_size=2)
            dist.all_reduce(value := torch.ones(1))
            print("sum", int(value))
            dist.destroy_process_group()
        if __name__ == "__main__":
            with socket.create_server(("", 0)) as free:
                port = str(free.getsockname()[1])
            torch.multiprocessing.spawn(work, [port], nprocs=2)
    """)
    assert project.run("%spmd_run nodes=1 procs=1 s.py").text.count("sum 2") == 2
