"""Reading, changing and stopping a training loop while it runs."""

import re

import pytest

from ....harness.waiting import eventually
from .backends import on_gloo
from .test_training import KINDS

QUICK = ("DdpScheduled", "FsdpWithTensorParallel", "Pipeline")
ALL_KINDS = [
    kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow)
    for kind in (*KINDS, "DdpScheduled", "DdpSkipping", "DdpTwoOptimizers", "DdpCompiledStep")
]
SPIN = "try:\n    while True: time.sleep(0.01)\nfinally: spun = True"
HALVE = "run.optimizer.param_groups[0]['lr'] /= 2"


def train(notebook, kind="Ddp"):
    notebook.run(f"%spmd run = {kind}()")
    notebook.run("%spmd wait=false run.train(10**9)")
    goes_on(notebook)


def goes_on(notebook):
    def step():
        return notebook.run("%spmd ranks=0 at=now run.step").text

    before = step()
    eventually(lambda: step() != before)


@pytest.fixture
def looping(trainer):
    train(trainer)
    yield trainer
    trainer.give_back()
    trainer.run("%spmd_interrupt")


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_change_and_an_interrupt_give_the_weights_of_a_run_written_so(trainer, kind):
    train(trainer, kind)
    said = trainer.run(f"%%spmd at=step\nchanged_at = run.step\n{HALVE}").text
    goes_on(trainer)
    assert re.search(r"Cell \d+ was interrupted\.$", trainer.run("%spmd_interrupt").text)
    ((changed_at, end),) = set(trainer.by_rank("changed_at, run.step"))
    assert kind == "DdpSkipping" or said == f"Ran after step {changed_at:,} on ranks 0-3."
    trainer.run(f"%spmd live = run.state(); run = {kind}(); run.train(changed_at); {HALVE}")
    assert trainer.by_rank(f"(run.train({end}), run.state() == live)[1]") == [True] * 4


def test_a_counted_loop_that_is_run_again_neither_repeats_nor_skips(trainer):
    trainer.run("%spmd run, step, seen = Ddp(), 0, []")
    for _ in range(3):
        cell = trainer.start("""
            %%spmd
            for step in range(step, 10**9):
                seen.append(step)
                run.optimizer.zero_grad()
                run.backward(*run.batch())
                run.optimizer.step()
                print("stepped")
        """)
        cell.until(lambda cell: len(cell.ranks_that_printed("stepped")) == 4)
        trainer.interrupt()
        assert cell.finish().error.endswith("The cell was interrupted on ranks 0-3.")
    ((_, is_whole),) = set(trainer.by_rank("step, seen == list(range(step))"))
    assert is_whole


@on_gloo
@pytest.mark.parametrize("silent", ["'all'", "2"])
def test_an_interrupt_waits_for_a_step_in_which_ranks_cannot_answer(trainer, tmp_path, silent):
    train(trainer)
    trainer.run(f"""
        %%spmd at=step
        import ctypes
        def keep_the_gil():
            open("{tmp_path}/" + str(rank), "w").close()
            ctypes.PyDLL(None).sleep(3)
        began = run.step
        Faults.arm({silent}, "loss", 1, keep_the_gil)
    """)
    eventually(lambda: len(list(tmp_path.iterdir())) == (1 if silent == "2" else 4))
    trainer.run("%spmd_interrupt")
    (taken,) = set(trainer.by_rank("run.step - began"))
    assert taken > 0


def test_pulling_and_pushing_happen_between_steps(trainer):
    train(trainer, "Fsdp")
    trainer.run("%spmd at=step weight = run.model[0][0].weight")
    trainer.run("%spmd_pull weight rank=0")
    assert trainer.value("tuple(weight.shape)") == (8, 8)
    trainer.run("limit = 7\n%spmd_push limit")
    assert trainer.run("%spmd at=now limit").text == "[0-3] 7"
    goes_on(trainer)
    trainer.run("%spmd_interrupt")


def test_a_body_may_evaluate_with_collectives_and_steps_of_its_own(looping):
    cell = looping.run("""
        %%spmd at=step
        probe = Ddp()
        probe.train(2)
        print(total(), probe.step, loop_frame.f_locals["steps"])
    """)
    assert cell.text.startswith("[0-3] 10.0 2 1000000000\nRan after step ")
    goes_on(looping)


def test_a_request_that_fails_leaves_the_loop_running(looping):
    for line, said in {
        "at=step 1 / (rank != 2)": "failed on rank 2: ZeroDivisionError.*The loop runs on",
        "at=step raise SystemExit": "SystemExit.*The loop runs on",
        "at=step input()": "has no prompt",
        "at=step ranks=0 total()": "other ranks would take no part",
        "at=now total()": "other ranks would take no part. With at=step",
        "at=now total(": "SyntaxError",
        "total()": "is still running on ranks 0-3.*at=now.*at=step",
    }.items():
        assert re.search(said, looping.fail(f"%spmd {line}").error)
        goes_on(looping)


def test_interrupting_a_body_that_hangs_leaves_the_loop_running(looping):
    for moment, hang in (("now", "time.sleep(999)"), ("step", "time.sleep(999)"), ("now", SPIN)):
        cell = looping.start(f"%%spmd at={moment}\nprint('in')\n{hang}")
        cell.until(lambda cell: cell.live == "[0-3] in")
        looping.interrupt()
        assert "interrupted on ranks 0-3" in cell.finish().error
        goes_on(looping)
    eventually(lambda: "False" not in looping.run("%spmd at=step 'spun' in globals()").text)


@pytest.mark.parametrize("left", ["assert rank != 1", "rank == 1 and time.sleep(999)"])
def test_a_body_that_leaves_the_groups_out_of_step_stops_the_loop_whole(trainer, left):
    train(trainer)
    cell = trainer.start(f"%%spmd at=step\nprint('in')\n{left}\ntotal()")
    if "sleep" in left:
        cell.until(lambda cell: cell.live == "[0-3] in")
        trainer.interrupt()
    error = cell.finish().error
    assert re.search("failed on rank 1: AssertionError|was interrupted", error)
    assert "the loop was stopped between two steps" in error
    assert "The process groups were healed" in error
    (end,) = set(trainer.by_rank("run.step"))
    assert trainer.by_rank(f"run.train({end + 2})") == trainer.by_rank(f"Ddp().train({end + 2})")


@on_gloo
def test_a_loop_without_steps_is_waited_for_until_it_ends_or_we_give_up(four, gate):
    four.run(f"%%spmd wait=false\n{gate.wait}")
    cell = four.start("%spmd at=step print('ran')")
    cell.until(lambda cell: "marks its steps with spmd_step()" in cell.text)
    four.interrupt()
    assert "No longer waiting for a step. The loop runs on." in cell.finish().error
    cell = four.start("%spmd at=step print('ran')")
    cell.until(lambda cell: "Waiting for the end of a step" in cell.text)
    gate.open()
    assert "ended before its next step. Run this again." in cell.finish().error


@on_gloo
def test_a_death_during_a_pause_is_not_said_to_leave_the_loop_running(looping):
    error = looping.fail("%spmd at=step rank == 1 and os.kill(os.getpid(), 9)").error
    assert "Rank 1 died" in error
    assert "runs on" not in error
    looping.run("%spmd_restart")


@on_gloo
def test_figures_and_edits_are_pointed_out_in_the_visit(trainer):
    (module := trainer.home / "edited_in_a_loop.py").write_text("x = 1")
    trainer.run("%spmd import edited_in_a_loop")
    train(trainer)
    module.write_text("x = 22")
    cell = trainer.run("%spmd ranks=0 at=step import matplotlib.pyplot as plt; plt.plot([1]);")
    assert "the loop still runs the old edited_in_a_loop.py" in cell.text
    assert any("image/png" in output for output in cell.outputs) or "<img" in cell.html
    assert "Figure" not in trainer.run("%spmd_interrupt").text
    module.write_text("x = 1")


@on_gloo
def test_a_loop_may_mark_its_own_steps(four):
    four.run("""
        %%spmd wait=false
        done = 0
        while True:
            total()
            done += 1
            spmd_step()
    """)
    said = four.run("%spmd at=step paused_at = done").text
    four.run("%spmd_interrupt")
    ((paused_at, _),) = set(four.by_rank("paused_at, done"))
    assert said == f"Ran after step {paused_at:,} on ranks 0-3."


@on_gloo
def test_a_rank_at_a_breakpoint_is_named(trainer):
    trainer.run("%spmd run = Ddp(); Faults.arm(2, 'loss', 2, lambda: breakpoint())")
    trainer.run("%spmd wait=false run.train(10**9)")
    eventually(lambda: "paused" in trainer.run("%spmd_status").text)
    assert "%debug_rank 2" in trainer.refuse("%spmd at=step pass")
    assert trainer.run("%spmd ranks=2 at=now run.step").text == "[2] 1"
    trainer.run("%debug_rank 2", typed=["c"])
    goes_on(trainer)
    trainer.run("%spmd_interrupt")


@on_gloo
def test_a_second_interrupt_does_not_wait_for_the_step(trainer):
    trainer.run("%spmd Faults.arm(1, 'loss', 3, lambda: print('in') or time.sleep(999))")
    cell = trainer.start("%spmd Ddp().train(10**9)")
    cell.until(lambda cell: cell.ranks_that_printed("in"))
    trainer.interrupt()
    cell.until(lambda cell: "Stopping at the end of this step" in str(cell.snapshots[-1]["notes"]))
    trainer.interrupt()
    assert cell.finish().error.endswith("The cell was interrupted on ranks 0-3.")


@on_gloo
def test_nothing_is_compiled_again(trainer):
    train(trainer, "DdpCompiled")
    eventually(lambda: trainer.run("%spmd ranks=0 at=now run.step > 3").text == "[0] True")
    count = "torch._dynamo.utils.counters['frames']['total']"
    trainer.run(f"%spmd at=step compiled = {count}")
    trainer.run("%spmd at=now ones() + 1")
    trainer.run("%spmd at=step ranks=1 ones() + 1")
    trainer.run("%spmd_interrupt")
    assert trainer.by_rank(f"{count} - compiled") == [0] * 4


@on_gloo
def test_on_idle_ranks_it_is_a_cell_like_any_other(four):
    for moment in ("now", "step", "'Step'"):
        assert four.run(f"%spmd at={moment} total()").text == "[0-3] 10.0"
    assert four.run("%spmd at = 3; at").text == "[0-3] 3"
    assert four.refuse("%%spmd at=later\npass") == "at= takes now or step, not 'later'."
    assert "cannot run in the background" in four.refuse("%spmd at=now wait=false pass")


@pytest.mark.slow
def test_a_loop_goes_on_when_the_kernel_dies_during_its_pause(open_notebook, no_torch, gate):
    first = open_notebook()
    first.run("%allocate host=local procs=2")
    first.run("%%spmd wait=false\nserved = False\nwhile not served: spmd_step()\nopen('end', 'w')")
    cell = first.start(f"%%spmd at=step\nprint('in')\n{gate.wait}\nserved = True")
    cell.until(lambda cell: cell.live == "[0-1] in")
    first.kill()
    gate.open()
    eventually((first.home / "end").exists)
    open_notebook().run("%allocate host=local procs=2")  # in order to release it
