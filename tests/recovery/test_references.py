"""Swapping a group for another rests on the garbage collector, which differs between Pythons."""


def test_every_holder_is_repointed(each_python):
    each_python.run("""
        %%spmd
        from jupyter_spmd.remote.recovery.references import replace_everywhere
        class Holder: pass
        pairs, holder = [(object(), "new")], Holder()
        holder.direct = alone = pairs[0][0]
        single, nested = (alone,), {"a": [(1, (alone,))]}
        enclosed = (lambda held: lambda: held)(alone)
        replace_everywhere(pairs, [globals()])
    """)
    found = each_python.by_rank("alone, holder.direct, single[0], nested['a'][0][1][0], enclosed()")
    assert found == [("new",) * 5]
