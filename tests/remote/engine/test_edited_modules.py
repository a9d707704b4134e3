"""Ranks never run stale code silently, in a folder that they share with the notebook or not."""

import textwrap
from types import SimpleNamespace

import pytest

from ...harness.kernel import Notebook

AUTORELOAD = "%%spmd\n%load_ext autoreload\n%autoreload 2"
MODELS = """
    import dataclasses, enum, functools, torch
    SCALE = {n}

    class Kind(enum.Enum):
        BIG = 1

    @dataclasses.dataclass
    class Settings:
        kind: Kind = Kind.BIG
        def size(self): return {n}

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
        def forward(self, x): return self.weight * x * {n}
        def extra_repr(self): return super().extra_repr() + "{n}"

    def plain(): return SCALE

    @torch.no_grad()
    def decorated(): return {n}

    @functools.cache
    def cached(): return {n}
"""


@pytest.fixture(scope="module", params=["shared", "apart"])
def _site(request, tmp_path_factory):
    here = tmp_path_factory.mktemp("here")
    there = here if request.param == "shared" else tmp_path_factory.mktemp("there")
    notebook = Notebook(here)
    notebook.run(f"%allocate nodes=2 procs=1 host=local cwd={there}")
    yield SimpleNamespace(notebook=notebook, here=here, there=there, is_shared=here == there)
    notebook.close()


@pytest.fixture
def site(_site):
    for file in {*_site.here.glob("*.py"), *_site.there.glob("*.py")}:
        file.unlink()
    _site.notebook.run("%spmd_restart")
    _site.write = lambda name, text: (_site.here / name).write_text(textwrap.dedent(text))
    return _site


def test_with_autoreload_all_that_held_the_old_code_has_the_new(site):
    notebook = site.notebook
    site.write("models.py", MODELS.format(n=1))
    site.write(
        "user.py", "from models import SCALE as FACTOR, plain\ndef both(): return FACTOR, plain()"
    )
    notebook.run("%spmd_sync")
    notebook.run(AUTORELOAD)
    notebook.run("""
        %%spmd
        import pickle, torch, torch.distributed as dist, user
        from models import *
        class Wider(Net): pass
        dist.init_process_group("gloo")
        net, wider, settings, table = Net(), Wider(), Settings(), {"f": decorated}
        ddp = torch.nn.parallel.DistributedDataParallel(net)
        optimizer, bound = torch.optim.SGD(ddp.parameters(), lr=0.5), net.forward
        ddp(torch.ones(1)).backward(); optimizer.step(); cached()
    """)
    for n in (2, 3):
        site.write("models.py", MODELS.format(n=n))
        assert "Warning" not in notebook.run("%spmd pass").text
        values = (
            "SCALE, plain(), decorated(), table['f'](), cached(), settings.size(), *user.both()"
        )
        assert notebook.by_rank(values) == [(n,) * 8] * 2
        outputs = "[float(f(torch.ones(1)).detach()) for f in (ddp, bound, wider)], repr(wider)"
        assert notebook.by_rank(outputs) == [([n / 2, n / 2, n], f"Wider({n})")] * 2
        notebook.run("""
            %%spmd
            assert isinstance(net, Net) and isinstance(wider, Net) and settings.kind is Kind.BIG
            assert pickle.loads(pickle.dumps([settings, Settings(), Net(), plain]))[0] == Settings()
            assert optimizer.param_groups[0]["params"][0] is net.weight
            ddp(torch.ones(1)).backward()
        """)


def test_without_it_there_is_a_warning_and_nothing_is_copied_or_reloaded(site):
    notebook = site.notebook
    site.write("helpers.py", "def f(): return 1")
    notebook.run("%spmd_sync")
    assert notebook.run("%spmd from helpers import f").text == ""
    site.write("helpers.py", "def f(): return 2")
    if not site.is_shared:
        said = notebook.run("%spmd f()").text
        assert said.startswith("Warning: the ranks have another version of helpers.py")
        assert "return 1" in (site.there / "helpers.py").read_text()
        notebook.run("%spmd_sync")
    said = notebook.run("%spmd f()").text
    assert "Warning: the ranks still run the old helpers.py" in said
    assert said.count("Warning") == 1
    assert notebook.run("%spmd f()").text == "[0-1] 1"
    assert notebook.run(f"{AUTORELOAD}\nf()").text == "[0-1] 2"


def test_an_edit_while_the_importing_cell_runs_is_not_missed(site, gate):
    site.write("helpers.py", "def f(): return 1")
    site.notebook.run("%spmd_sync")
    cell = site.notebook.start(f"{AUTORELOAD}\nfrom helpers import f\nprint('begun')\n{gate.wait}")
    cell.until(lambda cell: "[0-1] begun" in cell.live)
    site.write("added.py", "TWO = 2")
    site.write("helpers.py", "import added\ndef f(): return added.TWO")
    gate.open()
    cell.finish()
    assert site.notebook.by_rank("f()") == [2, 2]


def test_an_edit_that_does_not_load_fails_one_cell_and_leaves_the_module_whole(site):
    notebook = site.notebook
    site.write("helpers.py", "A = 1\ndef f(): return A")
    notebook.run("%spmd_sync")
    notebook.run(f"{AUTORELOAD}\nimport helpers\nran = False")
    site.write("helpers.py", "A = 2\nraise ValueError('typo')")
    failed = notebook.fail("%spmd ran = True")
    assert "ValueError: typo" in failed.error
    assert "jupyter_spmd" not in failed.error
    said = notebook.run("%spmd ran, helpers.f()").text
    assert "the old helpers.py, as the new one fails to load" in said
    assert "[0-1] (False, 1)" in said
    site.write("helpers.py", "def g(): return 3")
    assert notebook.by_rank("helpers.g(), hasattr(helpers, 'f')") == [(3, False)] * 2


def test_only_what_autoreload_was_asked_for_is_reloaded(site):
    notebook = site.notebook
    for name in "ab":
        site.write(f"{name}_module.py", "V = 1")
    notebook.run("%spmd_sync")
    notebook.run("%%spmd\n%load_ext autoreload\n%autoreload 1\n%aimport a_module\nimport b_module")
    for name in "ab":
        site.write(f"{name}_module.py", "V = 2")
    said = notebook.run("%spmd a_module.V, b_module.V").text
    assert "still run the old b_module.py." in said
    assert "[0-1] (2, 1)" in said
    assert notebook.run("%%spmd\n%autoreload now\nb_module.V").text == "[0-1] 2"


def test_a_file_that_was_edited_on_the_cluster_is_never_replaced_unasked(site):
    if site.is_shared:
        pytest.skip("there is only one copy")
    site.write("theirs.py", "V = 'old, here'")
    (site.there / "theirs.py").write_text("V = 'new, there'")
    said = site.notebook.run(f"{AUTORELOAD}\nimport theirs").text
    assert "the ranks have another version of theirs.py" in said
    assert site.notebook.by_rank("theirs.V") == ["new, there"] * 2
