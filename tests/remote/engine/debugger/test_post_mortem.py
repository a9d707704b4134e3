"""%debug_rank."""

import pytest

FAILING = """
    %%spmd
    def inner(shard):
        scaled = shard * 10
        return 1 / (rank - 6)
    def outer():
        label = "outer frame"
        return inner(rank)
    outer();
"""


@pytest.fixture
def failed(eight):
    eight.fail(FAILING)
    return eight


def test_pdb_lists_the_cell_and_walks_its_frames(failed):
    text = failed.run("%debug_rank 6", typed=["p scaled", "ll", "up", "p label", "w", "q"]).text
    assert "\n60\n" in text
    assert "1 def inner(shard):" in text
    assert "'outer frame'" in text
    assert "jupyter_spmd" not in text


@pytest.mark.parametrize(
    "line",
    [
        *("%debug_rank", "%debug_rank rank=6", "%debug_rank ranks=6", "n = 6\n%debug_rank {n}"),
        *("%debug", "%spmd %debug", "%%spmd ranks=6\nimport pdb; pdb.pm()"),
    ],
)
def test_ways_to_name_the_rank(failed, line):
    assert failed.run(line, typed=["q"]).prompts[0]["prompt"] == "(rank 6) ipdb> "


@pytest.mark.parametrize("leave", ["q", "c", "n", "s", "exit", "exit()"])
def test_however_pdb_is_left_the_rank_carries_on(failed, leave):
    failed.run("%debug_rank 6", typed=[leave, "q"])
    assert failed.by_rank("__import__('sys').gettrace()") == [None] * 8


def test_the_failure_outlasts_status_output_pulls_and_the_debugger(failed):
    failed.run("%spmd_status\n%spmd_output\n%spmd_pull rank\n%spmd ranks=0 1")
    for _ in range(2):
        assert "\n60" in failed.run("%debug_rank 6", typed=["p scaled", "q"]).text


def test_an_interrupt_at_the_prompt_leaves_the_debugger(failed):
    cell = failed.start("%debug_rank 6").until(lambda cell: cell.prompts)
    failed.interrupt()
    cell.finish()
    assert failed.by_rank("rank") == list(range(8))


def test_without_a_prompt_the_debugger_says_so(failed):
    assert "needs a prompt" in failed.refuse("%debug_rank 6", stdin=False)
    assert failed.by_rank("rank") == list(range(8))


def test_pdb_on_opens_the_rank_that_failed(eight):
    try:
        assert (
            "\n60" in eight.fail("%pdb on\n%spmd 1 / (rank - 6)", typed=["p rank * 10", "q"]).text
        )
    finally:
        eight.run("%pdb off")


def test_a_new_failure_comes_before_an_older_running_cell(eight, gate):
    eight.run(f"%%spmd ranks=0 wait=false\n{gate.wait}")
    eight.fail("%spmd ranks=1 1 / 0")
    prompt = eight.run("%debug_rank", typed=["q"]).prompts[0]["prompt"]
    eight.run("%spmd_interrupt")
    assert prompt == "(rank 1) ipdb> "


def test_nothing_to_debug(failed):
    assert "did not fail. That cell failed on rank 6" in failed.refuse("%debug_rank 2")
    assert "There is no rank 8" in failed.refuse("%debug_rank 8")
    assert "not a rank's number" in failed.refuse("%debug_rank six")
    failed.run("%spmd 1")
    assert "nothing to debug" in failed.refuse("%debug_rank")
    assert "%debug_rank" not in failed.fail("%spmd (").error
    assert "no frames to debug" in failed.refuse("%debug_rank 0")


@pytest.mark.parametrize("error", ["MemoryError", "ValueError"])
def test_the_next_cell_lets_go_of_what_a_traceback_holds(eight, error):
    eight.fail(f"""
        %%spmd
        import weakref
        class Large: pass
        def run_out_of_memory():
            global watch
            large = Large()
            watch = weakref.ref(large)
            raise {error}
        run_out_of_memory()
    """)
    assert eight.by_rank("watch() is None") == [True] * 8
