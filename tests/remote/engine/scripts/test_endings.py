"""Failures, exits, interrupts and the debugger."""

import psutil
import pytest

from ....harness.waiting import eventually, is_alive


def test_a_failure_frees_the_peers_and_keeps_its_frames(project):
    project.script(
        """
        import atexit
        atexit.register(print, "at exit")
        sys.excepthook = lambda kind, *_: print("hook", kind.__name__)
        log = open(f"log{rank}", "w")
        def step(size):
            log.write("so far")
            return size / (rank - 2)
        step(7)
        dist.barrier()
        """,
        group=True,
    )
    cell = project.fail("%spmd_run s.py")
    assert cell.text == "[2] hook ZeroDivisionError\n[0-3] at exit"
    assert "[0-1,3] waited in barrier (s.py, line 13), which rank 2 never called" in cell.error
    assert cell.error.endswith(
        "The script failed on rank 2: ZeroDivisionError: division by zero. "
        "Inspect it with %debug_rank 2"
    )
    assert "jupyter_spmd/" not in cell.error
    assert (project.home / "log2").read_text() == "so far"
    assert "These are the script's ranks" in project.run("%spmd_status").text
    pids = project.value("[each.pid for each in jupyter_spmd.current().status().ranks]")
    processes = list(map(psutil.Process, pids))

    debugger = project.start("%debug_rank 2")
    assert debugger.type("p size") == "7"
    debugger.type("q")
    project.run("%spmd pass")
    assert not any(map(is_alive, processes))


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("sys.exit(3)", "exited with code 3."),
        ("os.kill(os.getpid(), 11)", "was killed by SIGSEGV on local0."),
    ],
)
def test_an_exit_code_fails_the_cell(project, ending, message):
    project.script(f"if rank == 1: {ending}\ndist.barrier()", group=True)
    cell = project.fail("%spmd_run s.py")
    assert cell.error.endswith(f"The script failed on rank 1: {message}")


@pytest.mark.slow
def test_gloos_threads_may_lag_behind_the_end(project):
    project.script(
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, core := {cores[rank % len(cores)]})
        for tid in map(int, os.listdir("/proc/self/task")):
            if open(f"/proc/self/task/{tid}/comm").read() == "pt_gloo_runloop\\n":
                os.sched_setaffinity(tid, core)
                os.setpriority(os.PRIO_PROCESS, tid, 10)
                slowed = True
        model(torch.ones(4)).sum().backward()
        assert slowed
        """,
        group=True,
    )
    for _ in range(3):
        assert project.run("%spmd_run s.py").text == ""


def test_ranks_may_end_early_and_well(project, gate):
    project.script(
        f"""
        dist.send(torch.ones(1), rank + 2) if rank < 2 else dist.recv(torch.ones(1), rank - 2)
        if rank < 2:
            (sys.exit, os._exit)[rank](0)
        {gate.wait}
        time.sleep(1.5)  # as still as ranks that are stuck
        print("went on")
        """,
        group=True,
    )
    cell = project.start("%spmd_run s.py").until(lambda cell: "[0-1] done" in cell.states)
    gate.open()
    assert (cell.finish().text, cell.error) == ("[2-3] went on", "")


def test_a_failure_stops_ranks_that_would_work_on(project):
    project.script("assert rank\ntime.sleep(3600)")
    cell = project.fail("%spmd_run s.py")
    assert cell.error_name == "CellError"
    assert "[1-3] was stopped at s.py, line 4, as the script had failed" in cell.error
    assert "The script failed on rank 0: AssertionError." in cell.error


def test_an_interrupt(project):
    project.script(
        """
        try:
            print("ready")
            time.sleep(3600) if rank else dist.barrier()
        except KeyboardInterrupt:
            if rank == 3:
                sys.exit(1)
            raise
        """,
        group=True,
    )
    cell = project.start("%spmd_run s.py").until(lambda cell: "[0-3] ready" in cell.live)
    project.interrupt()
    assert cell.finish().error.endswith("The script was interrupted on ranks 0-3.")


def test_a_handler_of_the_scripts_own_can_still_communicate(project):
    project.script(
        """
        import signal, threading
        stop = threading.Event()
        signal.signal(signal.SIGINT, lambda *_: stop.set())
        print("ready")
        stop.wait()
        time.sleep(1.5 * (rank == 0))  # a checkpoint
        dist.barrier()
        print("saved")
        """,
        group=True,
    )
    cell = project.start("%spmd_run s.py").until(lambda cell: "[0-3] ready" in cell.live)
    project.interrupt()
    assert (cell.finish().text, cell.error) == ("[0-3] ready\n[0-3] saved", "")


def test_a_second_interrupt_kills_the_script_and_its_children(project):
    project.script(
        """
        import signal, subprocess
        signal.signal(signal.SIGINT, lambda *_: print("no"))
        open(f"child{rank}", "w").write(str(subprocess.Popen(["sleep", "3600"]).pid))
        print("ready")
        time.sleep(3600)
        """
    )
    cell = project.start("%spmd_run s.py").until(lambda cell: "[0-3] ready" in cell.live)
    child = psutil.Process(int((project.home / "child3").read_text()))
    project.interrupt()
    cell.until(lambda cell: "[0-3] no" in cell.live)
    project.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    eventually(lambda: not is_alive(child))
    eventually(lambda: not project.value("jupyter_spmd.current().is_running()"))


def test_a_breakpoint_in_an_imported_module(project):
    project.write("steps.py", "def step(x):\n    if x == 1: breakpoint()\n    return x")
    project.script("import steps\nprint(steps.step(rank))\ndist.barrier()", group=True)
    cell = project.start("%spmd_run view=1 s.py")
    cell.type("x = 41")
    assert "[1] stopped at steps.py, line" in cell.printed
    cell.type("c")
    assert cell.finish().error == ""
    assert "41" in cell.text.splitlines()[-1]


def test_in_the_background(project, gate):
    project.script(f"step = 5 + rank\nprint('begun')\n{gate.wait}\nassert rank != 3")
    assert "is running on ranks 0-3" in project.run("%spmd_run wait=false s.py").text
    eventually(lambda: "begun" in project.value("jupyter_spmd.current().output()[2]"))
    for line in ("%spmd 1", "%spmd_run s.py"):
        assert "is still running on ranks 0-3" in project.refuse(line)
    debugger = project.start("%debug_rank 2")
    assert debugger.type("p step") == "7"
    debugger.type("c")
    debugger.finish()
    gate.open()
    eventually(lambda: not project.value("jupyter_spmd.current().is_running()"))
    unseen = project.fail("%spmd 1").error
    assert "went wrong in the background. The script failed on rank 3: AssertionError" in unseen


def test_mistakes(project):
    project.write("train.py", "print('ran'")
    for line, message in {
        "trian.py": "trian.py cannot be read (No such file or directory). Did you mean train.py?",
        "train.py": "SyntaxError: '(' was never closed",
        "train.py --lr $lr": "$lr is not set on the ranks. Write {lr} for the notebook's variable",
        "train.sh": "Paste its torchrun line after %spmd_run",
        "-m train/x.py": "is not a module's name",
        "ranks=0 train.py": "has no option",
        "procs=0 train.py": "procs= takes",
        "view=4 train.py": "no rank 4",
        "torchrun --nproc-per-node=4 train.py": "the notebook has nodes=2 procs=2",
    }.items():
        cell = project.fail(f"%spmd_run {line}")
        assert message in cell.error
        assert "/remote/" not in cell.error


def test_ranks_that_cannot_start_or_are_slow_to(project, gate):
    project.script("print('ran')")
    project.write("broken/torch.py", "raise ImportError('half installed')")
    refusal = project.refuse(f"%spmd_run env.PYTHONPATH={project.home}/broken s.py")
    assert "The script's ranks did not start" in refusal
    with open(refusal.splitlines()[-1].split()[0]) as log:
        assert "ImportError: half installed" in log.read()

    project.write("slow/torch.py", f"{gate.wait}\nraise ImportError")
    cell = project.start(f"%spmd_run env.PYTHONPATH={project.home}/slow s.py")
    cell.until(lambda cell: "Starting the script's ranks" in cell.text)
    project.interrupt()
    assert "The script was not run." in cell.finish().error
    assert project.by_rank("rank") == [0, 1, 2, 3]  # with the import still stuck


def test_an_error_that_the_script_prints_before_it_exits_can_be_debugged(project):
    project.script("""
        def train(rate):
            return 1 / rate
        try:
            train(0)
        except Exception as error:
            print("Error executing job:", error)
            sys.exit(1)
    """)
    assert "ZeroDivisionError" in project.fail("%spmd_run s.py").error
    assert "\n0" in project.run("%debug_rank 2", typed=["p rate", "q"]).text
