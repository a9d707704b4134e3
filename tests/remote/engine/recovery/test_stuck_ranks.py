"""Ranks that wait for one that will not come are released, and the groups work afterwards."""

import re

import pytest

from .backends import on_gloo

HEALED = "The process groups were healed, and the variables kept."


def waited_in(name):
    """A pattern. On NCCL the call returns, and the rank waits where it uses the result."""
    return rf"waited (in {name} \(.*?\)|\(.*?\) for the GPU to finish {name})"


def without_torchs_advice(text):
    """Some releases have a word on connecting, barriers and single messages, or log an abort."""
    lines = r"\[Gloo\] Rank|unbatched P2P op|barrier\(\): using|return func\(|warn"
    return re.sub(rf"(?m)^.*(({lines}).*\n?|raised the following async exception(?s:.*))", "", text)


def works(notebook):
    return notebook.by_rank("total()") == [10] * 4


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("dist.all_reduce(ones())", "all_reduce"),
        ("dist.all_reduce(ones(2**23))", "all_reduce"),
        ("dist.barrier()", "barrier"),
        ("dist.broadcast(ones(9), src=1)", "broadcast"),
        ("dist.all_gather_object([None] * 4, rank)", "all_gather_object"),
        ("dist.all_reduce(ones(), async_op=True).wait();", "all_reduce"),
        ("dist.new_group([0, 1, 2, 3])", "new_group"),
    ],
)
def test_one_rank_raises_while_the_others_wait(four, backend, call, name):
    cell = four.fail(f"%%spmd\nkept = rank\nif rank == 1: raise ValueError('cause')\n{call}")
    assert cell.error.startswith("[1] ValueError")
    assert cell.error.count("Traceback") == 1
    line = f"[0,2-3] waited in {name} (cell {cell.number}, line 3), which rank 1 never called"
    if backend.is_nccl and name in ("all_reduce", "broadcast"):  # which return once queued
        line = f"[0,2-3] started {name}, which rank 1 never called"
    assert f"\n{line}\n{HEALED}\n" in cell.error
    assert cell.error.endswith("ValueError: cause. Inspect it with %debug_rank 1")
    assert without_torchs_advice(cell.text) == ""
    assert works(four)
    assert four.by_rank("kept, total(dist.new_group())") == [(rank, 10) for rank in range(4)]


@on_gloo
def test_a_monitored_barrier(bare):
    bare.run("%spmd dist.init_process_group('gloo')")  # torch wants it by that name
    assert bare.run("%spmd dist.monitored_barrier()").text == ""
    cell = bare.fail("%spmd assert rank != 1; dist.monitored_barrier()")
    line = f"waited in monitored_barrier (cell {cell.number}, line 1), which rank 1 never called"
    assert f"\n[0,2-3] {line}\n{HEALED}\n" in cell.error
    assert cell.error.count("Traceback") == 1
    assert works(bare)


def test_a_chain_of_sends_and_receives(four):
    cell = four.fail("""
        %%spmd
        if rank == 0: dist.send(ones(), 1)
        if rank == 1: 1 / 0
        if rank > 1: dist.recv(ones(), rank - 1)
    """)
    place = f"cell {cell.number}, line"
    assert (
        f"[0] waited in send ({place} 1), and rank 1 never called the matching recv\n"
        f"[2] waited in recv ({place} 3), and rank 1 never called the matching send\n"
        f"[3] waited in recv ({place} 3), and rank 2 never called the matching send\n"
    ) in cell.error
    cell = four.run("""
        %%spmd
        ring = [(dist.isend, (rank + 1) % 4), (dist.irecv, (rank - 1) % 4)]
        for work in [call(ones(), peer) for call, peer in (ring[::-1] if rank % 2 else ring)]:
            work.wait()
    """)
    assert without_torchs_advice(cell.text) == ""


@on_gloo
def test_a_receive_from_any_source(four):
    exchange = "dist.recv(ones()) if rank == 0 else rank == 2 and dist.send(ones(), 0)"
    assert four.by_rank(exchange)[0] == 2
    assert "[0] waited in recv" in four.fail("%spmd ranks=0 dist.recv(ones())").error
    assert four.by_rank(exchange)[0] == 2


def test_subgroups_are_healed_wherever_they_are_held(four):
    four.run("""
        %%spmd
        import collections, dataclasses, functools
        from torch.distributed.device_mesh import init_device_mesh
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("across", "within"))
        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen: group: object
        class Plain: group = pair
        plain = Plain(); plain.own = pair
        holders = [
            lambda nested={"a": {"b": (1, (pair,))}}: nested["a"]["b"][1][0],
            lambda named=collections.namedtuple("Named", "group")(pair): named.group,
            lambda frozen=Frozen(pair): frozen.group,
            lambda keyed={pair: 1}: next(iter(keyed)),
            lambda members={pair}: next(iter(members)),
            lambda *, keyword=pair: keyword,
            (lambda enclosed: lambda: enclosed)(pair),
            functools.partial(lambda group: group, pair),
            lambda method=pair.rank: method.__self__,
            lambda: pair, lambda: Plain.group, lambda: plain.own, lambda: mesh.get_group("within"),
        ]
    """)
    cell = four.fail("%%spmd\nassert rank != 3\ntotal(pair)\ntotal(mesh.get_group('across'))")
    assert re.search(rf"\[1-2\] {waited_in('all_reduce')}, which rank 3 never called", cell.error)
    assert re.search(rf"\[0\] {waited_in('all_reduce')}, which rank 2 never called", cell.error)
    totals = four.by_rank("[total(holder()) for holder in holders]")
    assert totals == [[3] * 13] * 2 + [[7] * 13] * 2


def test_a_rank_at_its_own_work_runs_on_until_it_needs_the_failed_one(four, gate):
    cell = four.start(f"""
        %%spmd
        if rank == 1: raise ValueError("cause")
        if rank == 3:
            early = dist.all_reduce(ones(), async_op=True)
            {gate.wait}
            saved = True
            early.wait()
        total()
    """)
    cell.until(lambda cell: "To be released after that" in str(cell.snapshots[-1:]))
    assert cell.states == "[3] running · [0,2] waiting · [1] failed"
    assert "ValueError: cause" in cell.snapshots[-1]["tracebacks"][0][1]
    gate.open()
    assert HEALED in cell.finish().error
    assert four.run("%spmd ranks=3 saved").text == "[3] True"


@pytest.mark.parametrize(
    "code",
    [
        "if rank == 2: time.sleep(2)\ntotal();",
        "if rank == 2: sum(range(10**8))\ntotal();",
        "try: 1 / (rank - 1)\nexcept ZeroDivisionError: pass\ntotal();",
        "if rank == 1: time.sleep(1); dist.send(ones(), 0)\nif rank == 0: dist.recv(ones(), 1);",
    ],
)
def test_slow_ranks_and_caught_errors_stop_nothing(four, code):
    assert without_torchs_advice(four.run(f"%%spmd\n{code}").text) == ""
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


@pytest.mark.parametrize("code", ["total(); 1 / (rank - 1);", "total(); 1 / 0"])
def test_an_error_that_leaves_nobody_waiting_heals_nothing(four, code):
    assert "heal" not in four.fail(f"%spmd {code}").error
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


@pytest.mark.parametrize("code", ["\nif rank != 1: total()", " ranks=0,2-3\ntotal()"])
def test_waiting_for_a_rank_that_has_finished_or_was_left_out(four, code):
    cell = four.fail(f"%%spmd{code}")
    assert re.match(rf"\[0,2-3\] {waited_in('all_reduce')}, which rank 1 ", cell.error)
    assert cell.error_name == "CellError"
    assert works(four)


def test_a_collective_left_unmatched_at_the_end_fails_that_cell(four):
    cell = four.fail("%spmd if rank != 1: dist.all_reduce(ones(), async_op=True);")
    assert cell.error.startswith("[0,2-3] started all_reduce, which rank 1 never called\n")
    assert works(four)


@on_gloo
def test_a_thread_that_communicates_after_its_cell_is_left_alone(four, gate, tmp_path):
    four.run(f"""
        %%spmd
        import torch.distributed.checkpoint as dcp
        class SlowWriter(dcp.FileSystemWriter):
            def write_data(self, *arguments):
                if rank == 2:
                    {gate.wait}
                return super().write_data(*arguments)
        saving = dcp.async_save({{"x": ones(3)}}, storage_writer=SlowWriter("{tmp_path}/c"))
        time.sleep(0.5)
    """)
    gate.open()
    assert four.run("%spmd saving.result();").text == ""
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


@pytest.mark.parametrize(
    "limit",
    [
        "dist.init_process_group(timeout=short, **bound)",
        "dist.init_process_group(**bound); dist.distributed_c10d._set_pg_timeout(short)",
    ],
)
def test_a_timeout_is_a_failure_and_is_healed(bare, gate, limit):
    bare.run(f"%spmd import datetime; short = datetime.timedelta(seconds=3); {limit}")
    cell = bare.start(f"%%spmd\nif rank == 1:\n    {gate.wait}\ntotal()")
    cell.until(lambda cell: "released" in cell.states)
    gate.open()
    assert "for rank 1, past the group's timeout of 3 s" in cell.finish().error
    assert works(bare)
    error = bare.fail("%spmd dist.recv(ones(), (rank + 1) % 4)").error
    assert "past the group's timeout of 3 s" in error


def test_collectives_of_different_kinds_are_released(four):
    for _ in range(2):  # the second time, with the first one's still on torch's record
        cell = four.fail("%spmd dist.barrier() if rank == 1 else total()")
        assert "whose all_reduce met the barrier of rank 1" in cell.error
        assert "whose barrier met the all_reduce of ranks 0,2-3" in cell.error
        assert works(four)


def test_different_collectives_in_different_groups_are_not(four):
    four.run("%spmd pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]")
    code = "if rank % 2: __import__('threading').Event().wait(2)\n"
    cell = four.run(f"%%spmd\n{code}total(pair) if rank < 2 else dist.barrier(pair);")
    assert without_torchs_advice(cell.text) == ""


def test_released_ranks_can_be_debugged_after_the_healing(four):
    four.fail("%%spmd\nassert rank != 1\ntotal()")
    assert four.run("%debug_rank", typed=["q"]).prompts[0]["prompt"] == "(rank 1) ipdb> "
    assert "tensor([" in four.run("%debug_rank 2", typed=["p value", "q"]).text
    assert works(four)


def test_a_quiet_cell_shows_its_stacks_and_is_not_stopped(four, gate):
    cell = four.start(f"%%spmd\nif rank == 2:\n    {gate.wait}\ntotal()")
    cell.until(lambda cell: cell.snapshots and cell.snapshots[-1]["notes"])
    (note,) = cell.snapshots[-1]["notes"]
    assert re.search(r"(?s)\[0-1,3\]\n.*(in all_reduce|item\(\))\n    waiting for rank 2\n", note)
    assert f"[2] the odd one out\n    cell {cell.number}, line 2: while not" in note
    gate.open()
    assert cell.finish().text == "[0-3] 10.0"


def test_groups_that_ranks_make_in_different_orders(four):
    error = four.fail(
        "%%spmd\nif rank < 2: dist.new_group([0, 1])\ndist.new_group([0, 1, 2, 3])"
    ).error
    assert "Every rank has to call new_group for every group, in the same order" in error
    assert four.by_rank("total(), total(dist.new_group([0, 1, 2, 3]))") == [(10, 10)] * 4
