"""The status item, the side panel and the commands, in JupyterLab and in Notebook 7."""

import re

import pytest
from playwright.sync_api import expect

from ..harness.lab import open_lab
from ..harness.waiting import eventually

pytestmark = pytest.mark.usefixtures("labextension")

SOURCE = "i => jupyterapp.shell.currentWidget.model.cells.get(i).sharedModel.getSource()"

# One machine cannot run 4,096 ranks, so a cell reports them in the kernel's place.
MANY_RANKS = """
from jupyter_spmd import RankState, RankStatus
from jupyter_spmd.notebook.panel import channel, state as panel_state
from jupyter_spmd.protocol.messages import StatusReport

def status(rank):
    state, detail = RankState.WAITING, "in all_reduce (cell 7, line 2)"
    if rank == 1234:
        state, detail = RankState.FAILED, "ValueError: <b>bad</b> shard"
    elif rank % 8 == 0:
        state, detail = RankState.RUNNING, "in load (cell 7, line 1)"
    return RankStatus(rank, f"node{rank // 8}", state, 1, 2**32, detail, rank % 101, 2**35)

allocation = {"id": "a", "name": "Job 1", "title": "Job 1 on big", "connected": True}
allocation |= {"ranks": 4096, "nodes": 512, "deadline": __import__("time").time() + 7500}
ranks = panel_state.describe_ranks(StatusReport(tuple(map(status, range(4096)))))
state = {"allocation": allocation, "ending": "", "ranks": ranks}
channel.Link(get_ipython().kernel).publish({"state": state})
"""


def part(lab, name):
    return lab.page.locator(f".jp-spmd-{name}")


def show_panel(lab):
    part(lab, "status-button").click()
    expect(part(lab, "panel")).to_be_visible()


def press(lab, button, confirm_with=None):
    part(lab, "panel").get_by_role("button", name=button).click()
    if confirm_with:
        lab.page.locator(".jp-Dialog").get_by_role("button", name=confirm_with).click()
        expect(lab.page.locator(".jp-Dialog", has_text="are lost")).to_have_count(0)


def toast(lab, text):
    return lab.page.locator(".Toastify__toast", has_text=text)


def expect_states(lab, **counts):
    for state, count in counts.items():
        expect(lab.page.locator(f".jp-spmd-rank[data-state={state}]")).to_have_count(count)


@pytest.mark.parametrize("app", [pytest.param("lab", marks=pytest.mark.slow), "notebook"])
def test_watching_and_controlling_ranks(chromium, tmp_path, app):
    cells = [
        "%load_ext jupyter_spmd\n%allocate nodes=2 procs=2 host=local linger=0s",
        """%%spmd
import time, torch, torch.distributed as dist
dist.init_process_group()
if rank == 3:
    time.sleep(9999)  # <b>slow</b>
dist.all_reduce(torch.ones(1))""",
        "%%spmd ranks=1\nbreakpoint()",
        "%spmd print('torch' in dir(), end=' it is')",
    ]
    with open_lab(chromium, tmp_path, cells, app=app) as lab:
        lab.page.set_viewport_size({"width": 1280, "height": 800})
        lab.command("spmd:show-panel")
        expect(part(lab, "empty")).to_be_visible()
        expect(part(lab, "status")).to_be_hidden()
        lab.page.screenshot(path=tmp_path / "empty.png")

        lab.start(0)
        lab.start(1)  # queued, as in Run All, so that the kernel is never free

        def expect_the_run():
            expect(part(lab, "status")).to_have_text("Local · 4 ranks")
            places = part(lab, "panel").get_by_role("listitem")
            expect(places.filter(has_text="[0-2]")).to_contain_text(
                re.compile(r"in all_reduce \(cell 2, line \d\)dist.all_reduce\(.*RAM \d+")
            )
            expect(places.filter(has_text="[3]")).to_contain_text("(9999)  # <b>slow</b>")

        expect_the_run()
        lab.page.screenshot(path=tmp_path / "light.png")
        light = part(lab, "panel").evaluate("panel => getComputedStyle(panel).backgroundColor")
        lab.set_theme("dark")
        expect(part(lab, "panel")).not_to_have_css("background-color", light)
        part(lab, "grid").focus()
        for key in ("Home", "ArrowDown", "ArrowRight"):
            lab.page.keyboard.press(key)
        expect(part(lab, "selection")).to_contain_text(re.compile("Rank 3 on .*time.sleep"))
        lab.page.screenshot(path=tmp_path / "dark.png")

        lab.save()
        assert "jupyter-spmd.panel" not in (tmp_path / "test.ipynb").read_text()
        lab.reload()
        show_panel(lab)
        expect_the_run()
        press(lab, "Restart", confirm_with="Cancel")
        press(lab, "Interrupt")
        expect(toast(lab, "were sent an interrupt")).to_be_visible()
        expect(part(lab, "rank").nth(3)).to_have_attribute("data-state", "interrupted")
        expect(lab.start(3)).to_contain_text("[0-3] True it is")

        prompt = lab.start(2).locator("input")
        expect(prompt).to_be_visible()
        expect_states(lab, paused=1)
        press(lab, "Restart", confirm_with="Restart")
        expect(toast(lab, "Restarted, with fresh ranks 0-3.")).to_be_visible()
        expect_states(lab, idle=4)
        expect(lab.output(2)).to_contain_text("restarted")
        lab.wait_for_kernel()
        expect(lab.start(3)).to_contain_text("[0-3] False it is")

        lab.save()
        lab.reload()
        show_panel(lab)
        press(lab, "Deallocate", confirm_with="Deallocate")
        expect(toast(lab, "The local allocation was released.")).to_be_visible()
        expect(part(lab, "note")).to_contain_text("was released")
        expect(part(lab, "status")).to_be_hidden()


@pytest.mark.slow
def test_a_job_near_its_time_limit(chromium, cluster, open_notebook, tmp_path):
    allocate = f"%allocate {cluster.options} procs=2 name=shared time=5m {cluster.without_torch}"
    other = open_notebook("other.ipynb")
    other.run(allocate)
    (job,) = cluster.jobs()
    with open_lab(chromium, tmp_path, [f"%load_ext jupyter_spmd\n{allocate}"]) as lab:
        lab.page.set_viewport_size({"width": 1280, "height": 800})
        expect(lab.start(0)).to_contain_text("Re-attached")
        other.run(allocate)  # takes control back
        status = part(lab, "status")
        expect(status).to_have_text(re.compile(rf"Job {job} · 2 ranks · ⚠ \d min.* left · taken"))
        expect(status).to_have_class(re.compile("jp-spmd-ending"))
        expect(status).not_to_have_text(status.inner_text())  # it counts down
        expect(toast(lab, f"Job {job} on testbed is near its time limit")).to_have_count(1)
        show_panel(lab)
        expect_states(lab, idle=2)
        lab.page.screenshot(path=tmp_path / "warning.png")

        expect(part(lab, "note")).to_contain_text("Another notebook has taken control")
        lab.start(0)
        expect(status).not_to_contain_text("taken")
        press(lab, "Deallocate", confirm_with="Deallocate")
        expect(part(lab, "note")).to_contain_text(f"Job {job} on testbed was released")
        expect(status).to_be_hidden()
        expect(toast(lab, "near its time limit")).to_have_count(0)
    other.close()
    eventually(cluster.is_clean)


@pytest.mark.slow
def test_toggling_cells_and_showing_4096_ranks(chromium, tmp_path):
    cells = ["%%spmd ranks=0\nx = 1", "y = 2", "%allocate", MANY_RANKS]
    with open_lab(chromium, tmp_path, cells) as lab:
        page, cell = lab.page, lab.page.locator(".jp-Notebook .jp-CodeCell")
        page.set_viewport_size({"width": 1280, "height": 800})

        def sources():
            return [page.evaluate(SOURCE, index) for index in range(3)]

        cell.nth(1).locator(".cm-content").click()
        page.keyboard.press("End")
        page.keyboard.type("3")
        page.keyboard.press("Alt+Shift+S")
        assert sources()[1] == "%%spmd\ny = 23"
        page.keyboard.press("Control+z")
        assert sources()[1] == "y = 23"

        cell.nth(0).locator(".jp-InputPrompt").click(button="right")
        page.locator(".lm-Menu").get_by_text("Toggle %%spmd").click()
        assert sources()[:2] == ["x = 1", "y = 23"]
        lab.select(0)
        for command in [*["notebook:extend-marked-cells-below"] * 2, "spmd:toggle-cell"]:
            lab.command(command)
        assert sources() == ["%%spmd ranks=0\nx = 1", "%%spmd\ny = 23", "%allocate"]
        expect(toast(lab, "have to run in the notebook's kernel")).to_be_visible()

        lab.command("notebook:deselect-all")
        lab.start(3)
        expect(part(lab, "status")).to_contain_text("Job 1 · 4,096 ranks · 2 h")
        show_panel(lab)
        expect_states(lab, failed=1, running=512, waiting=3583)
        places = part(lab, "panel").get_by_role("listitem")
        expect(places.nth(0)).to_contain_text("[1234] failed ✕ValueError: <b>bad</b> shard")
        expect(places.nth(1)).to_contain_text("…] 512 ranks")
        expect(places.nth(2)).to_contain_text("RAM 4.0 GiB · GPU 0…100%, 32.0 GiB")
        page.locator(".jp-spmd-rank[data-state=failed]").click()
        expect(part(lab, "selection")).to_contain_text("Rank 1234 on node154")
        page.screenshot(path=tmp_path / "4096.png")


@pytest.mark.usefixtures("no_torch")
@pytest.mark.slow
def test_the_spmd_kernel_toggles_local_and_a_reloaded_page_can_end_a_prompt(chromium, tmp_path):
    cells = ["%allocate host=local linger=0s", "breakpoint()", "%deallocate"]
    with open_lab(chromium, tmp_path, cells, kernel="spmd") as lab:
        expect(lab.start(0)).to_contain_text("plain cells run on rank 0")
        expect(part(lab, "status")).to_contain_text("1 rank")
        lab.select(1)
        for expected in ("%%local\nbreakpoint()", "breakpoint()"):
            lab.command("spmd:toggle-cell")
            assert lab.page.evaluate(SOURCE, 1) == expected

        expect(lab.start(1).locator("input")).to_have_count(1)
        lab.reload()
        expect(part(lab, "status")).to_contain_text("1 rank")
        lab.command("spmd:interrupt")
        # Queued behind the cell. Jupyter would drop a cell that was, once that one fails.
        lab.page.wait_for_function(
            "jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestCommInfo({})"
        )
        expect(lab.start(2)).to_contain_text("was released")


@pytest.mark.slow
def test_the_panel_shows_the_age_of_the_newest_snapshot(chromium, tmp_path):
    cells = ["%load_ext jupyter_spmd\n%allocate host=local linger=0s", "%spmd x = 1\n%spmd_keep x"]
    with open_lab(chromium, tmp_path, cells, app="notebook") as lab:
        lab.start(0)
        show_panel(lab)
        expect_states(lab, idle=1)
        expect(part(lab, "snapshot")).to_be_hidden()
        lab.start(1)
        expect(part(lab, "snapshot")).to_have_text(re.compile(r"step 0, taken \d+ s ago"))
