"""A Dataset from a cell, in workers that start in each of the three ways."""

import pytest

DATASET = """
    %%spmd
    import collections, multiprocessing
    from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

    Batch = collections.namedtuple("Batch", "values worker")
    squares, broken = torch.arange(8) ** 2, None

    def shifted(value):
        return value + 100 * rank

    class Rows(Dataset):
        def __len__(self):
            return len(squares)

        def __getitem__(self, index):
            assert index != broken, "a bad record"
            return shifted(squares[index])

    def collate(rows):
        return Batch(torch.stack(rows), type(multiprocessing.current_process()).__name__)

    def greet(number):
        print("worker", number, "of rank", rank, flush=True)
        breakpoint()

    def load(method, **options):
        rows = Rows()
        return DataLoader(
            rows, 2, sampler=DistributedSampler(rows, shuffle=False), num_workers=1,
            collate_fn=collate, multiprocessing_context=method, **options
        )

    dist.init_process_group()
"""


@pytest.mark.parametrize(
    ("method", "process"),
    [("fork", "ForkProcess"), ("spawn", "SpawnProcess"), ("forkserver", "ForkServerProcess")],
)
def test_workers_load_a_cells_dataset(two, method, process):
    two.run(DATASET)
    cell = two.run(f"%spmd batches = list(load('{method}', worker_init_fn=greet))")
    assert two.by_rank("[batch.values.tolist() for batch in batches]") == [
        [[0, 4], [16, 36]],
        [[101, 109], [125, 149]],
    ]
    assert two.by_rank("{(type(b) is Batch, b.worker) for b in batches}") == [{(True, process)}] * 2
    assert "[0-1] breakpoint() was skipped" in cell.text
    assert "worker 0 of rank 1" in two.run(f"%spmd_output ranks=1 cell={cell.number}").text


def test_a_spawned_workers_error_shows_the_cells_line_and_costs_nothing(two):
    two.run(DATASET)
    error = two.fail("""
        %%spmd
        broken = 5
        for batch in load("spawn"):
            dist.all_reduce(batch.values)
    """).error
    assert "The cell failed on rank 1: AssertionError" in error
    assert 'assert index != broken, "a bad record"' in error
    two.run("%spmd dist.all_reduce(total := squares.sum())")
    assert two.by_rank("total.item()") == [280, 280]


def test_persistent_workers_outlive_an_interrupt(two, gate):
    two.run(DATASET)
    two.run("%spmd loader = load('spawn', persistent_workers=True)")
    cell = two.start(f"%%spmd\nfor batch in loader:\n    print('loaded')\n    {gate.wait}")
    cell.until(lambda cell: cell.ranks_that_printed("loaded") == {0, 1})
    two.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    assert two.by_rank("sum(len(batch.values) for batch in loader)") == [4, 4]
