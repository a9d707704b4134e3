"""Swapping a group for another rests on the garbage collector, which differs between Pythons."""


def test_every_holder_is_repointed(each_python):
    each_python.run("""
        %%spmd
        from jupyter_spmd.remote.engine.recovery.swap_references import replace_everywhere
        class Holder: pass
        pairs, holder = [(object(), "new")], Holder()
        holder.direct = alone = pairs[0][0]
        single, nested = (alone,), {"a": [(1, (alone,))]}
        enclosed = (lambda held: lambda: held)(alone)
        replace_everywhere(pairs, [globals()])
    """)
    found = each_python.by_rank("alone, holder.direct, single[0], nested['a'][0][1][0], enclosed()")
    assert found == [("new",) * 5]


def test_a_collection_at_any_moment_hides_no_holder(each_python):
    each_python.run("""
        %%spmd
        import gc
        from jupyter_spmd.remote.engine.recovery.swap_references import replace_everywhere
        usual, found = gc.get_threshold(), set()
        for threshold in range(1, 60, 4):
            gc.collect()
            gc.set_threshold(threshold)
            pairs = [(object(), "new")]
            single = (pairs[0][0],)
            replace_everywhere(pairs, [globals()])
            found.add(str(single[0]))
        gc.set_threshold(*usual)
    """)
    assert each_python.by_rank("found, gc.isenabled()") == [({"new"}, True)]
