"""%spmd_pull."""


def test_a_pull_is_a_list_by_rank_or_one_value(eight):
    eight.run("%spmd a, b = rank, {'n': -rank}")
    eight.run("%spmd_pull a b")
    assert eight.value("a, b[3]") == (list(range(8)), {"n": -3})
    eight.run("%spmd_pull a, b rank=5")
    assert eight.value("a, b") == (5, {"n": -5})


def test_tensors_and_classes_from_cells_travel(eight):
    eight.run("""
        %%spmd ranks=6
        import torch
        class Doubler(torch.nn.Module):
            def forward(self, x): return 2 * x
        doubler, large = Doubler(), torch.arange(5_000_000)
    """)
    eight.run("import torch\n%spmd_pull doubler large rank=6")
    assert eight.value("torch.equal(doubler(large), torch.arange(0, 10_000_000, 2))")


def test_a_slice_comes_without_the_rest_of_its_tensor(eight):
    eight.run("%spmd ranks=0 import torch; part = torch.arange(10**6)[5:7]\n%spmd_pull part rank=0")
    assert eight.value("part.tolist(), part.untyped_storage().nbytes()") == ([5, 6], 16)


def test_a_failed_pull_names_the_variable_and_changes_nothing(eight):
    eight.run("%%spmd\nimport threading\nfine, lock = 1, threading.Lock()\nif rank < 2: rare = 1")
    eight.run("fine = 'untouched'")
    assert "On ranks 2-7: `rare` is not defined" in eight.refuse("%spmd_pull fine rare")
    assert "`lock` cannot be pickled" in eight.refuse("%spmd_pull fine lock")
    assert "not a variable's name" in eight.refuse("%spmd_pull model.weight")
    assert "needs a variable's name" in eight.refuse("%spmd_pull")
    assert eight.value("fine") == "untouched"
