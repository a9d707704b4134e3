"""The kernel's half of the JupyterLab extension, as a page sees it."""

import itertools
import json
import time

import pytest
from jupyter_client import BlockingKernelClient

from jupyter_spmd.notebook.panel import channel
from jupyter_spmd.notebook.panel import state as panel_state
from jupyter_spmd.protocol.events import RankState
from jupyter_spmd.protocol.messages import RankStatus, StatusReport

from ..harness.waiting import PATIENCE_S


class Page:
    """A second client of a notebook's kernel."""

    def __init__(self, notebook):
        self._client = BlockingKernelClient()
        self._client.load_connection_info(notebook.client.get_connection_info())
        self._client.start_channels()
        self._client.wait_for_ready(PATIENCE_S)
        self.messages = []

    def send(self, **request):
        metadata = {channel.NAME: request}
        self._client.control_channel.send(
            self._client.session.msg("kernel_info_request", metadata=metadata)
        )

    @property
    def was_answered(self):
        return self.messages[-1]["parent_header"].get("session") == self._client.session.session

    def news(self, kind, wanted=lambda _: True):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            message = self._client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            self.messages.append(message)
            news = message["content"].get("data", {}).get(channel.MIME_TYPE, {})
            if kind in news and wanted(news[kind]):
                return news[kind]

    def watch(self, ranks=False):
        self.send(action="watch", ranks=ranks)
        return self.news("state", lambda state: bool(state["ranks"]) == ranks)

    def ranks_when(self, **states):
        state = self.news("state", lambda s: s["ranks"] and s["ranks"]["states"] == states)
        return state["ranks"]

    def command(self, action, **changes):
        allocation = self.watch()["allocation"]["id"]
        request = {"id": 7, "allocation": allocation, "expires": time.time() + PATIENCE_S}
        self.send(action=action, **request | changes)
        outcome = self.news("outcome")
        assert outcome["id"] == 7
        return outcome["ok"], outcome["text"]

    def close(self):
        self.send(action="watch", ranks=False)
        self._client.stop_channels()


@pytest.fixture
def page(bare):
    page = Page(bare)
    yield page
    page.close()


def start_and_wait(notebook, page, code):
    cell = notebook.start(code)
    page.send(action="watch", ranks=True)
    page.ranks_when(running="0-3")
    return cell


def test_ranks_are_grouped_by_line_while_the_kernel_is_busy(four, page, gate):
    cell = four.start(f"%%spmd\nif rank == 3:\n    {gate.wait}\ndist.barrier()")
    page.send(action="watch", ranks=True)

    def apart(state):
        places = state["ranks"]["places"] if state["ranks"] else []
        starts = {place["ranks"]: place["source"][:9] for place in places}
        return starts == {"0-2": "dist.barr", "3": "while not"}

    state = page.news("state", apart)
    assert state["allocation"].items() >= {"ranks": 4, "nodes": 2, "deadline": None}.items()
    assert [ranks for _, ranks in state["ranks"]["nodes"]] == ["0-1", "2-3"]
    assert all(mebibytes > 1 for mebibytes in state["ranks"]["memory"])
    gate.open()
    assert cell.finish().error_name is None
    assert channel.MIME_TYPE not in str(cell.outputs)
    page.ranks_when(done="0-3")


def test_a_request_does_not_leave_a_busy_kernel_looking_idle(bare, page, gate):
    start_and_wait(bare, page, f"%%spmd\n{gate.wait}")
    page.command("nonsense")
    page.watch(ranks=True)  # by now, all that follows the earlier requests has arrived
    statuses = [m for m in page.messages if m["msg_type"] == "status"]
    after_idle = [
        after["parent_header"]["msg_type"]
        for before, after in itertools.pairwise(statuses)
        if before["content"]["execution_state"] == "idle"
    ]
    assert after_idle[-2:] == ["execute_request"] * 2


def test_the_ranks_are_asked_only_while_a_page_shows_them(bare, page):
    other = Page(bare)
    assert page.watch(ranks=True)["ranks"]
    other.send(action="watch", ranks=False)
    assert other.news("state", lambda _: other.was_answered)["ranks"]
    other.close()
    assert page.watch(ranks=False)["allocation"]


@pytest.mark.parametrize("option", ["", "wait=false"])
def test_interrupt(bare, page, gate, option):
    cell = start_and_wait(bare, page, f"%%spmd {option}\n{gate.wait}")
    assert page.command("interrupt") == (True, "The ranks were sent an interrupt.")
    assert cell.finish().error_name == (None if option else "CellInterrupted")
    if option:
        bare.start("%spmd_output").finish()
    assert page.command("interrupt") == (True, "No cell is running on the ranks.")
    assert bare.by_rank("rank") == [0, 1, 2, 3]


def test_restart_does_not_wait_for_the_cell(bare, page, gate):
    cell = start_and_wait(bare, page, f"%%spmd\nlost = 1\n{gate.wait}")
    assert page.command("restart") == (True, "Restarted, with fresh ranks 0-3.")
    assert cell.finish().error.endswith("The ranks were restarted, which ended the cell.")
    assert bare.by_rank("'lost' in dir()") == [False] * 4


def test_a_cell_is_sent_to_the_background(bare, page, gate):
    assert page.command("background") == (
        False,
        "The notebook is not waiting for a cell on the ranks.",
    )
    cell = bare.start(f"%%spmd\nprint('begun')\n{gate.wait}\nprint('ended')")
    page.news("state", lambda state: state["following"])
    assert page.command("background")[0]
    assert f"Cell {cell.finish().number} runs on in the background" in cell.error
    assert bare.value("jupyter_spmd.current().is_running()")
    gate.open()
    assert "ended" in bare.run("%spmd_output").text


def test_an_interrupt_at_a_prompt_is_one_interrupt(bare, page):
    cell = bare.start("""
        %%spmd ranks=1
        try:
            breakpoint()
        finally:
            time.sleep(1.5)  # longer than a second interrupt takes to come
            print("cleaned up")
    """)
    cell.at_prompt()
    assert page.watch()["prompt"] == {"text": "(rank 1) ipdb>", "secret": False}
    assert page.command("interrupt")[0]
    assert cell.finish().error_name == "CellInterrupted"
    assert "cleaned up" in cell.text


def test_an_interrupt_in_debug_rank_says_what_it_did(bare, page, gate):
    number = bare.run(f"%%spmd wait=false\n{gate.wait}").number
    (debugger := bare.start("%debug_rank 0")).at_prompt()
    assert page.command("interrupt")[0]
    assert debugger.finish().text.endswith(f"Cell {number} was interrupted.")
    bare.start("%spmd_output").finish()
    bare.fail("%spmd 1 / 0")
    (debugger := bare.start("%debug_rank 0")).at_prompt()
    assert page.command("interrupt") == (True, "The prompt was ended.")
    assert debugger.finish().error_name is None


def test_a_job_that_is_taken_and_then_released_during_a_cell(no_torch, open_notebook, gate):
    first, second, line = open_notebook(), open_notebook("b.ipynb"), "%allocate host=local name=n"
    first.run(line)
    page = Page(first)
    assert not page.watch()["allocation"]["taken"]
    second.run(line)
    page.news("state", lambda state: state["allocation"]["taken"])
    first.run(line)
    page.news("state", lambda state: not state["allocation"]["taken"])
    cell = first.start(f"%%spmd\n{gate.wait}")
    page.news("state", lambda state: state["following"])
    assert page.command("deallocate")[0]
    assert cell.finish().error.endswith("was released. Run %allocate for new ranks.")
    page.close()


@pytest.mark.slow
def test_a_job_that_is_queued(tidy, cluster, notebook):
    page = Page(notebook)
    page.watch()
    cell = notebook.start(f"%allocate {cluster.options} sbatch=--hold")
    state = page.news(
        "state", lambda state: state["pending"] and "PENDING" in state["pending"]["text"]
    )
    assert (state["pending"]["name"], state["pending"]["queued"]) == (
        f"Job {cluster.jobs()[0]}",
        True,
    )
    notebook.interrupt()
    cell.finish()
    page.news("state", lambda state: not state["pending"])
    page.close()


@pytest.mark.parametrize(
    ("action", "changes", "reason"),
    [
        ("deallocate", {"expires": 0}, "reached the kernel too late"),
        ("restart", {"allocation": "an earlier one"}, "no longer holds that allocation"),
        ("restart", {"expires": None}, "does not know this command"),
        (["restart"], {}, "does not know this command"),
    ],
)
def test_a_command_that_is_late_or_wrong_does_nothing(bare, page, action, changes, reason):
    bare.run("%spmd kept = rank")
    ok, text = page.command(action, **changes)
    assert not ok
    assert reason in text
    assert bare.by_rank("kept") == [0, 1, 2, 3]


@pytest.mark.usefixtures("no_torch")
def test_an_allocation_is_announced_once_and_can_be_released_during_a_cell(notebook, gate):
    page = Page(notebook)
    notebook.run("%reload_ext jupyter_spmd\nimport threading")
    assert notebook.value("[t.name for t in threading.enumerate()].count('spmd-panel')") == 1
    cell = notebook.start(f"%allocate host=local procs=4\n%spmd {gate.wait}")
    assert page.news("state")["allocation"]["name"] == "Local"
    page.send(action="watch", ranks=True)
    page.ranks_when(running="0-3")
    assert page.command("deallocate") == (True, "The local allocation was released.")
    assert cell.finish().error_name
    assert page.watch()["allocation"] is None
    page.close()


def test_a_lost_connection_is_reported_and_not_made_again(bare, page):
    bare.run("_link = jupyter_spmd.client.session.default.link; _link.detach()")
    page.send(action="watch", ranks=True)
    page.news("state", lambda state: not state["allocation"]["connected"] and not state["ranks"])
    assert bare.value("_link.last_connection.lost")
    bare.run("%spmd_status")
    assert page.news("state", lambda state: state["ranks"])["allocation"]["connected"]


def test_a_report_of_4096_different_ranks_stays_small():
    ranks = [
        RankStatus(r, f"node{r // 8}", RankState.RUNNING, r, 2**36, f"{r}" * 999, 99, 2**36)
        for r in range(4095)
    ]
    ranks.append(RankStatus(4095, "node511", RankState.FAILED, detail="\x1b[31mValueError"))
    described = panel_state.describe_ranks(StatusReport(tuple(ranks), sources=("x" * 999,) * 4096))
    assert described["places"][0].items() >= {"ranks": "4095", "detail": "ValueError"}.items()
    assert len(described["places"]) + described["placesLeftOut"] == 4096
    assert len(json.dumps(described)) < 150_000
