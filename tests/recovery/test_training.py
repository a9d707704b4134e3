"""Training with faults ends where training without them does, or says why it cannot."""

import re
from pathlib import Path

import pytest

WORKLOADS = "%%spmd\n" + Path(__file__).with_name("workloads.py").read_text()
KINDS = [
    *("Ddp", "DdpFindUnused", "DdpStaticGraph", "DdpCommHook", "DdpNoSync", "DdpCompiled"),
    *("Fsdp", "FsdpAccumulating", "Hsdp", "TensorParallel", "FsdpWithTensorParallel"),
    *("Pipeline", "InterleavedPipeline"),
]
# Which ranks fail, where, and on which pass through there.
FAULTS = [
    (2, "forward", 1),
    (1, "start", 2),
    (0, "backward", 3),
    (3, "loss", 2),
    ("all", "backward", 2),
    ("all", "forward", 2),
    (3, "backward", 2),
]
STEPS = 12


@pytest.fixture
def trainer(four):
    four.run(WORKLOADS)
    return four


@pytest.mark.parametrize("kind", KINDS)
def test_faults_do_not_change_the_loss(trainer, kind):
    expected = trainer.by_rank(f"{kind}().train({STEPS})")
    trainer.run(f"%spmd run = {kind}()")
    for fault in FAULTS:
        error = trainer.fail(f"%spmd Faults.arm{fault}; run.train({STEPS})").error
        assert f"injected in {fault[1]}" in error, fault
        assert not re.search("cannot be healed|out of step|differ|gloo", error), error
    assert trainer.by_rank(f"Faults.arm(None, None, 0) or run.train({STEPS})") == pytest.approx(
        expected, rel=1e-5
    )


def test_healing_leaks_no_threads_or_descriptors(trainer):
    trainer.run("%spmd run = FsdpWithTensorParallel()")
    counts = []
    for _ in range(3):
        trainer.fail("%spmd Faults.arm(1, 'backward', 2); run.train(99)")
        counts.append(trainer.by_rank("resources()[:2]"))
    assert counts[0] == counts[2]


def test_half_accumulated_gradients_are_pointed_out(trainer):
    error = trainer.fail("%spmd run = Ddp(); Faults.arm(1, 'backward', 2); run.train(1)").error
    assert "may be half accumulated: call optimizer.zero_grad()" in error


def test_replicas_that_have_parted_are_pointed_out_with_a_fix_that_works(trainer):
    trainer.run("%spmd run = Ddp(); model, optimizer = run.model, run.optimizer")
    error = trainer.fail("%spmd Faults.arm(1, 'step', 3); run.train(3)").error
    assert "Steps in this cell: [1] 2, [0,2-3] 3." in error
    assert "The replicas of a DDP model now differ: [0,2-3] against [1]." in error
    fix = re.search(r"run this on all ranks:\n((?:    .*\n)+)", error)[1]
    trainer.run("%%spmd\n" + re.sub("(?m)^    ", "", fix))
    expected = trainer.by_rank("Ddp().train(6)")
    assert trainer.by_rank("setattr(run, 'step', 2) or run.train(6)") == pytest.approx(expected)


def test_shards_that_have_parted_are_pointed_out_with_a_fix_that_works(trainer):
    trainer.run("%spmd run = Fsdp(); optimizer = run.optimizer")
    error = trainer.fail("%spmd Faults.arm(1, 'step', 3); run.train(3)").error
    trainer.run(re.search("`(%spmd ranks=1 .*)`", error)[1])
    expected = trainer.by_rank("Fsdp().train(6)")
    assert trainer.by_rank("setattr(run, 'step', 3) or run.train(6)") == pytest.approx(expected)


def test_where_torch_lacks_a_private_call_the_groups_are_closed_and_the_variables_kept(trainer):
    trainer.run("%spmd run = Ddp()\n%spmd ranks=2 run.model._ddp_init_helper = lambda *_: run.gone")
    error = trainer.fail("%spmd Faults.arm(1, 'start', 2); run.train(3)").error
    assert re.search("cannot be healed: on rank 2, torch .* lacks .*%spmd_restart", error)
    assert trainer.by_rank("run.step") == [1] * 4
    for use in ("total()", "run.train(3)"):
        assert "The process groups are closed" in trainer.fail(f"%spmd {use}").error
    anew = "dist.destroy_process_group() or dist.init_process_group() or total()"
    assert trainer.by_rank(anew) == [10] * 4
