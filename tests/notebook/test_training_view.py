"""Curves, displays that update and the ranks' own widgets, as a page is sent them."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from jupyter_spmd.notebook.display import widget

from ..harness.paths import CHECKOUT

TRAINING = """
    for step in range(200):
        lost = step > 60 or (rank, step) == (2, 60)
        loss = float("nan") if lost else 2 - step / 100 + rank / 50
        print(f"step {step} loss={loss:.3f} lr=3e-4")
"""
ORIGIN = "First NaN: rank 2, step 60 (loss)"


def last_steps(cell):
    return [chart["steps"][-1] for chart in cell.widget["curves"].get("charts", ())]


@pytest.mark.parametrize("view", ["merged", "plot"])
def test_curves_and_the_first_nan_show_live_and_are_saved(eight, gate, view):
    cell = eight.start(f"    %%spmd view={view}{TRAINING}    {gate.wait}")
    cell.until(lambda cell: cell.live.endswith("step 199 loss=nan lr=3e-4"))
    cell.until(lambda cell: last_steps(cell) == [60, 199])
    assert cell.snapshots[-1]["origins"] == [[2, ORIGIN]]
    assert cell.widget["world"]["plots"] == (view == "plot")
    assert cell.widget["plotter"] == widget.PLOTTER
    gate.open()
    assert cell.finish().text.endswith(ORIGIN)
    picture = cell.outputs[0 if view == "plot" else -1]["image/png"]
    assert Image.open(io.BytesIO(base64.b64decode(picture))).width == (
        1520 if view == "plot" else 1000
    )


def test_a_bar_moves_also_from_a_later_cell(eight, gate):
    eight.run("%spmd import ipywidgets; bar = ipywidgets.IntProgress(2, max=10)")
    assert eight.run("%spmd bar").text == "[0-7] 20%|██        | 2/10"
    cell = eight.start(f"%%spmd\nbar.value = 5\n{gate.wait}\nbar.value = 10")
    cell.until(lambda cell: 'aria-valuenow="50"' in str(cell.updates_of_others))
    gate.open()
    assert cell.finish().text == ""
    assert cell.updates_of_others[-1]["text/plain"] == "[0-7] 100%|██████████| 10/10"


def test_html_renders_for_the_first_rank_and_reads_for_all(eight, gate):
    cell = eight.start(f"""
        %%spmd
        import ipywidgets
        rows = f"<tr><td>1</td><td>2</td></tr><tr><td>3</td><td>row {{rank}}</td></tr>"
        table = f"<table>{{rows}}</table>"
        display(ipywidgets.VBox([ipywidgets.Label("<b>"), ipywidgets.HTML(table)]))
        {gate.wait}
    """)
    cell.until(lambda cell: "<td>row 0</td>" in cell.html and "row 0…7" in cell.live)
    gate.open()
    assert cell.finish().text == "[0-7] <b>\n[0-7] 1 2\n[0-7] 3 row 0…7"
    assert (cell.html.count("<table>"), "<b>" in cell.html) == (1, False)


def test_an_output_widget_captures_and_clears_only_its_own(eight):
    cell = eight.run("""
        %%spmd ranks=0-1
        import ipywidgets, sys
        from IPython.display import HTML, clear_output
        print("before")
        display(out := ipywidgets.Output())
        for step in range(3):
            with out:
                clear_output(wait=step % 2)
                print("step", step, file=sys.stderr)
                display(HTML("<i>rich</i>"))
        print("after")
    """)
    assert cell.text == "[0-1] before\n[0-1] step 2\n[0-1] rich\n[0-1] after"
    assert "<i>rich</i>" in cell.html


def test_a_display_is_updated_from_a_later_cell(eight):
    eight.run("%%spmd ranks=3\nhandle = display({'text/html': 'one'}, raw=True, display_id=True)")
    later = eight.run("%spmd ranks=3 handle.update({'text/html': 'two'}, raw=True)")
    assert later.updates_of_others == [{"text/html": "two"}]


def test_the_plotting_library_is_the_pinned_release():
    pinned = json.loads((CHECKOUT / "labextension/package.json").read_text())["devDependencies"]
    assert widget.PLOTTER.startswith(f"/*! https://github.com/leeoniya/uPlot (v{pinned['uplot']})")
    if (original := CHECKOUT / "labextension/node_modules/uplot/dist").exists():
        for copy in Path(widget.__file__).with_name("vendor").glob("*.min.*"):
            assert copy.read_bytes() == (original / copy.name).read_bytes()
