"""What a cell shows, while it runs and once it has ended."""

import json
import os
import re
import sys

import pexpect
import pytest

from jupyter_spmd.protocol.ranks import read_ranks

from ..harness.waiting import PATIENCE_S, eventually

WIDGET = "application/vnd.jupyter.widget-view+json"
BAR = """
from IPython.display import HTML
print("shard", rank)
print("\\r50%", end="", flush=True)
{wait}
print("\\r100%")
HTML("<b>rich</b>")
"""


def test_output_shows_while_the_cell_runs(eight, gate):
    cell = eight.start(f"%%spmd\nprint('before')\n{gate.wait}\nprint('after')")
    cell.until(lambda cell: cell.live == "[0-7] before" and cell.outputs)
    assert cell.states == "[0-7] running"
    assert WIDGET in cell.outputs[0]
    gate.open()
    assert cell.finish().text == "[0-7] before\n[0-7] after"
    assert [output.keys() for output in cell.outputs] == [{"text/plain", "text/html"}]


def test_what_differs_is_kept_apart(eight):
    cell = eight.run("""
        %%spmd
        print("loading")
        if rank == 3:
            print("retrying")
        print("loss", float("nan") if rank == 5 else rank / 10)
        rank < 4
    """)
    lines = cell.text.split("\n")
    assert lines[:4] + sorted(lines[4:]) == [
        "[0-7] loading",
        "[3] retrying",
        "[0-4,6-7] loss 0.0…0.7",
        "[5] loss nan",
        "[0-3] True",
        "[4-7] False",
    ]
    assert ">rank 3</span></summary>" in cell.html


def test_printing_then_raising_keeps_the_text_and_shows_one_traceback(eight):
    cell = eight.fail("%%spmd\nprint('so far')\nraise ValueError(f'bad shard {rank}')")
    assert cell.text == "[0-7] so far"
    assert cell.error_name == "CellError"
    assert cell.error.startswith("[0-7] ValueError")
    assert cell.error.count("Traceback") == 1
    assert f"Cell In[{cell.number}], line 2" in cell.error
    assert "ValueError: bad shard 0…7" in cell.error


def test_the_first_failure_comes_first(eight, gate):
    cell = eight.start(f"%%spmd\nif rank == 5: raise KeyError('cause')\n{gate.wait}\n1 / 0")
    cell.until(lambda cell: "[5] failed" in cell.states)
    assert "KeyError: 'cause'" in cell.snapshots[-1]["tracebacks"][0][1]
    gate.open()
    error = cell.finish().error
    assert error.index("[5] KeyError") < error.index("[0-4,6-7] ZeroDivisionError")
    assert error.endswith("%debug_rank 5")


def test_output_from_workers_children_and_c_lands_under_its_rank(eight):
    cell = eight.run("""
        %%spmd ranks=2
        import ctypes, os, subprocess, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): print("from a worker"); return index
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
        subprocess.run(["echo", "from a child"])
        os.write(2, b"raw \\xff\\xfe bytes\\n")
        ctypes.CDLL(None).puts(b"from C")
        print("lone \\udc80 surrogate")
    """)
    assert cell.text.split("\n") == [
        "[2] from a worker",
        "[2] from a child",
        "[2] raw \ufffd\ufffd bytes",
        "[2] from C",
        "[2] lone \\udc80 surrogate",
    ]


def test_a_megabyte_on_stderr_blocks_nobody_and_is_kept(eight):
    cell = eight.run("%%spmd\nimport sys\nsys.stderr.write('é' * 2**20 + '\\n')\nprint('end')")
    assert cell.text.endswith("(line cut)\n[0-7] end")
    exact = "set(jupyter_spmd.current().output().values()) == {'é' * 2**20 + '\\nend\\n'}"
    assert eight.value(exact)


def test_a_flood_is_bounded_in_the_cell_and_whole_in_the_journal(eight):
    cell = eight.run("%%spmd\nfor i in range(30_000): print('line', i, 'of rank', rank)")
    lines = cell.text.split("\n")
    assert (lines[0], lines[-1]) == ("[0-7] line 0 of rank 0…7", "[0-7] line 29999 of rank 0…7")
    assert sum("%spmd_output" in line for line in lines) == 1
    assert all(line.startswith("[0-7] ") for line in lines)
    assert len(json.dumps(cell.outputs, ensure_ascii=False).encode()) < 1_000_000
    whole = "''.join(f'line {i} of rank 7\\n' for i in range(30_000))"
    assert eight.value(f"jupyter_spmd.current().output(ranks=7)[7] == {whole}")


def test_a_progress_bar_is_one_line(eight):
    cell = eight.run("%%spmd\nfor i in range(101): print(f'\\r{i}%', end='', flush=True)")
    assert cell.text == "[0-7] 100%"


def test_printed_markup_stays_text(eight):
    html = eight.run("%spmd print(f'<img src=x onerror=alert({rank})>')").html
    assert "<img" not in html
    assert "&lt;img src=x onerror=alert(3)&gt;" in html


def test_equal_rich_output_shows_once_in_its_place(eight):
    cell = eight.run("""
        %%spmd ranks=0-1
        import matplotlib.pyplot as plt
        print("before")
        plt.plot([1, 2])
        plt.show()
        print("after")
    """)
    before, image, after = cell.outputs
    assert before["text/plain"].startswith("[0-1] before\n[0-1]")
    assert image["image/png"].startswith("iVBOR")
    assert after["text/plain"] == "[0-1] after\n"


def test_spmd_output_gives_an_earlier_cell_exactly(eight):
    number = eight.run("%spmd print('value', rank % 2)").number
    eight.run("%spmd print('later')")
    assert eight.run("%spmd_output").text == "── ranks 0-7 ──\nlater"
    assert eight.run(f"%spmd_output cell={number} ranks=0-2").text == (
        "── ranks 0,2 ──\nvalue 0\n── rank 1 ──\nvalue 1"
    )
    assert "ran nothing on the ranks" in eight.refuse("%spmd_output cell=99999")


def test_spmd_output_shows_displays_too(eight):
    eight.run("%%spmd\nimport pandas\npandas.DataFrame({'odd': [rank % 2]})")
    cell = eight.run("%spmd_output ranks=0-2")
    assert "── displayed by ranks 0,2 ──" in cell.text
    assert cell.html.count("<table") == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("view=merged", ["[0-1] a 0…1", "[0-1] b"]),
        ("view=ranks", ["[0] a 0", "[0] b", "[1] a 1", "[1] b"]),
        ("--View 'Ranks'", ["[0] a 0", "[0] b", "[1] a 1", "[1] b"]),
        ("view=1", ["[1] a 1", "[1] b"]),
    ],
)
def test_views(eight, options, expected):
    code = "print('a', rank); print('b')"
    assert eight.run(f"%%spmd ranks=0-1 {options}\n{code}").text.split("\n") == expected
    assert eight.run(f"%spmd {options} ranks=0-1 {code}").text.split("\n") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("view=mreged", "view= takes merged, plot, ranks or a rank"),
        ("view=8", "There is no rank 8"),
        ("view=3 ranks=0", "view= asks for rank 3, but the cell is for rank 0"),
        ("view=3 wait=false", "follow the cell with %spmd_output"),
    ],
)
def test_a_view_that_cannot_be_shown(eight, options, message):
    assert message in eight.refuse(f"%%spmd {options}\nprint('ran')")


def test_a_view_of_one_rank_still_shows_the_others_errors(eight, gate):
    cell = eight.start(f"%%spmd view=2\nprint('rank', rank)\n{gate.wait}\nassert rank != 5")
    cell.until(lambda cell: cell.live == "[2] rank 2")
    gate.open()
    assert cell.finish().text == "[2] rank 2"
    assert cell.error.startswith("[5] AssertionError")


def test_what_a_thread_prints_after_its_cell_is_kept_and_announced(eight, gate):
    number = eight.run(f"""
        %%spmd ranks=0-1
        import threading
        def later():
            {gate.wait}
            print("saved shard", rank)
        threading.Thread(target=later).start()
    """).number
    eight.run("%spmd_pull rank rank=0")
    gate.open()
    saved = {0: "saved shard 0\n", 1: "saved shard 1\n"}
    eventually(lambda: eight.value(f"jupyter_spmd.current().output(cell={number})") == saved)
    text = eight.run("%spmd print('next')").text
    assert text.startswith(f"[0-7] next\nAfter cell {number} had ended, ranks 0-1 printed more.")
    assert text.endswith("\n[0-1] saved shard 0…1")
    assert eight.run("%spmd_output").text == "── ranks 0-7 ──\nnext"
    assert eight.run("%spmd print('again')").text == "[0-7] again"


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_nested_tqdm_bars_update_in_place(eight, gate, module):
    cell = eight.start(f"""
        %%spmd
        from {module} import tqdm
        for epoch in tqdm(range(3), desc="epochs", mininterval=0):
            for step in tqdm(range(50), desc="steps", leave=False, mininterval=0, miniters=1):
                if (epoch, step) == (1, 25):
                    {gate.wait}
    """)
    bars = re.compile(r"\[0-7\] epochs: +33%\|.*\| 1/3 .*\n\[0-7\] steps: +50%\|.*\| 25/50 .*")
    cell.until(lambda cell: bars.fullmatch(cell.live))
    gate.open()
    assert re.fullmatch(r"\[0-7\] epochs: 100%\|█+\| 3/3 .*", cell.finish().text)
    assert all(output.keys() == {"text/plain", "text/html"} for output in cell.outputs)
    assert cell.html.count("progressbar") == (module == "tqdm.notebook")


def test_a_plot_that_is_redrawn_shows_live_and_is_saved_once(eight, gate):
    cell = eight.start(f"""
        %%spmd ranks=0-1
        import matplotlib.pyplot as plt
        from IPython.display import clear_output
        for step in range(3):
            clear_output(wait=True)
            print("step", step)
            plt.plot([0, step])
            plt.show()
        print("drawn")
        {gate.wait}
    """)
    cell.until(lambda cell: cell.live.startswith("[0-1] step 2\n[0-1] drawn\n[0-1] <Figure"))
    live = cell.widget["images"][cell.snapshots[-1]["board"][0]["image"]]
    gate.open()
    label, image, _ = cell.finish().outputs
    assert label["text/plain"] == "[0-1] step 2\n[0-1] \n"
    assert live == f"data:image/png;base64,{image['image/png']}"


def test_the_widget_gets_each_ranks_memory(eight, gate):
    cell = eight.start(f"%%spmd\nheavy = b'x' * (2**28 * (rank == 3))\n{gate.wait}\ndel heavy")

    def rank_3_is_heavier(cell):
        bands = cell.widget.get("usage", {}).get("memory", ())
        memory = {rank: low for ranks, low, _ in bands for rank in read_ranks(ranks)}
        return memory and memory[3] > memory[4] + 200

    cell.until(rank_3_is_heavier)
    gate.open()
    cell.finish()


def test_a_run_with_nobody_watching_opens_no_widget(eight):
    cell = eight.run("%spmd import time; time.sleep(1); print('done')", stdin=False)
    assert (cell.text, cell.snapshots) == ("[0-7] done", [])


@pytest.mark.slow
def test_sixty_four_ranks_flat_out_cause_few_and_bounded_messages(notebook, python_without):
    notebook.run(f"%allocate host=local nodes=8 procs=8 python={python_without('torch')}")
    cell = notebook.run("%%spmd\nfor step in range(5_000): print('step', step, 'rank', rank)")
    lines = cell.text.split("\n")
    assert (lines[0], lines[-1]) == ("[0-63] step 0 rank 0…63", "[0-63] step 4999 rank 0…63")
    assert all(re.fullmatch(r"\[0-63\] (step \d+ rank 0…63|… lines left .*)", x) for x in lines)
    assert len(cell.snapshots) <= 1 + 5 * (cell.widget["elapsed"] + 1)
    assert max(len(json.dumps(snapshot)) for snapshot in cell.snapshots) < 300_000


def test_terminal_ipython_shows_plain_text_and_redraws_a_bar(tmp_path, python_without, gate):
    (tmp_path / "cells.ipy").write_text(
        f"%allocate host=local procs=2 python={python_without('torch')}\n"
        f"import jupyter_spmd; jupyter_spmd.current().run({BAR.format(wait=gate.wait)!r})\n"
        "%deallocate\n"
    )
    arguments = ["-m", "IPython", "--ext=jupyter_spmd", str(tmp_path / "cells.ipy")]
    env = os.environ | {"HOME": str(tmp_path)}
    with pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8") as terminal:
        terminal.expect_exact("[0-1] shard 0…1\r\n", PATIENCE_S)
        terminal.expect_exact("[0-1] 50%", PATIENCE_S)
        gate.open()
        terminal.expect_exact("\r\x1b[K[0-1] 100%\r\n", PATIENCE_S)
        terminal.expect_exact("[0-1] <IPython.core.display.HTML object>", PATIENCE_S)
        terminal.expect("was released", PATIENCE_S)
