"""The widget, the saved output and the debugger's prompt, in JupyterLab and Notebook 7."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from ..harness.lab import open_lab
from ..harness.paths import CHECKOUT


def brightness(locator):
    colour = locator.evaluate("element => getComputedStyle(element).color")
    return sum(map(int, re.findall("[0-9]+", colour)[:3])) / 3


def expands_with_no_kernel(output):
    expect(output).to_contain_text("[0-4,6-7] step 10 loss=2.30…2.44")
    output.get_by_text("Output of each rank").click()
    output.get_by_text("rank 4", exact=True).click()
    expect(output.get_by_text("step 10 loss=2.38")).to_be_visible()
    expect(output.locator("b", has_text="loading")).to_have_count(0)


@pytest.mark.usefixtures("no_torch")
@pytest.mark.parametrize("app", ["lab", pytest.param("notebook", marks=pytest.mark.slow)])
def test_a_cell_from_its_start_to_the_debugger_and_an_export(chromium, tmp_path, gate, app):
    cells = [
        "%load_ext jupyter_spmd\n%allocate nodes=2 procs=4 host=local linger=0s",
        f"""%%spmd
print("<b>loading</b> shard", rank)
print(f"step 10 loss={{9.7 if rank == 5 else 2.3 + rank / 50:.2f}}")
if rank == 6:
    raise ValueError("bad shard")
if rank != 0:
    {gate.wait}""",
        "%debug_rank 6",
        "%deallocate",
    ]
    with open_lab(chromium, tmp_path, cells, app) as lab:
        page = lab.page
        expect(lab.start(0)).to_contain_text("8 ranks on 2 simulated nodes")

        output = lab.start(1)
        rows, ranks = output.locator(".spmd-row"), output.locator(".spmd-rank")
        own = output.locator(".spmd-own .spmd-text")
        expect(rows).to_have_text(
            [
                "[0-7]<b>loading</b> shard 0…7",
                "[0-4,6-7]step 10 loss=2.30…2.44",
                "[5]step 10 loss=9.70",
            ]
        )
        for rank, state in ((0, "done"), (3, "running"), (5, "running, differs"), (6, "failed")):
            expect(ranks.nth(rank)).to_have_attribute("aria-label", f"rank {rank}: {state}")
        expect(output.locator(".spmd-tracebacks")).to_contain_text("ValueError: bad shard")
        expect(output.locator(".spmd-totals")).to_contain_text(re.compile(r"\d s · RAM \d"))
        page.screenshot(path=tmp_path / "light.png")
        assert brightness(rows.first) < 100

        rows.nth(1).locator("button").click()
        expect(rows.nth(1)).to_contain_text("[3]step 10 loss=2.36")
        ranks.nth(3).click()
        expect(own).to_have_text("<b>loading</b> shard 3\nstep 10 loss=2.36")
        for key in ("ArrowDown", "ArrowLeft", "Enter"):
            page.keyboard.press(key)
        expect(own).to_contain_text('raise ValueError("bad shard")')
        page.keyboard.press("Escape")
        expect(rows.first).to_be_visible()
        expect(ranks.nth(6)).to_be_focused()
        lab.set_theme("dark")
        page.screenshot(path=tmp_path / "dark.png")
        assert brightness(rows.first) > 200

        gate.open()
        expect(output).to_contain_text("Inspect it with %debug_rank 6")
        expect(output.locator(".spmd")).to_have_count(0)
        debugger = lab.start(2)
        for command, expected in (("p rank * 7", "42"), ("q", "ipdb>  q")):
            expect(debugger.locator("input")).to_have_count(1)
            debugger.locator("input").fill(command)
            debugger.locator("input").press("Enter")
            expect(debugger).to_contain_text(expected)
        expect(lab.start(3)).to_contain_text("was released")

        lab.save()
        saved = tmp_path / "test.ipynb"
        assert "widget" not in saved.read_text()
        # An edit outside Jupyter makes the notebook untrusted, so that its HTML is sanitized.
        saved.write_text(saved.read_text().replace("%deallocate", "%deallocate  # edited"))
        lab.reload()
        expands_with_no_kernel(lab.output(1))

        if app == "lab":
            subprocess.run([sys.executable, "-m", "nbconvert", "--to=html", saved], check=True)
            page.route(re.compile("^http"), lambda route: route.abort())  # its scripts from a CDN
            page.goto(saved.with_suffix(".html").as_uri())
            expands_with_no_kernel(page.locator(".jp-OutputArea").nth(1))


@pytest.mark.usefixtures("no_torch")
@pytest.mark.usefixtures("labextension")
@pytest.mark.slow
def test_a_reload_during_a_run_keeps_the_log_and_gets_the_end(chromium, tmp_path, gate):
    cells = [
        "%load_ext jupyter_spmd\n%allocate procs=2 host=local linger=0s",
        f"%%spmd\nprint('step', 1)\n{gate.wait}\nprint('step', 2)\n"
        "display({'text/html': '<i>plot</i>'}, raw=True)\nprint('last')\nassert rank == 0",
        "%deallocate",
    ]
    with open_lab(chromium, tmp_path, cells) as lab:
        expect(lab.start(0)).to_contain_text("2 ranks")
        note = lab.start(1).get_by_text("This is the output so far")
        expect(note).to_have_count(1)
        expect(note).to_be_hidden()
        lab.save()
        lab.reload()
        expect(note).to_be_visible()
        expect(lab.output(1)).to_contain_text("[0-1] step 1")
        lab.page.wait_for_function(
            "jupyterapp.shell.currentWidget.sessionContext.session.kernel.connectionStatus"
            " == 'connected'"
        )
        gate.open()
        expect(lab.output(1)).to_contain_text(
            re.compile(r"^\[0-1] step 1\s\[0-1] step 2.*plot\[0-1] last.*failed on rank 1", re.S)
        )
        expect(lab.start(2)).to_contain_text("was released")


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_reading_a_log_that_streams_on(chromium, tmp_path, gate):
    cells = [
        "%load_ext jupyter_spmd\n%allocate procs=2 host=local linger=0s",
        f"""%%spmd
import os, time
print("loss", float("nan") if rank else 1.0)
while not os.path.exists("go"): time.sleep(0.02)
for step in range(400): print("step", step)
{gate.wait}
for step in range(400, 800): print("step", step)
if rank == 0: print("last")
while rank and not os.path.exists("end"): time.sleep(0.02)""",
        "%deallocate",
    ]
    with open_lab(chromium, tmp_path, cells) as lab:
        expect(lab.start(0)).to_contain_text("2 ranks")
        output = lab.start(1)
        log = output.locator(".spmd-log")
        expect(output.get_by_text("1 differs")).to_be_visible()
        (tmp_path / "go").touch()
        expect(log.get_by_text("step 399")).to_be_in_viewport()

        log.hover()
        lab.page.mouse.wheel(0, -2000)
        expect(log.get_by_text("Latest")).to_be_visible()
        gate.open()
        expect(output.get_by_text("1 done")).to_be_visible()
        expect(log.get_by_text("step 200")).to_have_count(1)
        log.get_by_text("Latest").click()
        expect(log.get_by_text("step 799")).to_be_in_viewport()

        output.get_by_text("1 differs").click()
        expect(output.locator(".spmd-oddity")).to_have_text("First odd line: loss nan")
        (tmp_path / "end").touch()
        expect(output.locator("pre", has_text="[0-1] step 400")).to_be_visible()
        expect(lab.start(2)).to_contain_text("was released")


SIMULATION = """
import os, sys, time
sys.path.insert(0, {checkout!r})
from jupyter_spmd.client.ui.frontend import Setting
from jupyter_spmd.notebook.display.cell_view import NotebookView
from jupyter_spmd.protocol.usage import Band, Usage
from tests.output.transcripts import fail, finish, printed
%load_ext jupyter_spmd
transcript = printed([f"rank {{rank}} is here\\n" + "working\\n" * 80 for rank in range(4096)])
fail(transcript, 4000, "ValueError: bad shard")
usage = Usage((Band(frozenset(range(4000)), 230, 239), Band(frozenset({{4000}}), 900, 900)))
view = NotebookView(Setting(8, [f"node{{n}}" for n in range(512)], lambda: usage))
while not os.path.exists("gate"):
    view.refresh(transcript, "")
    time.sleep(0.1)
view.finish(finish(transcript))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("labextension")
def test_any_of_4096_simulated_ranks_expands_while_the_kernel_is_busy(chromium, tmp_path, gate):
    with open_lab(chromium, tmp_path, [SIMULATION.format(checkout=str(CHECKOUT))]) as lab:
        output = lab.start(0)
        ranks, own = output.locator(".spmd-rank"), output.locator(".spmd-own")
        expect(ranks).to_have_count(4096)
        output.get_by_text("1 failed").click()
        expect(output.locator(".spmd-about")).to_contain_text("Rank 4000 · node500 · failed")
        expect(output.locator(".spmd-about")).to_contain_text("RAM 900 MiB")
        ranks.nth(3000).click()
        expect(output.locator(".spmd-about")).to_contain_text("RAM 230…239 MiB")
        expect(own).to_contain_text("rank 3000 is here")

        # With no extension to pass the click on, the rank's last lines are there all the same.
        output.evaluate("e => e.addEventListener('spmd-request', event => event.stopPropagation())")
        ranks.nth(200).click()
        expect(own).to_contain_text("working\n… its last lines")
        gate.open()
        expect(output).to_contain_text("[0-4095] rank 0…4095 is here")
