"""Swapping a group for another rests on the garbage collector, which differs between Pythons."""

import pytest


def test_every_holder_is_repointed(each_python):
    each_python.run("""
        %%spmd
        from jupyter_spmd.remote.engine.runtime.swap_references import replace_everywhere
        class Holder: pass
        pairs, holder = [(object(), "new")], Holder()
        holder.direct = alone = pairs[0][0]
        single, nested = (alone,), {"a": [(1, (alone,))]}
        enclosed = (lambda held: lambda: held)(alone)
        replace_everywhere(pairs)
    """)
    found = each_python.by_rank("alone, holder.direct, single[0], nested['a'][0][1][0], enclosed()")
    assert found == [("new",) * 5]


def test_a_collection_at_any_moment_hides_no_holder(each_python):
    each_python.run("""
        %%spmd
        import gc
        from jupyter_spmd.remote.engine.runtime.swap_references import replace_everywhere
        usual, found = gc.get_threshold(), set()
        for threshold in range(1, 60, 4):
            gc.collect()
            gc.set_threshold(threshold)
            pairs = [(object(), "new")]
            single = (pairs[0][0],)
            replace_everywhere(pairs)
            found.add(str(single[0]))
        gc.set_threshold(*usual)
    """)
    assert each_python.by_rank("found, gc.isenabled()") == [({"new"}, True)]


def test_a_holder_that_no_variable_leads_to_is_found_too(each_python):
    each_python.run("""
        %%spmd
        from jupyter_spmd.remote.engine.runtime.swap_references import replace_everywhere
        pairs = [(object(), "new")]
        class Settings: held = {"group": pairs[0][0]}
        bulk = [None] * 5000 + [(pairs[0][0],)]
        replace_everywhere(pairs)
    """)
    assert each_python.by_rank("Settings.held, bulk[-1]") == [({"group": "new"}, ("new",))]


COUNT_PASSES = """
    %%spmd
    import gc
    passes = []
    plain = {name: vars(gc)[name] for name in ("collect", "get_objects", "get_referrers")}
    for name, call in plain.items():
        setattr(gc, name, lambda *given, name=name, call=call: passes.append(name) or call(*given))
"""


@pytest.mark.parametrize("kind", ["DdpScheduled", "FsdpWithTensorParallel"])
def test_a_healing_makes_no_pass_over_the_heap(trainer, kind):
    trainer.run(f"%spmd run = {kind}(); run.train(1); __import__('gc').collect()")
    trainer.run("%spmd data = [[[n] for n in range(500)] for _ in range(500)], [[]] * 10**6")
    trainer.run(COUNT_PASSES)
    try:
        for _ in range(2):
            error = trainer.fail("%spmd Faults.arm(1, 'backward', 2); run.train(99)").error
            assert "were healed" in error
        assert trainer.by_rank("passes") == [[]] * 4
    finally:
        trainer.run("%spmd vars(gc).update(plain)")


def test_a_model_that_only_the_failed_code_had_is_freed_before_the_next_cell(trainer):
    trainer.fail("""
        %%spmd
        import weakref
        def main():
            global watch
            run = Fsdp()
            run.model.cycle, watch = [run], weakref.ref(run.model)
            Faults.arm(1, "loss", 1)
            run.train(1)
        main()
    """)
    assert trainer.by_rank("watch() is None") == [True] * 4


def test_watched_classes_keep_their_signatures(four):
    four.run("%spmd from inspect import signature; from torch import nn, optim")
    classes = "optim.SGD, optim.Optimizer, nn.parallel.DistributedDataParallel"
    found = four.by_rank(f"[list(signature(each).parameters)[0] for each in ({classes})]")
    assert found == [["params", "params", "module"]] * 4
