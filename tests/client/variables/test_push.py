"""%spmd_push."""

import pytest


def test_data_of_every_kind(eight):
    eight.run("""
        import numpy, pandas, torch
        tensor = torch.arange(3_000_000).to(torch.bfloat16)
        array = numpy.asfortranarray(numpy.arange(600_000.0).reshape(3, -1))
        frame, nothing = pandas.DataFrame({"word": ["a", "b"], "n": [1, 2]}), torch.empty(0)
        %spmd_push tensor, array frame nothing
        %spmd array[0, 0] = tensor[0] = rank
    """)
    found = eight.by_rank("float(array[0, 0]), tensor[0].item(), float(array[2, -1]), len(nothing)")
    assert found == [(rank, rank, 599_999, 0) for rank in range(8)]
    assert eight.by_rank("frame.to_dict('list')")[7] == {"word": ["a", "b"], "n": [1, 2]}
    eight.run("sent = tensor\n%spmd_pull tensor rank=0")
    assert eight.value("tensor is not sent and torch.equal(tensor, sent)")


def test_to_some_ranks_and_from_the_api(eight):
    eight.run("%spmd few = None\nfew = 'yes'\n%spmd_push few --ranks 1,6")
    eight.run("jupyter_spmd.current().push({'few': 'api'}, ranks=[0])")
    assert eight.by_rank("few") == ["api", "yes", None, None, None, None, "yes", None]


@pytest.mark.slow
def test_a_model_with_its_optimizer_trains(four):
    four.run("""
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = torch.nn.Parameter(torch.ones(1))
            def forward(self, x):
                return torch.relu(self.scale * x) * (rank + 1)
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        %spmd_push net optimizer Net
    """)
    four.run("""
        %%spmd
        graphs = []
        torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
        wrapped = torch.nn.parallel.DistributedDataParallel(net)
        wrapped(torch.ones(1)).backward()
    """)
    four.run("%spmd optimizer.step()")
    assert (
        four.by_rank("isinstance(net, Net), len(graphs), net.scale.item()") == [(True, 1, -1.5)] * 4
    )


def test_a_function_lives_among_the_ranks_variables(eight):
    cell = eight.run("""
        rank, offset, calls, scale, seen = 99, 100, 0, 1, []
        def helper(): return offset
        def shifted():
            global calls
            calls += 1
            seen.append(calls)
            return helper() + rank * scale
        %spmd scale = 2
        %spmd_push shifted
    """)
    assert cell.text.startswith("The pushed code uses the ranks' own `scale`.")
    assert eight.by_rank("shifted(), calls") == [(100 + 2 * rank, 1) for rank in range(8)]
    # What came along is renewed, unless the ranks may have worked on it.
    assert "`calls`, `seen`." in eight.run("offset = 200\n%spmd_push shifted scale").text
    assert eight.by_rank("shifted(), seen")[3] == (203, [1, 2])


def test_a_round_trip_changes_no_class(eight):
    eight.run("""
        %%spmd
        class Theirs:
            def get(self): return rank, level
        theirs, level = Theirs(), 1
    """)
    eight.run("""
        factor = 1
        class Ours:
            def get(self): return factor
        ours = Ours()
        %spmd_pull theirs rank=0
        %spmd_push theirs ours
        %spmd_pull ours rank=0
        %spmd level = 2
        factor = 5
    """)
    assert eight.by_rank("theirs.get(), type(theirs) is Theirs") == [
        ((r, 2), True) for r in range(8)
    ]
    assert eight.value("ours.get(), type(ours) is Ours") == (5, True)


def test_a_refused_push_changes_no_class_and_leaves_no_global(eight):
    eight.run("""
        class Settings:
            rate = 1
        class Unwelcome:
            def __reduce__(self): return eval, ("1 / int(__import__('os').environ['RANK'])",)
        def needy(): return newcomer
        newcomer, unwelcome = 1, Unwelcome()
        %spmd_push Settings
        Settings.rate = 2
    """)
    eight.refuse("%spmd_push Settings needy unwelcome")
    assert eight.by_rank("Settings.rate, 'newcomer' in globals()") == [(1, False)] * 8
    eight.run("%spmd_push Settings")
    assert eight.by_rank("Settings.rate") == [2] * 8


def test_a_traceback_shows_the_lines_of_a_pushed_function(eight):
    eight.run("def halve(n):\n    return n / 0  # the very line\n%spmd_push halve")
    cell = eight.fail("%spmd ranks=0 halve(1)")
    assert "the very line" in cell.text + cell.error


def test_a_failed_push_names_the_variable_and_changes_nothing(eight):
    eight.run(f"""
        import threading, torch
        class Picky:
            def __reduce__(self):
                return eval, ("1 / (int(__import__('os').environ['RANK']) - 5)",)
        open("only_here.py", "w").close(); import only_here, os; os.remove("only_here.py")
        fine, lock, picky, vast = 2, threading.Lock(), Picky(), torch.UntypedStorage({17 * 2**30})
        device = "cpu"
        %spmd fine = 1
    """)
    for names, said in {
        "fine absent": "`absent` is not defined in the notebook",
        "fine lock": "`lock` cannot be pickled",
        "fine picky": "On rank 5: `picky` cannot be rebuilt (ZeroDivisionError",
        "fine only_here": "%spmd_sync",
        "fine vast": "`fine`, `vast` comes to 17",
        "fine device": "each rank has its own `device`",
        "fine.real": "not a variable's name",
        "fine rank=0": "ranks=",
        "": "needs a variable's name",
    }.items():
        assert said in eight.refuse(f"%spmd_push {names}")
    eight.run("del vast")
    assert eight.by_rank("fine") == [1] * 8


def test_tab_offers_the_notebooks_names(eight):
    eight.run("pushable = 1")
    line = "%spmd_push pusha"
    assert eight.client.complete(line, reply=True)["content"]["matches"] == ["pushable"]


def test_busy_ranks_refuse(eight, gate):
    eight.run(f"%%spmd ranks=3 wait=false\n{gate.wait}")
    assert "still running on rank 3" in eight.refuse("note = 1\n%spmd_push note")
    eight.run("%spmd_push note ranks=4")
    gate.open()
    eight.run("%spmd_output")


def test_over_ssh_within_the_jobs_memory(cluster, notebook):
    notebook.run(f"%allocate {cluster.options} nodes=2 procs=2 mem=600M {cluster.without_torch}")
    notebook.run("import os, zlib; data = os.urandom(30 * 2**20)\n%spmd_push data")
    assert (
        notebook.by_rank("__import__('zlib').crc32(data)")
        == [notebook.value("zlib.crc32(data)")] * 4
    )
    refusal = notebook.refuse("data = bytes(250 * 2**20)\n%spmd_push data")
    assert "`data` was not pushed. A copy for each rank and one in transit take 750" in refusal
    assert notebook.by_rank("len(data)") == [30 * 2**20] * 4
