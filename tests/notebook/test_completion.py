"""Tab and Shift-Tab. In these cells, ‸ marks the cursor; without one, it is at the end."""

import os

import pytest
from playwright.sync_api import expect

from jupyter_spmd.output.wording import without_colour

from ..harness.lab import open_lab
from ..harness.waiting import PATIENCE_S, eventually

VARIABLES = """
    %%spmd
    import collections, dataclasses, functools, json, os
    @dataclasses.dataclass(slots=True)
    class Config:
        "Settings of a run."
        größe: int = 3
        paths: dict = None
    def train(config: Config, *, epochs=2) -> Config:
        "Trains for a while."
        return config  # as it came
    config = Config(paths={"data": "/data", "it's": 1, "😀 set": [Config()], 7: 0})
    pair = collections.namedtuple("Pair", "left right")(config, "text")
    touched = []
    def touch(*_):
        touched.append(1)
        print("touched")
        return []
    class Touchy:
        __dir__ = __getattr__ = __getitem__ = __repr__ = __len__ = __iter__ = __eq__ = touch
        __class__ = lazy = property(touch)
        cached = functools.cached_property(touch)
        @property
        def settings(self) -> "Config":
            "The settings in use."
            return touch()
        def method(self, first, second=1): touch()
    touchy = Touchy()
    def with_default(value=touchy): pass
    holder = [touchy]
"""


def ask(request, code, *arguments):
    before, _, after = code.partition("‸")
    reply = request(before + after, len(before), *arguments, reply=True, timeout=PATIENCE_S)
    assert reply["content"]["status"] == "ok"
    return reply["content"]


def tab(notebook, code):
    """The cell's last line, as each match would leave it."""
    reply, code = ask(notebook.client.complete, code), code.replace("‸", "")
    start, end = reply["cursor_start"], reply["cursor_end"]
    return [(code[:start] + text + code[end:]).rpartition("\n")[2] for text in reply["matches"]]


def shift_tab(notebook, code, detail=0):
    return without_colour(ask(notebook.client.inspect, code, detail)["data"].get("text/plain", ""))


def offers(notebook, code, *expected):
    """Asks again if need be, since on a loaded machine a rank may miss its deadline."""
    seen = []
    try:
        eventually(lambda: seen.append(tab(notebook, code)) or seen[-1] == list(expected))
    except AssertionError:
        pytest.fail(f"{code!r} gave {seen[-1]}, not {expected}")


def helps(notebook, code, detail=0):
    return eventually(lambda: shift_tab(notebook, code, detail))


def test_tab_completes_from_live_variables(each_python):
    each_python.run(VARIABLES)
    for code, *expected in [
        ("conf", "config"),
        ("world_", "world_size"),
        ("print('😀', config.gr‸, 1)", "print('😀', config.größe, 1)"),
        ("config.", "config.größe", "config.paths"),
        ("pair.left.paths['d", "pair.left.paths['data"),
        ("config.paths['i‸']", "config.paths['it\\'s']"),
        ('config.paths["😀 s', 'config.paths["😀 set'),
        ("config.paths['😀 set'][i].pa", "config.paths['😀 set'][i].paths"),
        ("train(config, ep", "train(config, epochs="),
        ("train(config).pa", "train(config).paths"),
        ("f'{pair.right.upp", "f'{pair.right.upper"),
        ("os.environ['LOCAL_RA", "os.environ['LOCAL_RANK"),
        ("import sys, wsgir", "import sys, wsgiref"),
        ("import wsgiref.simple", "import wsgiref.simple_server"),
        ("from json import (dump,\n  loa", "  load", "  loads"),
        ("import json as fresh\nfresh.dum", "fresh.dump", "fresh.dumps"),
        ("unrun = Config(\n)\nunr", "unrun"),
        ("unrun = Config()\nunrun.pa", "unrun.paths"),
        ("%%writef", "%%writefile"),
        ("%time conf", "%time config"),
        ("whil", "while"),
        ("\\alpha", "α"),  # noqa: RUF001
        ("# conf",),
    ]:
        offers(each_python, f"%%spmd\n{code}", *expected)
    assert "config.paths[7" in eventually(lambda: tab(each_python, "%%spmd\nconfig.paths["))
    offers(each_python, "x = 1\n%spmd ranks=0 config.pa", "%spmd ranks=0 config.paths")
    assert each_python.by_rank("'wsgiref' in __import__('sys').modules") == [False]


def test_shift_tab_describes_live_variables(each_python):
    each_python.run(VARIABLES)
    for code, *expected in [
        ("tra‸in", "Signature: train(config: __main__.Config, *, epochs=2)", "Trains for a"),
        ("train(1, epochs=", "Trains for a while."),
        ("train(config)", "Trains for a while."),
        ("Config(", "Config(größe: int = 3, paths: dict = None)", "Settings of a run."),
        ("config.paths", "Type: dict", "{'data': '/data', "),
        ("touchy.method(", "method(first, second=1)"),
        ("touchy.settings", "Type: property", "The settings in use."),
        ("json", "Type: module", "json/__init__.py"),
        ("len(", "Return the number of items"),
        ("%time", "Time execution of a Python statement"),
    ]:
        text = helps(each_python, f"%%spmd\n{code}")
        assert all(part in text for part in expected), text
    assert "# as it came" in helps(each_python, "%spmd train", detail=1)
    assert "class Touchy:" in helps(each_python, "%spmd touchy", detail=1)
    assert "Run a cell, or one line" in helps(each_python, "%%sp‸md\ntrain")
    assert "Run a cell, or one line" in helps(each_python, "%sp‸md train")


def test_none_of_the_users_code_runs(each_python):
    each_python.run(VARIABLES)
    offers(each_python, "%spmd touchy.settings.pa", "%spmd touchy.settings.paths")
    offers(each_python, "%spmd holder[0].la", "%spmd holder[0].lazy")
    assert "Value: [<Touchy>]" in helps(each_python, "%spmd holder")
    assert "with_default(value=<Touchy>)" in helps(each_python, "%spmd with_default(")
    for end in ("", ".", ".lazy.", ".cached.", ".missing.", "[", "[0].", "(", ".method()."):
        tab(each_python, f"%spmd touchy{end}")
        shift_tab(each_python, f"%spmd touchy{end}", detail=1)
    assert "touched" not in each_python.run("%spmd_output").text
    assert each_python.by_rank("touched") == [[]]
    assert not any("look-up" in log.read_text() for log in each_python.home.rglob("job.log"))


def test_the_notebooks_names_stay_in_the_notebook(bare):
    bare.run("only_here = {'key': 1}\n%spmd only_there = 1")
    offers(bare, "%%spmd\nonly_", "only_there")
    offers(bare, "# A comment.\r\n%%spmd\r\nonly_", "only_there")
    offers(bare, "%spmd_pull rank=0 only_", "%spmd_pull rank=0 only_there")
    offers(bare, "only_", "only_here")
    for code in ("only_h", "only_here.", "only_here['"):
        assert tab(bare, f"%%spmd\n{code}") == tab(bare, f"%spmd {code}") == []
    assert shift_tab(bare, "%%spmd\nonly_here") == ""
    assert "{'key': 1}" in shift_tab(bare, "only_here")
    bare.run("%spmd_auto on")
    try:
        offers(bare, "only_", "only_there")
        offers(bare, "%%local\nonly_", "only_here")
        offers(bare, "%spmd_st", "%spmd_status")
        assert "Value: 1" in helps(bare, "only_there")
        assert "Give the nodes back" in helps(bare, "%deallocate")
    finally:
        bare.run("%spmd_auto off")


def test_paths_are_the_ranks(bare, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "époque 1.pt").touch()
    bare.run(f"%spmd ranks=2 os.chdir('{tmp_path}')")
    try:
        offers(bare, "%%spmd ranks=2\nopen('checkp", "open('checkpoints/")
        offers(bare, "%%spmd ranks=2\nopen('checkpoints/é‸')", "open('checkpoints/époque 1.pt')")
        offers(bare, "%%spmd ranks=2\n!ls -l checkp", "!ls -l checkpoints/")
    finally:
        bare.run(f"%spmd ranks=2 os.chdir('{bare.home}')")


def test_models_and_sharded_tensors_are_read_without_communication(four):
    four.run("""
        %%spmd
        from torch.distributed.fsdp import fully_shard
        model = torch.nn.Sequential(torch.nn.Linear(8, 4))
        fully_shard(model)
    """)
    offers(four, "%spmd model[0].weig", "%spmd model[0].weight")
    offers(four, "%spmd model[0].weight.full_t", "%spmd model[0].weight.full_tensor")
    offers(four, "%spmd model.to(device)[0].bia", "%spmd model.to(device)[0].bias")
    offers(four, "%spmd torch.zeros(3, dty", "%spmd torch.zeros(3, dtype=")
    offers(four, "%spmd torch.zeros(3).numel", "%spmd torch.zeros(3).numel")
    offers(four, "%spmd dist.all_reduce(t, async_", "%spmd dist.all_reduce(t, async_op=")
    facts = "DTensor(shape=torch.Size([4, 8]), dtype=torch.float32, device=device(type='cpu'))"
    assert facts in helps(four, "%spmd model[0].weight")
    assert "Linear(in_features: int" in helps(four, "%spmd torch.nn.Linear(")
    assert four.by_rank("total()") == [10.0] * 4


def test_the_lowest_idle_rank_answers_or_else_a_busy_one(bare, gate):
    bare.run("%spmd globals()[f'mine_{rank}'] = 1")
    offers(bare, "%%spmd\nmine_", "mine_0")
    offers(bare, "%spmd ranks=2-3 mine_", "%spmd ranks=2-3 mine_2")
    bare.run(f"%%spmd ranks=0 wait=false\n{gate.wait}")
    offers(bare, "%%spmd\nmine_", "mine_1")
    offers(bare, "%%spmd ranks=0\nmine_", "mine_0")
    for unusable in ("ranks=99", "ranks='", "ranks={missing}"):
        assert "while" in tab(bare, f"%%spmd {unusable}\nwhil")
    gate.open()
    bare.run("%spmd_output")


def test_a_rank_that_holds_the_gil_is_not_waited_for(bare, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    bare.run(f"%%spmd ranks=0 wait=false\nimport ctypes\nctypes.PyDLL(None).open(b'{pipe}', 0)")
    try:
        offers(bare, "%%spmd ranks=0\ntotal_steps = 1\ntotal", "total_steps")
        eventually(lambda: shift_tab(bare, "%%spmd ranks=0\ntotal") == "")
    finally:
        pipe.write_text("")
    bare.run("%spmd_output")
    offers(bare, "%%spmd ranks=0\ntotal_steps = 1\ntotal", "total", "total_steps")


def test_a_failure_is_kept_and_a_dead_rank_is_passed_over(bare):
    bare.fail("%%spmd\ndef step(secret): 1 / 0\nstep(40 + rank)")
    offers(bare, "%spmd ste", "%spmd step")
    assert "step(secret)" in helps(bare, "%spmd step")
    assert "40" in bare.run("%debug_rank 0", typed=["p secret", "q"]).text
    bare.fail("%spmd ranks=0 os._exit(1)")
    offers(bare, "%spmd ste", "%spmd step")
    assert tab(bare, "%spmd ranks=0 ste") == []


def test_a_lost_link_is_not_made_again(bare):
    bare.run("link = jupyter_spmd.current()._link; link.detach()")
    assert tab(bare, "%%spmd\nw") == ["while", "with"]
    assert bare.value("link.last_connection.lost")
    bare.run("%spmd_status")
    offers(bare, "%%spmd\nwor", "world_size")


def test_options_and_code_complete_with_no_allocation(notebook):
    notebook.run("%reload_ext jupyter_spmd\n%config Completer.use_jedi = False\nprivate = 1")
    for code, *expected in [
        ("%%spmd view=", "%%spmd view=merged", "%%spmd view=plot", "%%spmd view=ranks"),
        ("%%spmd at=", "%%spmd at=now", "%%spmd at=step"),
        ("%%spmd wait=false ranks=l", "%%spmd wait=false ranks=leaders"),
        ("%spmd ranks=a", "%spmd ranks=all"),
        ("%spmd ran", "%spmd range", "%spmd ranks="),
        ("%spmd_auto o", "%spmd_auto on", "%spmd_auto off"),
        ("%spmd_restart c", "%spmd_restart cold"),
        ("%spmd_pull priv",),
        ("%%spmd ranks={priv", "%%spmd ranks={private"),
        ("%%spmd\npri", "print"),
    ]:
        assert tab(notebook, code) == expected, code
    assert shift_tab(notebook, "%%spmd\nprivate") == ""


@pytest.mark.slow
def test_tab_and_shift_tab_in_jupyterlab(chromium, tmp_path, python_without):
    allocate = f"%allocate host=local python={python_without('torch')}"  # which starts faster
    setup = f"%load_ext jupyter_spmd\n{allocate}\n%spmd learning_rate = 0.25; print('set')"
    with open_lab(chromium, tmp_path, [setup, "%%spmd\n", "%deallocate"]) as lab:
        expect(lab.start(0)).to_contain_text("[0] set")
        try:
            editor = lab.page.locator(".jp-Notebook .cm-content").nth(1)
            editor.click()
            lab.page.keyboard.press("Control+End")
            lab.page.keyboard.type("learning_r")
            lab.page.keyboard.press("Tab")
            expect(lab.page.locator(".jp-Completer-item")).to_contain_text("learning_rate")
            lab.page.keyboard.press("Enter")
            expect(editor).to_contain_text("learning_rate")
            lab.page.keyboard.press("Shift+Tab")
            expect(lab.page.locator(".jp-Tooltip")).to_contain_text("Value: 0.25")
        finally:
            expect(lab.start(2)).to_contain_text("released")
