"""Watching a training run, and coming back to it, in Chromium."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from ..harness.lab import open_lab
from ..harness.paths import CHECKOUT
from .test_labextension import part, press, show_panel, toast

pytestmark = pytest.mark.usefixtures("no_torch", "labextension")
ALLOCATE = "%load_ext jupyter_spmd\n%allocate nodes=2 procs=2 host=local linger=60s"
TRAINING = """%%spmd
import math, random
random.seed(rank)
for step in range(200):
    loss = 2 * math.exp(-step / 60) * random.uniform(0.9, 1.1)
    loss *= 4 if (rank, step) == (1, 90) else 1
    loss = math.nan if step > 160 or (rank, step) == (2, 160) else loss
    print(f"step {step} loss={loss:.3f} lr={3e-4 * min(1, step / 40):.1e}")
"""
ORIGIN = "First NaN: rank 2, step 160"
BOTH = pytest.mark.parametrize("app", ["lab", pytest.param("notebook", marks=pytest.mark.slow)])


@BOTH
def test_curves_by_keyboard_and_in_a_sanitized_export(chromium, tmp_path, gate, app):
    failing = "\nassert rank != 3, 'the cause'"
    with open_lab(
        chromium, tmp_path, [ALLOCATE, TRAINING + gate.wait + failing, "%deallocate"], app
    ) as lab:
        page = lab.page
        expect(lab.start(0)).to_contain_text("4 ranks")
        output = lab.start(1)
        loss = output.locator(".spmd-chart").first
        expect(output.locator(".spmd-chart canvas")).to_have_count(2)
        expect(output.locator(".spmd-origin")).to_contain_text(ORIGIN)
        expect(output.locator(".spmd-chip")).to_have_text(["● 4 running", "≠ 2 differ"])
        expect(output.locator(".spmd-log").get_by_text("step 199")).to_be_in_viewport()
        expect(loss.locator(".spmd-chart-legend")).to_have_text("rank 1")
        loss.get_by_role("img").focus()
        for key in ("Home", "ArrowRight"):
            page.keyboard.press(key)
        expect(loss.locator(".spmd-chart-value")).to_have_text(re.compile(r"^\S+…\S+ at step 1$"))
        page.screenshot(path=tmp_path / "curves.png")
        output.get_by_text("Large curves").press("Enter")
        expect(loss.get_by_role("img")).to_have_css("height", "220px")
        lab.set_theme("dark")
        page.set_viewport_size({"width": 700, "height": 1500})
        widget = output.locator(".spmd")
        page.wait_for_function("w => w.scrollWidth <= w.clientWidth", arg=widget.element_handle())
        page.screenshot(path=tmp_path / "narrow.png")

        output.locator(".spmd-origin").press("Enter")
        expect(output.locator(".spmd-own mark").first).to_have_text("nan")
        gate.open()
        expect(output).to_contain_text("Inspect it with %debug_rank 3")
        expect(output.locator("summary", has_text="rank 2")).to_be_focused()
        expect(output.locator("details[open] details[open] pre")).to_be_visible()
        expect(lab.start(2)).to_contain_text("was released")
        page.screenshot(path=tmp_path / "saved.png")

        lab.save()
        export = [sys.executable, "-m", "nbconvert", "--to=html", "--sanitize-html", "test.ipynb"]
        subprocess.run(export, cwd=tmp_path, check=True)
        page.route(re.compile("^http"), lambda route: route.abort())  # its scripts from a CDN
        page.goto((tmp_path / "test.html").as_uri())
        exported = page.locator(".jp-OutputArea").nth(1)
        page.screenshot(path=tmp_path / "export.png", full_page=True)
        text = exported.inner_text()
        assert (text.count("step 5 loss"), text.count("Traceback"), "<" in text) == (1, 1, False)
        assert ORIGIN in text
        expect(exported.get_by_text("step 5 loss").first).to_have_css(
            "font-family", re.compile("monospace")
        )
        expect(exported.locator("img")).to_be_visible()


PLOTS = """%%spmd
import ipywidgets, matplotlib.pyplot as plt, time
from IPython.display import clear_output
for step in range(3):
    time.sleep((3 - rank) / 10)
    clear_output(wait=True)
    plt.figure(figsize=(4, 2)); plt.plot([0, rank, step]); plt.show()
bar = ipywidgets.IntProgress(rank, max=10, description="shard")
display(ipywidgets.VBox([bar, ipywidgets.HTML(f"<table><tr><td>of {rank}</td></tr></table>")]))
for step in range(400): print("line", step)
"""


@pytest.mark.slow
def test_pictures_and_widgets_follow_the_rank_in_view(chromium, tmp_path, gate):
    cells = [ALLOCATE, PLOTS + gate.wait, "%spmd bar.value = 10", "%deallocate"]
    with open_lab(chromium, tmp_path, cells) as lab:
        expect(lab.start(0)).to_contain_text("4 ranks")
        output = lab.start(1)
        expect(output.locator(".spmd-log")).to_contain_text("[0-3]line 399")
        labels = output.locator(".spmd-item:has(img) .spmd-label")
        expect(labels).to_have_text(["[0]", "[1]", "[2]", "[3]"])
        expect(output.locator("td")).to_have_text("of 0")
        lab.page.screenshot(path=tmp_path / "board.png")
        output.locator(".spmd-rank").nth(2).click()
        expect(output.locator(".spmd-own img")).to_have_count(1)
        expect(output.locator("td")).to_have_text("of 2")
        expect(output.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "20")
        gate.open()
        expect(output.locator(".spmd")).to_have_count(0)
        lab.start(2)
        expect(output.get_by_role("progressbar").first).to_have_attribute("aria-valuenow", "100")
        expect(lab.start(3)).to_contain_text("was released")
        lab.page.screenshot(path=tmp_path / "board saved.png")


@BOTH
def test_the_background_a_reload_and_a_restart_lose_nothing(chromium, tmp_path, gate, app):
    waiting = f"%%spmd\nkept = 7\nprint('begun')\n{gate.wait}\nprint('got', input('how many? '))"
    cells = [ALLOCATE, waiting, "%deallocate", "%spmd_output", "%spmd print('kept', kept)"]
    with open_lab(chromium, tmp_path, cells, app) as lab:
        page = lab.page
        expect(lab.start(0)).to_contain_text("4 ranks")
        output = lab.start(1)
        lab.start(2)  # queued, as in Run All
        output.get_by_text("Send to background").click()
        expect(output).to_contain_text("runs on in the background")

        expect(lab.start(3)).to_contain_text("begun")
        lab.reload()
        expect(lab.output(3)).to_contain_text("[0-3] begun")
        gate.open()
        toast(lab, "test.ipynb is waiting at a prompt").get_by_text("Answer").click()
        expect(part(lab, "prompt")).to_contain_text("[0-3] how many?")
        page.screenshot(path=tmp_path / "prompt.png")
        part(lab, "prompt-input").fill("twelve")
        page.keyboard.press("Enter")
        expect(lab.output(3)).to_contain_text("[0-3] got twelve")

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(part(lab, "status")).to_have_text("The local allocation is still held")
        expect(part(lab, "notebook")).to_have_text("test.ipynb")
        page.screenshot(path=tmp_path / "held.png")
        press(lab, "Return to it")
        expect(part(lab, "status")).to_have_text("Local · 4 ranks")
        expect(lab.start(4)).to_contain_text("[0-3] kept 7")
        part(lab, "panel").get_by_role("button", name="Deallocate").click()
        expect(page.locator(".jp-Dialog")).to_contain_text("Give back the nodes of test.ipynb?")
        page.locator(".jp-Dialog").get_by_role("button", name="Deallocate").click()
        expect(part(lab, "title")).to_have_text("No ranks any more")


@pytest.mark.slow
def test_other_allocations_and_a_widget_whose_kernel_has_gone(
    chromium, open_notebook, tmp_path, gate
):
    other = open_notebook("other.ipynb")
    other.run("%allocate host=local name=other\n%spmd whose = 'theirs'")
    cells = [ALLOCATE, f"%%spmd\nprint('begun')\n{gate.wait}", "%spmd print(whose)"]
    with open_lab(chromium, tmp_path, cells) as lab:
        expect(lab.start(0)).to_contain_text("4 ranks")
        show_panel(lab)
        expect(part(lab, "other")).to_contain_text("1 rank. In use by other.ipynb.")
        output = lab.start(1)
        expect(output.get_by_text("This is the output so far")).to_have_count(1)
        lab.save()
        lab.page.screenshot(path=tmp_path / "others.png")
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(output.locator(".spmd")).to_have_count(0)
        lab.reload()
        expect(output).to_contain_text("[0-3] begun")
        expect(output).not_to_contain_text("model not found")

        show_panel(lab)
        press(lab, "Return to it")
        press(lab, "Deallocate", confirm_with="Deallocate")
        other.kill()
        press(lab, "Attach this notebook")
        expect(lab.start(2)).to_contain_text("[0] theirs")
        press(lab, "Deallocate", confirm_with="Deallocate")
        expect(part(lab, "title")).to_have_text("No ranks any more")


MANY_RANKS = """
import math, os, random, sys, time
sys.path.insert(0, {checkout!r})
from jupyter_spmd.client.ui.frontend import Setting
from jupyter_spmd.notebook.display.cell_view import NotebookView
from jupyter_spmd.protocol.usage import Usage
from tests.output.transcripts import finish, printed
def loss(rank, step):
    healthy = 2 / (1 + step / 20) * random.uniform(0.9, 1.1) * (3 if rank == 77 else 1)
    return math.nan if step > 90 or (rank, step) == (300, 90) else healthy
transcript = printed(
    ["".join(f"step {{n}} loss={{loss(r, n):.3f}}\\n" for n in range(100)) for r in range(512)]
)
view = NotebookView(Setting(8, [f"node{{n}}" for n in range(64)], Usage, plots=True))
while not os.path.exists("gate"):
    view.refresh(transcript, "")
    time.sleep(0.1)
view.finish(finish(transcript))
"""


@pytest.mark.slow
def test_curves_of_512_simulated_ranks(chromium, tmp_path, gate):
    with open_lab(chromium, tmp_path, [MANY_RANKS.format(checkout=str(CHECKOUT))]) as lab:
        output = lab.start(0)
        expect(output.locator(".spmd-origin")).to_contain_text("First NaN: rank 300, step 90")
        expect(output.locator(".spmd-chart-legend")).to_have_text("rank 77")
        lab.page.screenshot(path=tmp_path / "512.png")
        output.get_by_text("rank 77").click()
        expect(output.locator(".spmd-about")).to_contain_text("Rank 77 · node9")
        gate.open()
        expect(output.locator(".jp-RenderedImage img")).to_be_visible()
