"""Training with faults ends where training without them does, or says why it cannot."""

import re

import pytest

from ....harness.waiting import eventually

KINDS = [
    *("Ddp", "DdpFindUnused", "DdpStaticGraph", "DdpCommHook", "DdpNoSync", "DdpCompiled"),
    "DdpScaled",
    *("Fsdp", "FsdpAccumulating", "Hsdp", "TensorParallel", "FsdpWithTensorParallel"),
    *("Pipeline", "InterleavedPipeline"),
]
QUICK = ("Ddp", "FsdpWithTensorParallel", "Pipeline")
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
IS_TORCH_2_9 = "torch.__version__.startswith('2.9.')"


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
)
def test_faults_do_not_change_the_loss(trainer, backend, kind):
    if "Pipeline" in kind and not backend.is_nccl and trainer.by_rank(IS_TORCH_2_9)[0]:
        pytest.skip("with no fault, its first step sends 8 bytes for 4, which aborts gloo")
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
    # A leak would be two by now. One may be a descriptor that the side thread is looking at.
    growth = [
        b - a for rank in zip(counts[0], counts[2], strict=True) for a, b in zip(*rank, strict=True)
    ]
    assert max(growth) < 2, counts


def test_half_accumulated_gradients_are_pointed_out(trainer):
    error = trainer.fail("%spmd run = Ddp(); Faults.arm(1, 'backward', 2); run.train(1)").error
    assert "may be half accumulated: call optimizer.zero_grad()" in error


def test_a_failure_that_only_some_ranks_meet_in_mid_accumulation(trainer):
    trainer.run("%spmd run = DdpNoSync(); run.train(2)")
    error = trainer.fail("""
        %%spmd
        with run.model.no_sync():
            Run.backward(run, *run.batch())
        if rank < 2: run.model.require_forward_param_sync = True  # as if they had not got so far
        1 / 0
    """).error
    assert "may be half accumulated" in error
    assert "healed" not in error
    assert trainer.by_rank("run.train(4)") == pytest.approx(trainer.by_rank("DdpNoSync().train(4)"))


def test_gradients_of_a_finished_step_are_not(trainer):
    error = trainer.fail("%spmd run = Ddp(); run.train(1); assert rank != 1; total()").error
    assert "were healed" in error
    assert "Gradients" not in error


def recipe(error):
    return re.search(r"state, run:\n    (%spmd .*)\n", error)[1]


def test_replicas_that_have_parted_are_pointed_out_with_a_fix_that_works(trainer):
    trainer.run("%spmd model = Ddp().model; run = DdpScheduled()")
    error = trainer.fail("%spmd Faults.arm(1, 'step', 3); run.train(3)").error
    assert "Steps in this cell: [1] 2, [0,2-3] 3." in error
    assert "The replicas of a DDP model now differ: [0,2-3] against [1]." in error
    assert (
        recipe(error)
        == "%spmd ranks=0-3 spmd_broadcast(run.model, run.optimizer, run.schedule, src=1)"
    )
    trainer.run(recipe(error))
    expected = trainer.by_rank("DdpScheduled().train(6)")
    assert trainer.by_rank("setattr(run, 'step', 2) or run.train(6)") == pytest.approx(expected)


def test_the_fix_leaves_other_groups_models_alone(trainer):
    trainer.run("""
        %%spmd
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        net = DistributedDataParallel(nn.Linear(1, 1, device=device), process_group=pair)
        sgd = torch.optim.SGD(net.parameters(), lr=0.1)
    """)
    error = trainer.fail("%spmd net(ones()).backward(); assert rank != 1; sgd.step()").error
    before = trainer.by_rank("net.module.bias.item()")
    trainer.run(recipe(error))
    assert trainer.by_rank("net.module.bias.item()") == [before[1], *before[1:]]


def test_schedulers_that_have_parted_are_pointed_out_with_a_fix_that_works(trainer):
    trainer.run("%spmd run = DdpScheduled()")
    error = trainer.fail("%spmd Faults.arm(0, 'schedule', 2); run.train(3)").error
    assert "The learning-rate schedulers are out of step: [0] 1, [1-3] 2." in error
    trainer.run(re.search("`(%spmd ranks=0 .*)`", error)[1])
    expected = trainer.by_rank("DdpScheduled().train(6)")
    assert trainer.by_rank("setattr(run, 'step', 2) or run.train(6)") == pytest.approx(expected)


def test_zeros_steps_count_once_and_its_shards_are_not_copied(trainer, backend):
    trainer.run("""
        %%spmd
        from torch.distributed.optim import ZeroRedundancyOptimizer
        run = Ddp()
        run.optimizer = ZeroRedundancyOptimizer(run.model.parameters(), torch.optim.Adam)
    """)
    error = trainer.fail("%spmd Faults.arm(1, 'step', 3); run.train(3)").error
    assert "Load a checkpoint" in error
    if backend.is_nccl:  # where the broadcasts inside the step return at once
        assert "Steps in this cell: [1] 2, [0,2-3] 3." in error
        assert "On ranks 0,2-3, an optimizer step ran without a collective's result." in error
    else:
        assert "On ranks 0,2-3, an optimizer step was stopped halfway." in error
        assert "out of step" not in error


@pytest.mark.parametrize("part", ["run.model.module[0]", "run.model"])
def test_what_is_frozen_during_a_healing_is_synchronised_afterwards(trainer, part):
    trainer.run(f"%spmd run = Ddp(); {part}.requires_grad_(False);")
    assert "were healed" in trainer.fail("%spmd assert rank != 1; total()").error
    assert not any(trainer.by_rank(f"any(p.requires_grad for p in {part}.parameters())"))
    trainer.run(f"%spmd {part}.requires_grad_(True);")
    assert trainer.by_rank("run.train(4)") == pytest.approx(trainer.by_rank("Ddp().train(4)"))


@pytest.mark.parametrize("kind", ["Ddp", "Fsdp"])
def test_a_model_moves_to_the_next_default_group(trainer, kind):
    trainer.run(f"%spmd run = {kind}(); run.train(2); dist.destroy_process_group()")
    trainer.run("%spmd dist.init_process_group(**bound)")
    assert "were healed" in trainer.fail("%spmd Faults.arm(1, 'start', 2); run.train(6)").error
    assert trainer.by_rank("run.train(6)") == pytest.approx(trainer.by_rank(f"{kind}().train(6)"))


def test_a_model_on_a_destroyed_subgroup_says_so(trainer):
    trainer.run("%spmd net = DistributedDataParallel(block(), process_group=dist.new_group())")
    trainer.run("%spmd dist.destroy_process_group(); dist.init_process_group(**bound)")
    error = trainer.fail("%spmd net(ones(WIDTH)).sum().backward()").error
    assert "make any subgroup or mesh again, with the models that use it" in error
    assert trainer.by_rank("total()") == [10] * 4


def test_a_barrier_in_finally_does_not_hide_the_error(trainer):
    trainer.run("%spmd run = Ddp(); Faults.arm(1, 'loss', 3)")
    error = trainer.fail("%%spmd\ntry: run.train(4)\nfinally: dist.barrier()").error
    assert error.endswith("ValueError: injected in loss. Inspect it with %debug_rank 1")
    assert "whose all_reduce met the barrier of rank 1" in error
    assert "'loss'" in trainer.run("%debug_rank", typed=["p moment", "q"]).text
    assert trainer.by_rank("run.train(4)") == pytest.approx(trainer.by_rank("Ddp().train(4)"))


def test_shards_that_have_parted_are_pointed_out_with_a_fix_that_works(trainer):
    trainer.run("%spmd run = Fsdp()")
    error = trainer.fail("%spmd Faults.arm(1, 'step', 3); run.train(3)").error
    trainer.run(re.search("`(%spmd ranks=1 .*)`", error)[1])
    expected = trainer.by_rank("Fsdp().train(6)")
    assert trainer.by_rank("setattr(run, 'step', 3) or run.train(6)") == pytest.approx(expected)


def interrupt_a_step(trainer, wait):
    trainer.run(f"""
        %%spmd
        run = Ddp()
        def hold(*_):
            print("stepping")
            {wait}
        run.optimizer.register_step_pre_hook(hold)
    """)
    cell = trainer.start("%spmd run.train(3)").until(lambda cell: cell.live == "[0-3] stepping")
    trainer.interrupt()
    cell.until(lambda cell: "Stopping at the end" in str(cell.snapshots[-1]["notes"]))
    trainer.interrupt()
    return cell.until(lambda cell: "Waiting for ranks 0-3" in str(cell.snapshots[-1]["notes"]))


def test_even_a_second_interrupt_lets_an_optimizer_step_finish(trainer, gate):
    cell = interrupt_a_step(trainer, gate.wait)
    gate.open()
    assert cell.finish().error_name == "CellInterrupted"
    assert not re.search("halfway|out of step|differ", cell.error), cell.error
    expected = trainer.by_rank("Ddp().train(3)")
    assert trainer.by_rank("setattr(run, 'step', 1) or run.train(3)") == pytest.approx(expected)


def test_a_third_does_not(trainer, gate):
    interrupt_a_step(trainer, gate.wait)
    trainer.interrupt()
    trainer.give_back()
    eventually(lambda: not trainer.start("%spmd pass").finish().error_name)
    assert trainer.by_rank("len(run.optimizer.state)") == [0] * 4


@pytest.mark.parametrize("call", ["step(closure)", "step(closure=closure)"])
def test_a_failure_in_a_closure_is_not_half_a_step(trainer, call):
    trainer.run("%spmd run = Ddp(); closure = lambda: run.backward(*run.batch())")
    error = trainer.fail(f"%spmd Faults.arm(1, 'loss', 1); run.optimizer.{call}").error
    assert "were healed" in error
    assert "halfway" not in error


def test_where_torch_lacks_a_private_call_the_groups_are_closed_and_the_variables_kept(trainer):
    trainer.run("%spmd run = Ddp()\n%spmd ranks=2 run.model._ddp_init_helper = lambda *_: run.gone")
    error = trainer.fail("%spmd Faults.arm(1, 'start', 2); run.train(3)").error
    assert re.search("cannot be healed: on rank 2, torch .* lacks .*\n(.*\n)*%spmd_restart", error)
    assert trainer.by_rank("run.step") == [1] * 4
    for use in ("total()", "run.train(3)"):
        assert "The process groups are closed" in trainer.fail(f"%spmd {use}").error
    anew = "dist.destroy_process_group() or dist.init_process_group(**bound) or total()"
    assert trainer.by_rank(anew) == [10] * 4
