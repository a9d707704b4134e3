"""input() and getpass() on the ranks."""

from .waits import until_states


def test_the_same_prompt_is_asked_once_even_if_a_rank_is_late(four, gate):
    cell = four.start(f"""
        %%spmd
        if rank == 3:
            {gate.wait}
        answers = input("first? "), input("first? ") if rank == 3 else None
    """)
    assert cell.at_prompt().endswith("] first? ")
    cell.send("one")
    gate.open()
    assert cell.at_prompt() == "[3] first? "
    cell.type("two")
    assert four.by_rank("answers") == [("one", None)] * 3 + [("one", "two")]


def test_different_prompts_are_asked_under_their_ranks(four):
    cell = four.start("%spmd dist.barrier(); answer = input(f'half {rank // 2}? ')")
    for _ in range(2):
        cell.type(cell.at_prompt()[-3])
    assert four.by_rank("answer") == ["0", "0", "1", "1"]


def test_a_secret_reaches_no_file_or_output(four):
    cell = four.run("%spmd import getpass; len(getpass.getpass())", typed=["hunter2"])
    assert [prompt["password"] for prompt in cell.prompts] == [True]
    assert cell.text == "[0-3] 7"
    assert "hunter2" not in str([cell.outputs, cell.snapshots])
    files = [path for path in (four.home / ".jupyter_spmd").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_in_the_background_it_waits_to_be_followed(four):
    four.run("%spmd ranks=1 wait=false print(input('name? '))")
    until_states(four, "done", "paused", "done", "done")
    assert "Input is wanted on rank 1" in four.run("%spmd_status").text
    assert "Rank 1 is waiting for input" in four.refuse("%debug_rank 1")
    cell = four.start("%spmd_output")
    cell.at_prompt()
    four.interrupt()
    cell.finish()
    assert four.run("%spmd_output", typed=["there"]).text == "[1] there"
