"""Cells that make and destroy groups can be run again, whatever came before."""

from .test_stuck_ranks import without_torchs_advice


def test_the_same_arguments_keep_the_live_group(four, backend):
    options = f"backend='{backend.name.upper()}', rank=rank, world_size=4, **bound"
    cell = four.run(f"%spmd dist.init_process_group({options})")
    assert (
        cell.text
        == "[0-3] init_process_group: kept the live group, which has these same arguments."
    )
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


def test_other_arguments_get_torchs_error_and_the_way_out(four):
    again = "dist.init_process_group(timeout=__import__('datetime').timedelta(seconds=99), **bound)"
    error = four.fail(f"%spmd {again}").error
    assert "default process group twice! The live group has another timeout. Call" in error
    assert four.by_rank(f"dist.destroy_process_group() or {again} or total()") == [10] * 4


def test_a_rank_fails_before_init_process_group(bare):
    cell = bare.fail("%%spmd\nassert rank != 1\ndist.init_process_group(**bound)")
    waited = (
        f"[0,2-3] waited in init_process_group (cell {cell.number}, line 2), which rank 1 never"
    )
    assert (waited in cell.error, cell.text) == (True, "")
    assert bare.by_rank("dist.init_process_group(**bound) or total()") == [10] * 4


def test_a_rank_fails_inside_init_process_group(bare):
    error = bare.fail(
        "%spmd dist.init_process_group(timeout=5 if rank == 1 else None, **bound)"
    ).error
    assert error.startswith("[1] TypeError")
    assert bare.by_rank("dist.init_process_group(**bound) or total()") == [10] * 4


def test_a_port_of_the_users_own(bare):
    bare.run("%spmd ranks=0 import socket; port = socket.create_server(('', 0)).getsockname()[1]")
    bare.run("%spmd_pull port rank=0")
    init = (
        f"dist.init_process_group(init_method='tcp://127.0.0.1:{bare.value('port')}', rank=rank, "
    )
    init += "world_size=4, **bound)"
    bare.fail(f"%spmd assert rank != 0; {init}")
    bare.fail(f"%spmd {init}; assert rank != 0; total()")
    assert bare.by_rank("total()") == [10] * 4


def test_a_group_that_only_some_ranks_destroyed_goes_on_all(four):
    error = four.fail("%spmd assert rank != 1; dist.destroy_process_group()").error
    assert "Only some ranks had a process group, so it was destroyed" in error
    assert four.by_rank("dist.init_process_group(**bound) or total()") == [10] * 4


def test_a_script_that_destroys_its_group_whatever_happens(bare):
    script = """
        %%spmd
        dist.init_process_group(**bound)
        try:
            assert rank != failing
            print(total())
        finally:
            dist.destroy_process_group()
    """
    bare.run("%spmd failing = 1")
    error = bare.fail(script).error
    assert error.startswith("[1] AssertionError")
    assert error.count("Traceback") == 1
    bare.run("%spmd failing = None")
    assert without_torchs_advice(bare.run(script).text) == "[0-3] 10.0"


LOADER = "torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: {})"


def test_a_forked_worker_leaves_old_groups_alone(four):
    four.run("%spmd import gc, weakref; gc.disable()")
    try:
        four.fail("%spmd assert rank != 1; total()")
        four.run("%spmd total(); dist.destroy_process_group(); dist.init_process_group()")
        # Whether collecting a group crashes is down to chance, so this garbage shows if any was.
        four.run("%spmd cycle = lambda: 0; cycle.own = cycle; left = weakref.ref(cycle); del cycle")
        loader = LOADER.format("(gc.collect(), left() is not None)[1]")
        assert four.by_rank(f"list({loader})") == [[True]] * 4
    finally:
        four.run("%spmd gc.enable()")
    loader = LOADER.format("gc.isenabled()")
    assert four.by_rank(f"list({loader}), gc.isenabled()") == [([True], True)] * 4
