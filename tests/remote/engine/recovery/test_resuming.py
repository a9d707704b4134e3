"""%spmd_resume and the same loop end where a run with no fault does."""

import re
import shutil

import pytest

from ....harness import training
from ....harness.training import KEEP, kill, loop, state
from ....harness.waiting import eventually
from .backends import on_gloo, on_nccl


@pytest.fixture(scope="module")
def _notebooks():
    """Ranks of their own, since a snapshot changes what other tests' errors say."""
    notebooks = {}
    yield notebooks
    for notebook in notebooks.values():
        notebook.close()


@pytest.fixture
def ranks(_four_ranks):
    yield _four_ranks
    _four_ranks.give_back()
    _four_ranks.run("%spmd_keep off\n%spmd_restart nodes=2 procs=2")
    shutil.rmtree(_four_ranks.home / ".jupyter_spmd" / "kept")


def run_with_no_fault(ranks, setup):
    ranks.run(setup)
    ranks.run(loop(12))
    expected = ranks.by_rank("whole_state(), losses")
    ranks.run("%spmd dist.destroy_process_group()")
    ranks.run(setup)
    return expected


@pytest.mark.parametrize("spread", training.SPREADS)
def test_a_killed_rank_and_then_fewer_ranks(ranks, backend, spread):
    expected = run_with_no_fault(ranks, training.setup(spread, is_bound=backend.is_bound))
    ranks.run(f"{KEEP} steps=4\n%spmd mine = rank; old = [model]")
    error = ranks.fail(loop(12, kill(rank=2, step=6))).error
    assert "%spmd_resume goes on from the last snapshot" in error
    assert "%spmd_resume" in ranks.refuse("%spmd 1")

    said = ranks.run("%spmd_resume").text
    assert re.match(r"Rank 2 is back. Resumed from step 4, [12] steps? ago.\n", said)
    assert "The old model is still held by `old`" in said
    assert ranks.by_rank("globals().get('mine')") == [0, 1, None, 3]
    ranks.run(loop(12))
    assert ranks.by_rank("whole_state(), losses") == expected

    ranks.run("%spmd_restart procs=1")
    said = ranks.run("%spmd_resume").text
    assert "Resumed from step 12" in said
    assert "resharded from 4 ranks to 2" in said
    assert "Parts of `losses` differed" in said
    assert state(ranks) == [expected[0][0]] * 2
    ranks.run(loop(14))
    assert training.newest_step(ranks) == 15


@on_nccl
@pytest.mark.parametrize("spread", ["ddp", "fsdp"])
def test_a_poisoned_gpu(ranks, backend, spread):
    expected = run_with_no_fault(ranks, training.setup(spread, is_bound=backend.is_bound))
    ranks.run(f"{KEEP} steps=4")
    poison = "if (rank, step) == (1, 6): torch._assert_async(torch.zeros((), device=device))"
    error = ranks.fail(loop(12, poison)).error
    assert "cannot use CUDA again" in error
    assert "%spmd_resume goes on from the last snapshot" in error
    assert ranks.run("%spmd_resume").text.startswith("Rank 1 is back. Resumed from step 4")
    ranks.run(loop(12))
    assert ranks.by_rank("whole_state(), losses") == expected


@on_nccl
def test_the_set_up_needs_no_room_for_a_second_model(ranks, backend):
    ranks.run(training.setup("fsdp", width=2**15, is_bound=backend.is_bound))
    ranks.run("%spmd torch.cuda.reset_peak_memory_stats()")
    ranks.run(f"{KEEP} steps=2")
    ranks.run(loop(2))
    ranks.run("%spmd old = model, opt; before = torch.cuda.memory_allocated()")
    assert "`old`, and was moved to the CPU" in ranks.run("%spmd_resume").text
    assert ranks.by_rank("torch.cuda.memory_allocated() < 1.1 * before") == [True] * 4


def test_a_nan_is_left_behind(ranks, backend):
    expected = run_with_no_fault(ranks, training.setup("fsdp", is_bound=backend.is_bound))
    ranks.run(f"{KEEP} steps=2")
    said = ranks.run(loop(12, "if step == 5: opt.param_groups[0]['lr'] = float('nan')")).text
    assert said.count("No snapshot was taken") == 1
    assert "at step 6: on ranks 0-3, `model.0.weight` is not finite" in said
    assert "is not finite" in ranks.refuse("%spmd_keep now")
    assert ranks.run("%spmd_resume").text == "Resumed from step 4, 8 steps ago."
    ranks.run(loop(12))
    assert ranks.by_rank("whole_state(), losses") == expected


@on_gloo
def test_a_kill_in_the_middle_of_a_snapshot_and_in_the_background(ranks):
    expected = run_with_no_fault(ranks, training.setup())
    ranks.run(f"""
        {KEEP} steps=4
        %spmd ranks=0 Loader.state_dict = lambda it: {{"position": 4}} if step < 8 else os._exit(1)
    """)
    ranks.run(loop(12, options="wait=false"))
    ranks.fail("%spmd_output")
    assert ranks.run("%spmd_resume").text.startswith("Rank 0 is back. Resumed from step 4, ")
    ranks.run(loop(12))
    assert ranks.by_rank("whole_state(), losses") == expected


@on_gloo
def test_a_running_loop_is_kept_by_the_clock_on_request_and_at_an_interrupt(ranks):
    ranks.run(training.setup())
    ranks.run(loop(10**9, "time.sleep(0.01)", "wait=false"))
    assert "every 1 s" in ranks.run(f"{KEEP} every=1s").text
    first = training.newest_step(ranks)
    eventually(lambda: training.newest_step(ranks) > first)
    assert "/kept/" in ranks.run("%spmd_keep now").text
    assert "is still running" in ranks.refuse("%spmd_resume")
    ranks.run("%spmd_interrupt")
    expected = state(ranks)
    assert training.newest_step(ranks) == expected[0][-1]
    ranks.run("%spmd_resume")
    assert state(ranks) == expected


@on_gloo
def test_a_changed_model_or_a_failing_set_up_leaves_the_snapshot_whole(ranks):
    ranks.run(training.setup())
    ranks.run(f"{KEEP} steps=4")
    ranks.run(loop(6))
    expected = state(ranks)

    ranks.run(training.setup(width=10))
    refusal = ranks.refuse("%spmd_resume")
    assert "`model` is not the model of the snapshot: 0.weight has the shape [10, 8]" in refusal
    ranks.run("%spmd unmarked = 1")
    ranks.run(training.setup() + "step = 0 * unmarked")
    ranks.fail("%spmd rank == 3 and os._exit(1)")
    error = ranks.fail("%spmd_resume").error
    assert "NameError" in error
    assert "the snapshot is unharmed. That was the set-up cell that begins `import os" in error

    ranks.run(training.setup("fsdp"))
    assert "Resumed from step 6" in ranks.run("%spmd_resume").text
    assert state(ranks) == expected
