"""A GPU goes on with its queue after an abort. That must never reach a model."""

import re

import pytest

from .backends import on_nccl
from .test_nccl_queues import NO_STEP, SLOW, UNTRUSTED
from .test_stuck_ranks import HEALED
from .test_training import recipe

pytestmark = on_nccl


def state(notebook, run="run"):
    return notebook.by_rank(f"{run}.state()")


@pytest.fixture
def unguarded(trainer):
    trainer.run("%spmd os.environ['JUPYTER_SPMD_STEP_GUARD'] = ' Off'")
    yield trainer
    trainer.run("%spmd del os.environ['JUPYTER_SPMD_STEP_GUARD']")


@pytest.mark.parametrize(
    ("kind", "strike"),
    [
        ("Ddp", "None"),
        ("Fsdp", "lambda: torch.empty(2**40, device=device)"),
        pytest.param("DdpCompiledStep", "None", marks=pytest.mark.slow),
        ("DdpScaledAndFused", "None"),
    ],
)
def test_a_fault_leaves_the_state_of_a_whole_step(trainer, kind, strike):
    trainer.run(f"%spmd run, reference = {kind}(), {kind}(); reference.train(2)")
    error = trainer.fail(f"%spmd Faults.arm(1, 'loss', 3, {strike}); run.train(4)").error
    assert re.search(f"{HEALED}\nOn ranks 0,2-3, {UNTRUSTED}.* {NO_STEP}", error)
    assert not re.search("out of step|differ|checkpoint", error)
    assert state(trainer) == state(trainer, "reference")
    trainer.run("%spmd run.train(4), reference.train(4);")
    assert state(trainer) == state(trainer, "reference")


def test_the_survivors_of_a_death_keep_a_whole_step(trainer):
    trainer.run("%spmd run, reference = Fsdp(), Fsdp(); reference.train(2)")
    dying = "lambda: torch.cuda.synchronize() or os._exit(1)"
    assert (
        "Rank 1 died"
        in trainer.fail(f"%spmd Faults.arm(1, 'loss', 3, {dying}); run.train(4)").error
    )
    assert trainer.run("%spmd ranks=0,2-3 run.state() == reference.state()").text == "[0,2-3] True"


def test_an_interrupt_in_a_slow_step_aborts_nothing(trainer):
    trainer.run("%spmd run, reference = Fsdp(), Fsdp(); reference.train(3)")
    cell = trainer.start(f"""
        %%spmd
        run.train(2)
        run.optimizer.zero_grad()
        {SLOW}
        loss = run.backward(*run.batch())
        print("queued")
        loss.item()
    """)
    cell.until(lambda cell: cell.live == "[0-3] queued")
    trainer.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    assert not re.search("healed|trusted", cell.error)
    trainer.run("%spmd run.optimizer.step()")
    assert state(trainer) == state(trainer, "reference")


def test_without_the_guard_a_step_on_garbage_is_named_with_a_fix_that_works(unguarded):
    unguarded.run("%spmd run, reference = Ddp(), Ddp(); reference.train(2)")
    error = unguarded.fail("%spmd Faults.arm(1, 'loss', 3); run.train(4)").error
    assert "On ranks 0,2-3, an optimizer step ran without a collective's result." in error
    assert NO_STEP not in error
    unguarded.run(recipe(error))
    assert state(unguarded) == state(unguarded, "reference")


@pytest.mark.parametrize("kind", ["Ddp", "Fsdp"])
def test_the_guard_is_the_only_wait_in_a_step(simulated, unguarded, kind):
    unguarded.run(f"""
        %%spmd
        run = {kind}()
        run.train(11)  # DDP times its first ten steps itself
        batch = run.batch()
        def waits_in(steps):
            before = simulation.simgpuHostWaits()
            for _ in range(steps):
                run.optimizer.zero_grad()
                run.backward(*batch)
                run.update()
                time.sleep(0.05)  # so that the hub's probes come in between
            return simulation.simgpuHostWaits() - before
    """)
    assert unguarded.by_rank("waits_in(10)") == [0] * 4
    unguarded.run("%spmd os.environ['JUPYTER_SPMD_STEP_GUARD'] = 'on'")
    assert unguarded.by_rank("waits_in(10)") == [10] * 4


SMALL_MODEL = """
    %%spmd
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 4), {})
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def step():
        optimizer.zero_grad()
        (loss := model(torch.arange(32.0, device=device).view(4, 8) / 99).pow(2).mean()).backward()
        optimizer.step()
        return loss.detach()
"""


@pytest.mark.parametrize("failing", [0, 2])
def test_buffers_outlast_an_aborted_broadcast(four, failing):
    four.run(SMALL_MODEL.format("torch.nn.BatchNorm1d(4)"))
    four.fail(f"%spmd step(); step(); assert rank != {failing}; step()")
    first, *others = four.by_rank("layers[1].running_var.tolist()")
    assert others == [first] * 3
    assert all(0 < value < 1 for value in first)


def test_the_repair_copies_from_a_rank_that_had_nothing_aborted(four):
    four.run(SMALL_MODEL.format(""))
    before = four.by_rank("(step(), layers[0].weight.tolist())[1]")
    error = four.fail("%spmd assert rank != 2; dist.all_reduce(layers[0].weight.data)").error
    assert "rank 2's state" in error
    four.run(recipe(error))
    assert four.by_rank("layers[0].weight.tolist()") == before


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("rank or dist.all_reduce(loss)", "all_reduce of 1 Float"),
        ("dist.all_gather([ones(size) for _ in range(4)], ones(size))", "all_gather of 48 bytes"),
    ],
    ids=["stray", "uneven"],
)
def test_a_clash_long_before_the_end_is_named(four, mistake, named):
    four.run(SMALL_MODEL.format(""))
    error = four.fail(f"""
        %%spmd
        size = 3 if rank == 3 else 4
        for number in range(100):
            loss = step()
            if number == 2: {mistake}
    """).error
    assert named in error
    assert "spmd_broadcast" not in error
