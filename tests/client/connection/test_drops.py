"""A cut network or a dropped login costs no output, no variable and no second run."""

import pytest

from ...harness.waiting import eventually
from ..variables.watching import WATCH
from .faults import cut, drop_logins, logins, says_reconnecting, slow_link

CONNECTION = "jupyter_spmd.client.session.default.link.last_connection"
SOCKET = f"{CONNECTION}.socket"


def start_counting(notebook, gate):
    """A cell that prints numbered lines until the gate opens."""
    loop = gate.wait.partition(": ")[0]
    code = f"""
import time
runs, step = globals().get("runs", 0) + 1, 0
{loop}:
    print("step", step := step + 1)
    time.sleep(0.02)
"""
    cell = notebook.start(f"result = jupyter_spmd.current().run({code!r})")
    return cell.until(lambda cell: "step" in cell.live)


def latest_step(cell):
    return int(cell.live.split()[-1])


def assert_ran_once_and_all_was_shown(notebook):
    ((steps, runs),) = notebook.by_rank("step, runs")
    assert runs == 1
    shown = notebook.value("result.by_rank[0]").splitlines()
    assert shown == [f"step {step}" for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    "alias", ["testbed", pytest.param("testbed-hardened", marks=pytest.mark.slow)]
)
def test_a_cell_carries_on_through_dropped_logins(notebook, allocate, cluster, gate, alias):
    notebook.run(allocate(alias))
    cell = start_counting(notebook, gate)
    for _ in range(2):
        drop_logins(cluster)
        shown = latest_step(cell)
        cell.until(lambda cell, shown=shown: latest_step(cell) > shown + 100)
    gate.open()
    assert cell.finish().error == ""
    assert_ran_once_and_all_was_shown(notebook)


def test_a_cut_network(notebook, allocate, cluster, gate):
    notebook.run(allocate())
    cell = start_counting(notebook, gate)
    with cut(cluster):
        cell.until(says_reconnecting)
        cell.until(lambda cell: "Cannot reach testbed" in cell.text)  # the link was given up
        gate.open()
    assert (cell.finish().error, says_reconnecting(cell)) == ("", False)
    assert_ran_once_and_all_was_shown(notebook)

    # A cell that is sent into a cut which nobody has noticed yet.
    with cut(cluster):
        cell = notebook.start("%spmd runs += 1").until(says_reconnecting)
    assert cell.finish().error == ""
    assert notebook.by_rank("runs") == [2]


def test_an_interrupt_ends_only_the_waiting(notebook, allocate, cluster, gate):
    notebook.run(allocate())
    cell = start_counting(notebook, gate)
    with cut(cluster):
        cell.until(says_reconnecting)
        notebook.interrupt()
        assert "No longer waiting. The cell runs on" in cell.finish().error
        assert "step 1" in cell.text
    assert "running" in notebook.run("%spmd_status").text
    gate.open()
    notebook.run("result = jupyter_spmd.current().follow(quiet=True)")
    assert_ran_once_and_all_was_shown(notebook)

    with cut(cluster):
        cell = notebook.start("%spmd runs += 1").until(says_reconnecting)
        notebook.interrupt()
        cell.finish()
        drop_logins(cluster)
    assert notebook.by_rank("runs") == [1]


@pytest.mark.slow
def test_an_idle_notebook_comes_back_by_itself_but_takes_no_control(
    notebook, open_notebook, allocate, cluster
):
    notebook.run(f"{allocate()} name=idle\n%spmd kept = 1")
    (first,) = logins(cluster)
    drop_logins(cluster)
    eventually(lambda: set(logins(cluster)) - {first} and notebook.value(f"{CONNECTION}.is_up"))

    other = open_notebook("other.ipynb")
    other.run(f"{allocate()} name=idle")
    drop_logins(cluster)
    assert "Another notebook has taken control" in notebook.refuse("%spmd 1")
    assert other.by_rank("kept") == [1]
    other.run("%deallocate")
    eventually(lambda: "it was released" in notebook.start("%spmd 1").finish().error)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["%spmd_restart", "%%spmd wait=false\nkept = 2"])
def test_what_was_given_up_in_a_cut_never_happens(notebook, allocate, cluster, line):
    notebook.run(f"{allocate()}\n%spmd kept = 1")
    with cut(cluster):
        cell = notebook.start(line).until(says_reconnecting)
        notebook.interrupt()
        assert "the ranks run on" in cell.finish().error.lower()
    assert notebook.by_rank("kept") == [1]


@pytest.mark.slow
def test_a_drop_while_first_attaching_keeps_the_job(notebook, allocate, cluster):
    notebook.run("""
        from jupyter_spmd.client.connection.routes import Routes
        address_of, drops = Routes.address_of, []

        def drop_once(reach, hub):
            route = address_of(reach, hub)
            if not drops:
                drops.append(reach._job.site.shell.transport.close())
            return route

        Routes.address_of = drop_once
    """)
    notebook.run(allocate())
    assert (notebook.value("len(drops)"), notebook.by_rank("rank")) == (1, [0])


@pytest.mark.slow
def test_deallocating_with_the_link_down(notebook, open_notebook, allocate, cluster):
    line = f"{allocate()} name=wanted"
    notebook.run(f"{line}\n%spmd kept = 1")
    with cut(cluster):
        assert "was not released" in notebook.refuse("%deallocate")
    eventually(lambda: notebook.value(f"{CONNECTION}.is_up"))
    assert notebook.by_rank("kept") == [1]

    other = open_notebook("other.ipynb")
    other.run(line)
    assert "Another notebook has taken control" in notebook.refuse(
        f"{SOCKET}.hang_up()\n%deallocate"
    )
    assert other.by_rank("kept") == [1]
    assert "was released" in other.run(f"{SOCKET}.hang_up()\n%deallocate").text


@pytest.mark.slow
def test_a_slow_link_is_not_a_dead_one(notebook, allocate, cluster):
    notebook.run(allocate())
    notebook.run("%spmd import os; data = os.urandom(900_000)")
    with slow_link(cluster, "400kbit"):  # at which this one frame takes 18 s
        notebook.run("%spmd_pull data rank=0")
    assert notebook.value(f"len(data), {SOCKET}._conversation.connection") == (900_000, 1)


def test_a_suspended_job_is_named_and_carries_on(notebook, allocate, cluster, gate):
    notebook.run(f"{allocate()} nodes=2")
    cell = notebook.start(f"%%spmd\nprint('in')\n{gate.wait}").until(lambda cell: "in" in cell.live)
    (job,) = cluster.jobs()
    cluster.as_root("login", f"scontrol suspend {job}")
    cell.until(lambda cell: f"SLURM has suspended job {job}" in cell.text)
    cluster.as_root("login", f"scontrol resume {job}")
    cell.until(lambda cell: "Reconnected" in cell.text)
    gate.open()
    assert (cell.finish().error, "No answer" in cell.text) == ("", False)


def test_prompts_outlast_a_dropped_login(notebook, allocate, cluster):
    notebook.run(allocate())
    cell = notebook.start("%%spmd\nname = input('who? ')\nbreakpoint()\nprint('after')")
    cell.at_prompt()
    drop_logins(cluster)
    cell.type("me")
    assert "Pdb" in cell.at_prompt() or "ipdb" in cell.at_prompt()
    drop_logins(cluster)
    assert "'me'" in cell.type("name")
    cell.send("c")
    assert "[0] after" in cell.finish().text


@pytest.mark.parametrize("client", ["paramiko", pytest.param("openssh", marks=pytest.mark.slow)])
def test_transfers_outlast_a_dropped_login(notebook, allocate, cluster, client):
    notebook.run(f"{allocate()} nodes=2 ssh={client}")
    notebook.run(WATCH)
    notebook.run("""
        sent = os.urandom(60 * 2**20)
        drop = held.job.site.shell.transport.close
        with watched(halfway=drop) as pushed:
            jupyter_spmd.current().push({"data": sent})
        with watched(halfway=drop) as pulled:
            data = jupyter_spmd.current().pull("data", rank=1)
    """)
    assert notebook.value(f"data == sent, {SOCKET}._conversation.connection > 1") == (True, True)
    assert (
        notebook.by_rank("__import__('zlib').crc32(data)")
        == [notebook.value("zlib.crc32(sent)")] * 2
    )
    assert notebook.value("pushed.by_hub + pulled.by_hub") < 2**20


@pytest.mark.parametrize("client", ["paramiko", "openssh"])
def test_a_second_factor_is_asked_for_again_in_the_waiting_cell(
    notebook, allocate, cluster, gate, client
):
    password = (cluster.state / "password").read_text().strip()
    cell = notebook.run(f"{allocate('testbed-mfa')} ssh={client}", typed=[password])
    assert len(cell.prompts) == 1
    cell = start_counting(notebook, gate)
    drop_logins(cluster)
    assert "Password" in cell.at_prompt()
    assert cell.prompts[-1]["password"]
    notebook.interrupt()
    assert "No longer waiting" in cell.finish().error

    assert "not affected" in notebook.refuse("%spmd_status", stdin=False)
    gate.open()
    notebook.run("result = jupyter_spmd.current().follow(quiet=True)", typed=[password])
    assert_ran_once_and_all_was_shown(notebook)
    assert notebook.run("%deallocate").prompts == []


@pytest.mark.parametrize(
    "alias", ["testbed-jump", pytest.param("testbed-hardened", marks=pytest.mark.slow)]
)
def test_the_systems_client_reconnects_too(notebook, allocate, cluster, gate, alias):
    notebook.run(f"{allocate(alias)} ssh=openssh")
    cell = start_counting(notebook, gate)
    drop_logins(cluster)
    gate.open()
    assert cell.finish().error == ""
    assert_ran_once_and_all_was_shown(notebook)
