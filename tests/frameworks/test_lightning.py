import pytest

from .conftest import needs

MODULE = """
    %%spmd
    import lightning as L
    from torch.utils.data import DataLoader

    class Line(L.LightningModule):
        def __init__(self, visit=lambda step: None):
            super().__init__()
            self.weight, self.visit = torch.nn.Parameter(torch.zeros(1)), visit
            self.seen = []

        def training_step(self, batch, step):
            self.visit(step)
            self.seen += batch.tolist()
            self.place = (os.getpid(), self.global_rank, type(self.trainer.model).__name__)
            return (self.weight * batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    OPTIONS = dict(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_model_summary=False,
        strategy="ddp", accelerator="cpu", devices=1, num_nodes=2,
    )

    def fit(model, **options):
        trainer = L.Trainer(**OPTIONS | options)
        trainer.fit(model, DataLoader(torch.arange(8.0)))
        return trainer
"""
# Each step subtracts the mean of two ranks' rows, and the rows add up to 28.
ONE_EPOCH = -14.0


@pytest.fixture
def two(two):
    needs("lightning")
    two.run(MODULE)
    return two


def test_ddp_trains_in_the_ranks_themselves_fit_after_fit(two):
    two.run("%spmd trainer = fit(model := Line())")
    pids = two.by_rank("os.getpid()")
    assert two.by_rank("model.place") == [(pids[r], r, "DistributedDataParallel") for r in (0, 1)]
    first, second = two.by_rank("model.seen")
    assert sorted(first + second) == list(range(8))
    assert two.by_rank("trainer.world_size, model.weight.item()") == [(2, ONE_EPOCH)] * 2
    two.run("%spmd fit(model)")
    assert two.by_rank("model.weight.item()") == [2 * ONE_EPOCH] * 2


def test_a_fault_on_one_rank_leaves_the_model_ready_for_another_fit(two):
    cell = two.fail("%spmd fit(model := Line(lambda step: 1 / (rank != 1 or step != 2)))")
    assert "The cell failed on rank 1: ZeroDivisionError" in cell.error
    before, other = two.by_rank("model.weight.item()")
    assert before == other != 0
    two.run("%%spmd\nmodel.visit = bool\nmodel.zero_grad()\nfit(model)")
    assert two.by_rank("model.weight.item()") == [before + ONE_EPOCH] * 2


def test_an_interrupt_is_one_though_lightning_turns_it_into_an_exit(two, gate):
    two.run(f"%%spmd\ndef wait(step):\n    print('waiting')\n    {gate.wait}")
    for _ in range(2):  # Lightning ignores SIGINT from the first one on
        cell = two.start("%spmd fit(Line(wait), enable_progress_bar=False)")
        cell.until(lambda cell: cell.ranks_that_printed("waiting") == {0, 1})
        two.interrupt()
        assert cell.finish().error_name == "CellInterrupted", cell.error
    two.run("%spmd fit(model := Line())")
    assert two.by_rank("model.weight.item()") == [ONE_EPOCH] * 2


def test_a_wrong_number_of_devices_is_an_error_and_not_a_hang(two):
    assert "does not match the world size" in two.fail("%spmd fit(Line(), devices=2)").error


def test_slurms_variables_do_not_mislead_it(tidy, notebook, cluster):
    needs("lightning")
    notebook.run(f"%allocate {cluster.options} procs=2")
    notebook.run("%spmd import os, torch")
    notebook.run(MODULE)
    notebook.run("%spmd trainer = fit(model := Line(), devices=2, num_nodes=1)")
    found = notebook.by_rank("type(trainer.strategy.cluster_environment).__name__")
    assert found == ["TorchElasticEnvironment"] * 2
    assert notebook.by_rank("model.weight.item()") == [ONE_EPOCH] * 2


def test_a_running_fit_is_changed_and_stopped_between_steps(two):
    two.run("%spmd trainer = L.Trainer(**OPTIONS | dict(max_epochs=-1, enable_progress_bar=False))")
    two.run("%spmd wait=false trainer.fit(model := Line(), DataLoader(torch.ones(8)))")
    double = "trainer.optimizers[0].param_groups[0]['lr'] = 2"
    two.run(f"%%spmd at=step\nat = trainer.global_step\n{double}")
    two.run("%spmd_interrupt")
    ((at, end, weight),) = set(two.by_rank("at, trainer.global_step, model.weight.item()"))
    assert weight == -at - 2 * (end - at)
