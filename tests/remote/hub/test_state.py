"""What the hub makes of the ranks' events."""

import ast
from dataclasses import fields

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.protocol import events
from jupyter_spmd.protocol.errors import Code, EarlierFailure
from jupyter_spmd.protocol.events import Died, Finished, RankState, Text
from jupyter_spmd.protocol.work import Call, Script
from jupyter_spmd.remote.hub.tasks import TaskRecord
from jupyter_spmd.remote.messages.recovery import HealPlan

from ...harness.paths import CHECKOUT
from .rig import Rig

ALL, SCRIPT = frozenset(range(4)), Script("train.py", (), False)


@pytest.fixture
def hub():
    return Rig()


def kinds(entries):
    return [type(entry).__name__ for entry in entries]


def test_busy_ranks_refuse_with_a_code_and_the_others_run(hub):
    first = hub.run("0-1")
    with pytest.raises(SpmdError, match="cell 1 is still running on ranks 0-1") as refusal:
        hub.run("1-2")
    assert (refusal.value.code, hub.states()) == (Code.BUSY, "running running idle idle")
    hub.finish(hub.run("2-3"), "2-3")
    hub.finish(first, "0", RankState.FAILED)
    assert hub.states() == "failed running done done"


def test_a_call_leaves_the_last_cells_failure_to_be_debugged(hub):
    cell = hub.run()
    hub.finish(cell, "0-1", RankState.RELEASED, time=1)
    hub.finish(cell, "3", RankState.FAILED, time=3)
    hub.finish(cell, "2", RankState.FAILED, time=4)
    hub.finish(hub.run(work=Call("Anything", {})), "0-3")
    assert (hub.states(), hub.state.notebook.root_cause()) == ("released released failed failed", 3)


def test_a_death_ends_the_ranks_task_and_its_last_word_changes_nothing(hub):
    task = hub.run()
    assert kinds(hub.hear(Died("was killed", ranks=frozenset({1})))) == ["Died", "Finished"]
    (finished,) = hub.finish(task, "0-3")
    assert (finished.ranks, hub.states()) == ({0, 2, 3}, "done dead done done")
    assert hub.finish(task, "1") == []
    with pytest.raises(SpmdError, match=r"rank 1 died \(it was killed\).* ranks=0,2-3 cells"):
        hub.run()


def test_recovery_is_announced_before_the_last_finish_and_keeps_cells_out(hub):
    task, hub.is_out_of_step = hub.run(), True
    assert kinds(hub.finish(task, "0-2")) == ["Finished"]
    assert kinds(hub.finish(task, "3")) == ["Recovering", "Finished"]
    with pytest.raises(SpmdError, match="Nothing was run yet"):
        hub.run()
    assert kinds(hub.finish(hub.run(work=HealPlan()), "0-3")) == ["Finished"]
    assert task.is_open
    hub.core.emit(events.Recovered((), task=task.number), hub.state.notebook)
    assert not task.is_open
    assert hub.run().is_open


def test_a_restart_ends_the_old_ranks_and_nothing_more_of_theirs_is_heard(hub):
    old, task, hub.is_out_of_step = hub.state.notebook, hub.run(), True
    new = hub.add(1, 2, is_script=False)
    assert kinds(hub.journal) == ["Started", "Died", "Finished"]
    assert not task.is_open
    assert hub.hear(Died("exited", ranks=ALL), of=old) == []
    assert hub.hear(Text("late", task=task.number, ranks=ALL), of=old) == []
    assert hub.states(new) == "idle idle"


def test_a_restart_ends_a_recovery(hub):
    task, hub.is_out_of_step = hub.run(), True
    hub.finish(task, "0-3")
    hub.add(2, 2, is_script=False)
    assert (kinds(hub.journal)[-2:], task.is_open) == (["Died", "Recovered"], False)


def test_ranks_that_are_starting_take_no_task(hub):
    hub.core.retire(hub.state.notebook)
    hub.state.add_rank_set(2, 2, is_script=False)
    with pytest.raises(SpmdError, match="still restarting"):
        hub.run()


def test_a_rank_with_a_new_incarnation_is_told_from_the_one_before(hub):
    task = hub.run()
    hub.state.notebook.ranks[2].incarnation = 99
    (text,) = hub.hear(Text("hello", task=task.number, ranks=ALL))
    assert text.ranks == {0, 1, 3}


def test_a_script_and_the_notebook_keep_their_own_ranks(hub):
    notebook, hub.is_out_of_step = hub.state.notebook, True
    script = hub.add(1, 2, is_script=True)
    task = hub.run("0-1", SCRIPT, on=script)
    assert hub.sent[-1][0] == script.id
    assert kinds(hub.hear(Died("was killed", ranks=frozenset({0})), of=notebook)) == ["Died"]
    assert (hub.states(), hub.states(notebook)) == ("running running", "dead idle idle idle")
    assert kinds(hub.finish(task, "0-1", RankState.FAILED)) == ["Finished"]  # it is not healed
    hub.core.retire(script)
    assert (hub.state.current, kinds(hub.journal)[-1]) == (notebook, "Finished")


def test_ranks_that_are_stopped_for_a_scripts_failure_were_not_interrupted(hub):
    task = hub.run("0-1", SCRIPT, on=hub.add(1, 2, is_script=True))
    hub.state.note_interrupted_by_hub(task)
    (finished,) = hub.finish(task, "1", RankState.INTERRUPTED)
    assert finished.state is RankState.RELEASED
    assert finished.failure.summary == "was stopped, as the script had failed"


def test_a_background_failure_refuses_one_cell_unless_it_was_seen(hub):
    for is_seen in (False, True):
        hub.finish(task := hub.run(background=True), "0-3", RankState.FAILED)
        if is_seen:
            hub.state.acknowledge(task.number)
        else:
            with pytest.raises(EarlierFailure, match="cell 1 went wrong"):
                hub.state.check_nothing_unseen()
        hub.state.check_nothing_unseen()


@pytest.mark.parametrize("is_alarming", [False, True])
def test_a_cell_that_was_given_up_refuses_the_next_only_for_what_came_later(hub, is_alarming):
    task, hub.is_out_of_step = hub.run(), True
    hub.finish(task, "0", RankState.FAILED)
    hub.core.emit(events.InterruptSent(task=task.number), hub.state.notebook)
    hub.state.leave_unwatched(task.number)
    hub.finish(task, "1-3", RankState.INTERRUPTED)
    hub.core.emit(events.Recovered(("…",), is_alarming, task=task.number), hub.state.notebook)
    try:
        hub.state.check_nothing_unseen()
    except EarlierFailure:
        assert is_alarming
    else:
        assert not is_alarming


def test_prompts_pause_ranks_and_an_answer_counts_as_a_sign_of_life(hub):
    task, one = hub.run("0-1"), frozenset({1})
    hub.now = 5
    hub.hear(events.Prompted("name? ", task=task.number, ranks=one))
    hub.core.emit(events.Waiting(task=task.number, ranks=frozenset({0})), hub.state.notebook)
    assert (hub.states(), hub.state.notebook.is_at_work) == ("waiting paused idle idle", False)
    assert task.heard_at == 0
    hub.now = 9
    hub.hear(events.Answered(task=task.number, ranks=one))
    assert (task.heard_at, hub.state.notebook.paused) == (9, False)


def test_output_during_a_call_belongs_to_the_last_cell_and_the_next_cell_tells_of_it(hub):
    hub.finish(cell := hub.run(), "0-3")
    call = hub.run(work=Call("Anything", {}))
    (text,) = hub.hear(Text("from a thread\n", task=call.number, ranks=ALL))
    hub.finish(call, "0-3")
    hub.run()
    assert text.task == cell.number
    assert "from a thread" in hub.journal[-1].text


def test_what_a_listener_emits_comes_after_the_event_for_every_listener(hub):
    task, heard = hub.run(), []

    def remark(event, rank_set):
        if isinstance(event, Finished):
            hub.core.emit(events.Notice("so", task=task.number), rank_set)

    hub.core.listeners += [remark, lambda event, _: heard.append(event)]
    assert kinds(hub.finish(task, "0")) == kinds(heard) == ["Finished", "Notice"]


def test_only_the_state_assigns_to_a_tasks_fields():
    names = {field.name for field in fields(TaskRecord)} - {"ranks", "number", "kind", "cell"}
    writers = {
        path.name
        for path in (CHECKOUT / "jupyter_spmd/remote/hub").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in names and ast.unparse(node.value) != "self"
    }
    assert writers == {"state.py"}
