"""Nothing that the user's code raises, at any time, ends a rank or loses its output."""

import pytest

from ...harness.waiting import eventually


@pytest.fixture
def ranks(bare):
    """They have the same processes and variables afterwards."""
    bare.run("%spmd import io, signal, sys, threading; kept = os.getpid()")
    yield bare
    assert bare.by_rank("kept == os.getpid()") == [True] * 4


@pytest.mark.parametrize(
    "error", ["TimeoutError", "SystemExit", "ConnectionError", "GeneratorExit"]
)
def test_a_signal_handler_that_raises_between_cells(ranks, tmp_path, error):
    ranks.fail(f"""
        %%spmd
        def handler(*_):
            open(f"{tmp_path}/{{rank}}", "w").close()
            raise {error}
        signal.signal(signal.SIGALRM, handler)
        1 / 0
    """)
    pids = ranks.by_rank("kept")
    ranks.run(f"import os, signal\nfor pid in {pids}: os.kill(pid, signal.SIGALRM)")
    eventually(lambda: len(list(tmp_path.iterdir())) == 4)
    warning = f"the handler of SIGALRM raised {error} between cells"
    eventually(lambda: warning in ranks.run("%spmd 1").text)
    assert ranks.by_rank("signal.signal(signal.SIGALRM, signal.SIG_DFL) is handler") == [True] * 4


def test_a_handler_still_raises_in_its_cell_however_often_it_comes(ranks):
    failed = ranks.fail("""
        %%spmd
        def handler(*_): raise TimeoutError("too slow")
        signal.signal(signal.SIGALRM, handler)
        assert signal.getsignal(signal.SIGALRM) is handler
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        time.sleep(999)
    """)
    assert "TimeoutError: too slow" in failed.error
    stop = "%spmd signal.setitimer(signal.ITIMER_REAL, 0)"
    eventually(lambda: not ranks.start(stop).finish().error_name)


@pytest.mark.parametrize(
    "mistake",
    [
        "class Odd(BaseException):\n    def __str__(self): raise SystemExit\nraise Odd",
        "events = get_ipython().events\n"
        "def once(*_): events.unregister('post_run_cell', once); sys.exit(3)\n"
        "events.register('post_run_cell', once)",
        "def trace(frame, *_):\n    if 'stdio' in frame.f_code.co_filename: raise SystemExit\n"
        "sys.settrace(trace)",
        "def profile(frame, *_):\n    if frame.f_code.co_name == 'receive': raise SystemExit\n"
        "sys.setprofile(profile)",
    ],
    ids=["str", "event", "trace", "profile"],
)
def test_other_hooks_that_raise(ranks, mistake):
    ranks.start(f"%%spmd\n{mistake}").finish()
    ranks.run("%spmd sys.settrace(None); sys.setprofile(None)")


def test_a_watchdog_that_raises_in_the_main_thread_between_cells(ranks, gate, tmp_path):
    ranks.run(f"""
        %%spmd
        import ctypes
        def watch(main=ctypes.c_ulong(threading.get_ident())):
            {gate.wait}
            ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(TimeoutError))
            open(f"{tmp_path}/{{rank}}.sent", "w").close()
        threading.Thread(target=watch).start()
    """)
    gate.open()
    eventually(lambda: len(list(tmp_path.glob("*.sent"))) == 4)
    eventually(lambda: "another thread raised TimeoutError between" in ranks.run("%spmd 1").text)


def test_a_pickle_that_exits(ranks):
    ranks.run("%%spmd\nclass Leaves:\n    def __reduce__(self): sys.exit(1)\nleaves = Leaves()")
    assert "SystemExit" in ranks.refuse("%spmd_pull leaves")
    ranks.run("import sys\nclass Leaves:\n    def __reduce__(self): return sys.exit, (1,)")
    assert "SystemExit" in ranks.refuse("leaves = Leaves()\n%spmd_push leaves")


@pytest.mark.parametrize(
    "replacement",
    [
        "io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "io.TextIOWrapper(sys.stdout.detach(), encoding='utf-8')",
        "os.fdopen(sys.stdout.fileno(), 'w')",
        "__import__('codecs').getwriter('utf-8')(sys.__stdout__.buffer)",
    ],
)
def test_output_arrives_in_its_cell_whatever_replaces_the_stream(ranks, gate, replacement):
    for _ in range(3):  # dropping the last one must not close what this one writes to
        assert ranks.run(f"%%spmd\nsys.stdout = {replacement}\nprint('a')").text == "[0-3] a"
    if "codecs" not in replacement:
        cell = ranks.start(f"%%spmd\nprint('meanwhile')\n{gate.wait}")
        cell.until(lambda cell: "[0-3] meanwhile" in cell.live)
        gate.open()
        cell.finish()
    ranks.run("%spmd sys.stdout.close()")
    assert ranks.run("%spmd print('b')").text == "[0-3] b"


@pytest.mark.parametrize(
    "loss", ["os.close(1); os.close(2)", "del sys.stdout", "sys.stdout.detach()"]
)
def test_a_stream_that_is_lost_is_back_in_the_next_cell(ranks, loss):
    ranks.start(f"%spmd _ = None; {loss};").finish()
    assert ranks.run("%spmd print('a'); print('b', file=sys.stderr)").text == "[0-3] a\n[0-3] b"


def test_an_interrupt_waits_for_a_librarys_import_but_not_for_the_users(ranks, tmp_path, gate):
    package = tmp_path / "site-packages" / "slow_library"
    package.mkdir(parents=True)
    waits = f"import signal, sys\nprint('importing')\nsignal.raise_signal(2)\n{gate.wait}\n"
    (package / "__init__.py").write_text("from . import first, second\n")
    (package / "first.py").write_text("")
    (package / "second.py").write_text(waits)
    (tmp_path / "own_module.py").write_text(waits)
    ranks.run(f"%spmd sys.path += ['{tmp_path}', '{package.parent}']")
    assert ranks.fail("%spmd import own_module").error_name == "CellInterrupted"

    cell = ranks.start("%%spmd\nimport slow_library\nran_on = True")
    cell.until(lambda cell: "[0-3] importing" in cell.live)
    gate.open()
    assert cell.finish().error_name == "CellInterrupted"
    whole = "hasattr(sys.modules['slow_library'], 'first'), 'ran_on' in globals(), sys.gettrace()"
    assert ranks.by_rank(whole) == [(True, False, None)] * 4


@pytest.mark.parametrize("naps", [10, 1])
def test_a_profile_has_none_of_our_waits(ranks, naps):
    ranks.run(f"""
        %%spmd
        with torch.profiler.profile(with_stack=True) as profile:
            for _ in range({naps}): time.sleep({naps} / 100)  # the hub probes the long one
        rows = sorted(profile.key_averages(), key=lambda row: -row.self_cpu_time_total)
    """)
    assert ranks.by_rank("'<built-in function sleep>' in [row.key for row in rows]") == [True] * 4
    assert ranks.by_rank("[row.key for row in rows if 'socketpair' in row.key]") == [[]] * 4
