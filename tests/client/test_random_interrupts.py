"""Each magic is interrupted, once and twice, at seeded random moments."""

import random

import psutil
import pytest

from ..harness.waiting import eventually

# The signals are sent from within, so that each comes while the magic runs or not at all.
INTERRUPTED = """
    import os, signal, threading, time, traceback
    def interrupted(line, delays):
        name, _, rest = line[1:].partition(" ")
        magic, over = get_ipython().find_line_magic(name), threading.Event()
        def send():
            for delay in delays:
                if not over.wait(delay) and signal.getsignal(2) is not signal.default_int_handler:
                    os.kill(os.getpid(), signal.SIGINT)
        (sender := threading.Thread(target=send, daemon=True)).start()
        began = time.monotonic()
        try:
            try:
                magic(rest)
            finally:
                over.set(), sender.join()
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            is_raw = not hasattr(error, "_render_traceback_")
            if is_raw and any("/jupyter_spmd/" in frame.filename for frame in frames[2:]):
                raise
        assert signal.getsignal(2) is signal.default_int_handler
        return time.monotonic() - began
"""
MAGICS = [
    "%spmd total = sum(range(10**5))",
    "%spmd_status",
    "%spmd_push data",
    "%spmd_pull data",
    "%spmd_sync",
    "%spmd_fetch copied/0.txt fetched.txt",
    "%spmd_forward {port}",
    "%spmd_output",
    "%spmd_interrupt",
    "%spmd_run script.py",
    "%spmd_restart",
]


def moments(seed, duration, count):
    choose = random.Random(seed).uniform
    return [[choose(0, duration), *[choose(0, 0.15)] * (n % 2)] for n in range(count)]


def interrupt(notebook, line, delays):
    """An interrupt can cut off the end of a magic's last line, so a space goes first."""
    return float(notebook.run(f"print('', interrupted({line!r}, {delays}))").text.split()[-1])


def jobs_of(notebook):
    shells = (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
    return [words for words in shells if words and str(notebook.home) in " ".join(words[1:2])]


def test_each_magic_works_again_afterwards(no_torch, notebook, tmp_path_factory):
    there = tmp_path_factory.mktemp("there")
    (notebook.home / "copied").mkdir()
    for n in range(50):
        (notebook.home / "copied" / f"{n}.txt").write_text("x" * 10_000)
    (notebook.home / "script.py").write_text("print('ran')")
    notebook.run(INTERRUPTED)
    notebook.run(f"""
        %allocate nodes=2 procs=1 host=local cwd={there}
        import socket
        data, server = bytes(2**23), socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
    """)
    for line in MAGICS:
        duration = interrupt(notebook, line, [])
        for delays in moments(line, duration, 6):
            notebook.run("%spmd kept = 1")
            interrupt(notebook, line, delays)
            eventually(lambda: not notebook.start("%spmd 1").finish().error_name)
            assert line == "%spmd_restart" or notebook.by_rank("kept") == [1, 1], (line, delays)
        notebook.run(line)


def allocating_leaks_no_job(notebook, line, jobs, count):
    notebook.run(INTERRUPTED)
    duration = interrupt(notebook, line, [])
    ending = interrupt(notebook, "%deallocate", [])
    for starts, ends in zip(moments(1, duration, count), moments(2, ending, count), strict=True):
        interrupt(notebook, line, starts)
        interrupt(notebook, "%deallocate", ends)
        notebook.run("%deallocate")
        eventually(lambda: not jobs())
    notebook.run(f"{line}\n%spmd 1")


def test_no_local_job_is_leaked(no_torch, notebook):
    allocating_leaks_no_job(notebook, "%allocate host=local", lambda: jobs_of(notebook), count=8)


@pytest.mark.slow
def test_no_job_on_the_cluster_is_leaked(tidy, notebook, cluster):
    line = f"%allocate host=testbed ssh_config={cluster.ssh_config} {cluster.without_torch}"
    allocating_leaks_no_job(notebook, line, cluster.jobs, count=12)


def test_a_first_import_in_the_notebook_is_never_cut_short(bare):
    package = bare.home / "half_imported"
    package.mkdir(exist_ok=True)
    (package / "__init__.py").write_text("from . import first, second\nclass Value: pass")
    (package / "first.py").write_text("")
    (package / "second.py").write_text(
        "import os, signal, time\nif 'RANK' not in os.environ:\n"
        "    signal.raise_signal(2)\n    time.sleep(0.1)"
    )
    bare.run("%spmd import half_imported; value = half_imported.Value()")
    assert bare.fail("%spmd_pull value").error_name == "Interrupted"
    bare.run("import half_imported\nhalf_imported.first\n%spmd_pull value")
