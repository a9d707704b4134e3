"""What cells define, in processes that multiprocessing starts. DataLoaders are in frameworks/."""

import pytest

DEFINITIONS = """
    %%spmd
    import abc, collections, dataclasses, enum, functools, multiprocessing as mp, threading
    import xml.dom.minidom
    from concurrent.futures import ProcessPoolExecutor

    Pair = collections.namedtuple("Pair", "left right")
    Side = enum.Enum("Side", "LEFT RIGHT")
    offset, table = 100, None

    @functools.cache
    def triangle(n):
        return n and n + triangle(n - 1)

    class Base(abc.ABC):
        @abc.abstractmethod
        def value(self):
            return offset

    @dataclasses.dataclass
    class Item(Base):
        n: int

        @property
        def value(self):
            return super().value() + triangle(self.n)

    def work(item):
        assert xml.dom.minidom.Node
        return Pair(Item(item.value), Side.RIGHT)

    def fill():
        global table
        table = "filled"
"""


@pytest.fixture
def one(each_python):
    each_python.run(DEFINITIONS)
    return each_python


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_runs_what_cells_define(one, method):
    one.run(f"%spmd pool = ProcessPoolExecutor(1, mp.get_context('{method}'), fill)")
    # A dataclass equals only its own class, so the worker has not sent back a copy of that.
    assert one.by_rank("pool.submit(work, Item(3)).result() == (Item(106), Side.RIGHT)") == [True]
    assert one.by_rank("pool.submit(lambda: table).result(), table") == [("filled", None)]
    one.run("%%spmd\ndef triangle(n):\n    return -1")
    assert one.by_rank("pool.submit(work, Item(3)).result().left.n") == [99]
    one.run("%%spmd\ndef broken():\n    return 1 / 0  # as typed")
    assert "return 1 / 0  # as typed" in one.fail("%spmd pool.submit(broken).result()").error
    one.run("%spmd pool.shutdown()")


def test_a_global_that_cannot_travel_is_named_and_fork_needs_none_to(one):
    one.run("%%spmd\nlock = threading.Lock()\ndef locked():\n    return lock.locked()")
    error = one.fail("%spmd mp.get_context('spawn').Process(target=locked).start()").error
    assert "`locked` uses the global `lock`, which cannot be sent to a spawned process" in error
    one.run("%spmd bystander = mp.get_context('spawn').Pool(1)")
    one.run("%%spmd\nwith mp.get_context('fork').Pool(1) as pool:\n    held = pool.apply(locked)")
    assert one.by_rank("held") == [False]
    one.run("%spmd bystander.terminate()")


def test_a_worker_imports_from_the_folder_that_the_rank_has_moved_to(one, tmp_path):
    (tmp_path / "beside.py").write_text("value = 7")
    (tmp_path / "jupyter_spmd.py").write_text("raise ImportError('not the one that was shipped')")
    one.run(f"""
        %%spmd
        %cd -q {tmp_path}
        import beside
        with ProcessPoolExecutor(1, mp.get_context("spawn")) as pool:
            found = pool.submit(lambda: beside.value).result()
    """)
    assert one.by_rank("found") == [7]


def test_a_pools_initializer_hands_over_what_only_a_start_can(one):
    one.run("""
        %%spmd
        counter = mp.get_context("spawn").Value("i", 40)

        def adopt(shared):
            global counter
            counter = shared

        def count():
            counter.value += 2

        with mp.get_context("spawn").Pool(1, adopt, [counter]) as pool:
            pool.apply(count)
    """)
    assert one.by_rank("counter.value") == [42]
