"""What a GPU adds: its work ends, or fails, after the code that has queued it."""

import os
import re
import signal

import pytest

from .backends import on_nccl
from .test_interrupts import next_refusal
from .test_stuck_ranks import HEALED, works

pytestmark = on_nccl

UNTRUSTED = "results that the GPU computed after the unfinished collective cannot be trusted"
NO_STEP = "No optimizer step was part of that."
SLOW = "torch.cuda._sleep(3 * 10**9)"  # seconds, at a GPU's clock rate
FOR_EVER = "torch.cuda._sleep(10**13)"


@pytest.mark.parametrize(
    "exchange",
    [
        "dist.all_reduce(kept); kept -= 3",
        "[w.wait() for w in dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), (rank + 1) % 4),"
        " dist.P2POp(dist.irecv, kept.zero_(), (rank - 1) % 4)])]",
    ],
    ids=["collective", "batch"],
)
def test_what_is_matched_finishes_before_the_abort(four, exchange):
    four.run(f"%spmd kept = ones(); {exchange}")
    error = four.fail(f"""
        %%spmd
        kept = ones()
        if rank == 2: {SLOW}
        {exchange}
        assert rank != 1
        dist.all_reduce(lost := ones())
    """).error
    assert "[0,2-3] started" in error
    assert f"which rank 1 never called\n{HEALED}\nOn ranks 0,2-3, {UNTRUSTED}" in error
    assert four.by_rank("kept.item()") == [1] * 4


def test_a_rank_is_released_whose_peer_is_stuck_in_another_group(four):
    four.run("%spmd first, second = dist.new_group([2, 3]), dist.new_group([0, 2])")
    cell = four.fail("""
        %%spmd
        assert rank != 3
        if rank == 2: dist.all_reduce(ones(), group=first)
        if rank in (0, 2): total(second)
    """)
    assert "all_reduce, which rank 2 had queued behind a wait for rank 3" in cell.error
    assert f"On ranks 0,2, {UNTRUSTED}" in cell.error
    assert works(four)


@pytest.mark.parametrize("saving", ["torch.save(value, path)", "__import__('pickle').dumps(value)"])
def test_saving_is_released_and_spares_the_last_checkpoint(four, tmp_path, saving):
    four.run(f"%spmd path = f'{tmp_path}/{{rank}}.pt'; torch.save(ones(), path)")
    error = four.fail(f"%spmd assert rank != 1; dist.all_reduce(value := ones()); {saving}").error
    assert f"for the GPU to finish all_reduce, which rank 1 never called\n{HEALED}" in error
    assert four.by_rank("torch.load(path).item()") == [1] * 4


def test_a_wait_that_holds_the_gil_is_named_and_the_others_are_freed(four, spent):
    cell = four.start("""
        %%spmd
        assert rank != 1
        dist.all_reduce(value := ones())
        print("queued")
        if rank == 0: value.numpy(force=True)
    """)
    cell.until(lambda cell: cell.live == "[0,2-3] queued" and "[1] failed" in cell.states)
    four.interrupt()
    cell.until(lambda cell: "Waiting for rank 0 to stop" in str(cell.snapshots[-1]["notes"]))
    four.interrupt()
    error = cell.finish().error
    assert re.search(r"line 4\n.*holds the GIL\n.*it cannot\n +be released.*%spmd_restart", error)
    assert four.run("%spmd ranks=1-3 ones().item()").text == "[1-3] 1.0"


def test_a_cell_ends_when_its_gpu_work_has(four):
    four.run(f"%%spmd\nwith torch.cuda.stream(side := torch.cuda.Stream()): {SLOW}")
    assert all(four.by_rank("side.query()"))


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "dist.all_reduce(ones(8 if rank == 1 else 4))",
            "whose all_reduce of [48] Float met the all_reduce of [48] Float",
        ),
        (
            "dist.broadcast(ones(), 1) if rank == 1 else dist.all_reduce(ones())",
            "whose (all_reduce met the broadcast|broadcast met the all_reduce)",
        ),
        (
            "dist.all_reduce(ones(), async_op=True) if rank else dist.barrier(async_op=True)",
            "whose (barrier met the all_reduce|all_reduce met the barrier)",
        ),
    ],
    ids=["size", "kind", "finishing"],
)
def test_collectives_that_differ_fail_their_own_cell(four, code, said):
    error = four.fail(f"%spmd {code};").error
    assert re.search(said, error)
    assert f"{HEALED}\nOn ranks 0-3, {UNTRUSTED}" in error
    assert works(four)


def test_sizes_that_may_differ_are_no_clash(four):
    four.run("""
        %%spmd
        dist.all_gather([ones(n + 1) for n in range(4)], ones(rank + 1))
        dist.reduce_scatter(ones(rank + 1), [ones(n + 1) for n in range(4)])
        dist.all_to_all_single(ones(4 * rank + 4), ones(10), [rank + 1] * 4, [1, 2, 3, 4])
        dist.gather_object("x" * rank, [None] * 4 if rank == 0 else None)
        dist.broadcast(ones().view(torch.uint8) if rank else ones(), 0)
    """)
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


def test_an_error_of_nccls_own_fails_the_cell(simulated):
    simulated.run("%spmd total(); os.environ['SIMGPU_REMOTE_ERRORS'] = '1'")
    error = simulated.fail("%spmd rank == 2 and simulation.simgpuLoseNetwork(); total()").error
    simulated.run("%spmd del os.environ['SIMGPU_REMOTE_ERRORS']")
    assert re.search(r"\[2\] waited .* and NCCL reported an error", error)
    assert works(simulated)


def test_a_network_that_goes_silent_meets_the_timeout(simulated):
    simulated.run("%spmd short = dist.new_group(timeout=__import__('datetime').timedelta(0, 2))")
    error = simulated.fail("%spmd simulation.simgpuLoseNetwork(); total(short)").error
    assert "to finish all_reduce, past the group's timeout of 2 s" in error
    assert simulated.by_rank("total(short)") == [10] * 4


def test_a_second_interrupt_aborts_what_never_ends_and_the_next_cell_tells_of_it(simulated):
    pid = simulated.by_rank("os.getpid()")[3]
    cell = simulated.start(
        "%spmd simulation.simgpuLoseNetwork(); dist.all_reduce(ones()); print(1)"
    )
    cell.until(lambda cell: cell.live == "[0-3] 1")
    simulated.interrupt()
    cell.until(lambda cell: "a second interrupt aborts" in str(cell.snapshots[-1]["notes"]))
    os.kill(pid, signal.SIGSTOP)  # so that the healing outlasts the cell
    simulated.interrupt()
    cell.finish()
    os.kill(pid, signal.SIGCONT)
    assert UNTRUSTED not in cell.text + cell.error
    assert UNTRUSTED in next_refusal(simulated)
    assert works(simulated)


def test_a_poisoned_context_leaves_the_rank_alive_and_names_the_way_on(four, spent):
    error = four.fail("""
        %%spmd
        kept = rank
        value = ones()
        torch.cuda._sleep(10**9)
        torch._assert_async(value != rank)
        dist.all_reduce(value)
    """).error
    assert "The cell failed on rank 1" in error
    assert "cannot be healed: CUDA failed on rank 1" in error
    assert re.search("rank 1 cannot use CUDA again.*\n%spmd_restart .* With %spmd_keep", error)
    assert four.by_rank("kept") == [0, 1, 2, 3]
    assert four.run("%spmd ranks=0,2-3 ones().item()").text == "[0,2-3] 1.0"
    assert "rank 1 cannot use CUDA again" in four.fail("%spmd ranks=1 ones()").error


@pytest.mark.slow
def test_an_abort_that_does_not_return_is_given_up(four, spent):
    error = four.fail(f"""
        %%spmd
        kept = rank
        assert rank != 1
        dist.all_reduce(ones())
        if rank == 2: {FOR_EVER}
    """).error
    assert "cannot be healed: NCCL's abort has not returned on rank 2" in error
    assert four.by_rank("kept") == [0, 1, 2, 3]


def test_a_cuda_graph_says_that_it_cannot_be_healed(four, spent):
    cell = four.run("""
        %%spmd
        value = ones()
        dist.all_reduce(value)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(value)
        graph.replay()
    """)
    assert "Warning: a CUDA graph has captured a collective" in cell.text
    assert four.by_rank("value.item()") == [16] * 4
    cell = four.start("%spmd assert rank != 1; graph.replay(); print('in'); value.item()")
    cell.until(lambda cell: cell.live == "[0,2-3] in")
    four.interrupt()
    assert "cannot be healed: a CUDA graph has captured their collectives" in cell.finish().error
    assert four.by_rank("callable(total)") == [True] * 4
