from ....harness.waiting import eventually


def all_stopped(cell, ranks):
    """Waits at the prompt for ranks that are still on their way to it."""
    eventually(lambda: cell.type("all p 'here'").endswith(f"[{ranks}] 'here'"))
    return cell


def states(notebook):
    return notebook.value("[rank.state.value for rank in jupyter_spmd.current().status().ranks]")


def until_states(notebook, *wanted):
    eventually(lambda: states(notebook) == list(wanted))


def until_ended(notebook):
    eventually(lambda: not notebook.value("jupyter_spmd.current().is_running()"))
