"""An interrupt ends any cell, and the groups work afterwards."""

import pytest

from ....harness.waiting import eventually


def interrupt(notebook, code):
    cell = notebook.start(f"%%spmd\nprint('in')\n{code}")
    cell.until(lambda cell: cell.live == "[0-3] in")
    notebook.interrupt()
    return cell


@pytest.mark.parametrize(
    "code",
    [
        "while True: total()",
        "while True: dist.all_reduce(large := ones(2**23)); large[0].item()",
        "time.sleep(999) if rank == 1 else total()",
        "dist.recv(ones(), (rank + 1) % 4)",
        "time.sleep(999) if rank == 1 else dist.new_group()",
    ],
)
def test_in_communication(four, code):
    cell = interrupt(four, code).finish()
    assert cell.error_name == "CellInterrupted"
    assert cell.error.endswith("The cell was interrupted on ranks 0-3.")
    assert "gloo" not in cell.error + cell.text
    assert "in fire" not in cell.error
    assert four.by_rank("total(), total(dist.new_group())") == [(10, 10)] * 4


@pytest.mark.parametrize("moment", ["c_call", "c_return"])
def test_just_as_a_message_is_sent(four, moment):
    if four.by_rank("type(dist.ProcessGroup.send.__wrapped__).__name__")[0] == "instancemethod":
        pytest.skip("up to torch 2.10, the profiler does not see this call")
    exchange = "rank == 0 and dist.send(ones(), 1); rank == 1 and dist.recv(ones(), 0); total()"
    four.run(f"%spmd {exchange}")
    cell = four.fail(f"""
        %%spmd
        import signal, sys
        def strike(frame, event, function):
            if event == {moment!r} and function.__name__ == "send":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        if rank == 0: sys.setprofile(strike)
        {exchange}
    """)
    assert "KeyboardInterrupt" in cell.error
    assert four.run(f"%spmd {exchange}").text == "[0-3] 10.0"


def test_in_a_backward_hook(four):
    cell = four.start("""
        %%spmd
        def hook(gradient):
            print("in", flush=True)
            time.sleep(999) if rank == 1 else total()
        weight = ones().requires_grad_()
        weight.register_hook(hook)
        weight.sum().backward()
    """)
    cell.until(lambda cell: cell.live == "[0-3] in")
    four.interrupt()
    assert cell.finish().error.endswith("The cell was interrupted on ranks 0-3.")
    assert four.by_rank("total()") == [10] * 4


def test_in_init_process_group(bare):
    cell = interrupt(
        bare, "if rank == 1: time.sleep(999)\ndist.init_process_group(**bound)"
    ).finish()
    assert cell.error.endswith("The cell was interrupted on ranks 0-3.")
    assert bare.by_rank("dist.init_process_group(**bound) or total()") == [10] * 4


def test_a_rank_that_is_stuck_in_c_is_shown_and_can_be_restarted(four):
    cell = interrupt(four, "if rank == 2: sum(range(10**15))\ntotal()")
    cell.until(lambda cell: "Waiting for rank 2 to stop" in str(cell.snapshots[-1]["notes"]))
    four.interrupt()
    error = cell.finish().error
    assert f"[2]\n    cell {cell.number}, line 2\n    not answering" in error
    assert "still running on rank 2. Wait for it, or run %spmd_restart" in error
    assert f"at cell {cell.number}, line 2" in four.run("%spmd_status").text
    eventually(lambda: four.start("%spmd ranks=0-1,3 world").finish().error_name is None)

    assert four.run("%spmd_restart").text == "Restarted, with fresh ranks 0-3."
    assert four.by_rank("'world' in globals()") == [False] * 4


def next_refusal(notebook):
    """The error of the first cell that finds the ranks idle again."""

    def attempt():
        error = notebook.fail("%spmd pass").error
        return "went wrong in the background" in error and error

    return eventually(attempt)


def test_what_goes_wrong_after_the_second_interrupt_is_told_once(four, tmp_path):
    cell = four.start(f"""
        %%spmd
        for word in ("first", "second"):
            try: print(word); time.sleep(999)
            except KeyboardInterrupt: pass
        while not os.path.exists("{tmp_path}/go"): time.sleep(0.01)
        assert rank != 2, "late"
        total()
    """)
    for word in ("first", "second"):
        cell.until(lambda cell, word=word: cell.live.endswith(f"[0-3] {word}"))
        four.interrupt()
    assert "still running on ranks 0-3" in cell.finish().error
    (tmp_path / "go").touch()
    assert "failed on rank 2: AssertionError: late" in next_refusal(four)
    eventually(lambda: four.start("%spmd total()").finish().error_name is None)


def test_a_group_of_only_some_ranks_is_freed_and_has_to_be_made_again(bare, backend):
    cell = bare.run("%spmd ranks=0-1 dist.init_process_group(rank=rank, world_size=2); total()")
    assert "released only by an interrupt, and it is not healed" in cell.text
    error = interrupt(bare, "total() if rank == 0 else time.sleep(999)").finish().error
    assert "The process group on ranks 0-1 was destroyed" in error
    assert ("On rank 0, results that the GPU computed" in error) == backend.is_nccl
    assert not any(bare.by_rank("dist.is_initialized()"))


def test_with_torchs_own_checks_on_an_interrupt_still_frees_the_ranks(notebook, backend):
    notebook.run(f"%allocate {backend.options(1, 4)} env.TORCH_DISTRIBUTED_DEBUG=DETAIL")
    backend.prepare(notebook)
    notebook.run("%spmd dist.init_process_group(**bound)")
    assert interrupt(notebook, "rank == 1 or total();").finish().error_name == "CellInterrupted"
    assert notebook.by_rank("total()") == [10] * 4
