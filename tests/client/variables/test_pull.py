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


def test_variables_that_share_objects_still_do(eight):
    eight.run("""
        %%spmd ranks=0
        import torch
        net = torch.nn.Linear(2, 2)
        optimizer, flat = torch.optim.SGD(net.parameters()), torch.arange(4.0)
        square = flat.view(2, 2)
        first = flat[:1]
    """)
    eight.run("%spmd_pull net optimizer flat square first rank=0\nflat += 1")
    assert eight.value("optimizer.param_groups[0]['params'][0] is net.weight")
    assert eight.value("square.tolist(), first.item()") == ([[1, 2], [3, 4]], 1)
    eight.run("flat.resize_(100)\n%spmd ranks=0 flat.untyped_storage().resize_(0)")


def test_a_value_that_the_notebook_cannot_rebuild(eight):
    eight.run("""
        %%spmd ranks=0
        import sys, types
        sys.modules["only_there"] = module = types.ModuleType("only_there")
        exec("class Thing: pass", vars(module))
        thing = module.Thing()
    """)
    refusal = eight.refuse("%spmd_pull thing rank=0")
    assert "in the notebook, `thing` cannot be rebuilt (ModuleNotFoundError" in refusal


def test_a_pull_past_the_limit(eight):
    eight.run("%spmd ranks=0 import torch; vast = torch.UntypedStorage(17 * 2**30)")  # untouched
    assert "`vast` comes to 17" in eight.refuse("%spmd_pull vast rank=0")
    eight.run("%spmd ranks=0 del vast")


def test_every_kind_of_tensor_that_torch_saves_travels_both_ways(eight):
    eight.run("""
        %%spmd ranks=0
        import re, torch, warnings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
            plain = [d for d in dtypes if not re.search(r"qu?int|int[1-7]$", str(d))]
            kinds = [torch.arange(32, dtype=torch.uint8).view(dtype) for dtype in plain]
            eye, small = torch.eye(3), torch.ones(2, dtype=torch.float8_e4m3fn)
            kinds += [eye.to_sparse(), eye.to_sparse_csr(), eye.cfloat().conj(), eye.to("meta")]
            kinds += [torch.nn.Parameter(small), torch.quantize_per_tensor(eye, 1, 0, torch.qint8)]
        originals = kinds
    """)
    eight.run("%spmd_pull kinds rank=0\n%spmd_push kinds ranks=0")
    eight.run("""
        %%spmd ranks=0
        for sent, back in zip(originals, kinds, strict=True):
            assert back is not sent and (type(back), back.dtype) == (type(sent), sent.dtype)
            if sent.dtype in plain and sent.dim() == 1:
                assert back.data.view(torch.uint8).equal(sent.data.view(torch.uint8))
            else:
                assert repr(back) == repr(sent)
    """)
