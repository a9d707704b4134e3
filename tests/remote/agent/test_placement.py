"""Which GPUs ranks are given. The count of GPUs is a stand-in; tests/gpu uses torch's own."""

import pytest

from jupyter_spmd.protocol.records import Record
from jupyter_spmd.remote.agent.placement import cpu_share, plan_gpus
from jupyter_spmd.remote.messages.node import Warm


@pytest.mark.parametrize(
    ("local", "gpus", "procs", "found", "inherited", "pins", "visible"),
    [
        (False, 4, 4, 4, "0,1,2,3", [0, 1, 2, 3], None),
        (False, 2, 4, 2, "2,3", [0, 1, 0, 1], None),
        (True, 2, 2, 4, None, [0, 1], "2,3"),
        (True, 2, 2, 4, "7,6,5,4", [0, 1], "5,4"),
        (True, 2, 2, 3, None, [None, None], ""),
        (True, 0, 1, 8, None, [None], ""),
    ],
)
def test_the_second_of_two_nodes(local, gpus, procs, found, inherited, pins, visible):
    record = Record("id", "owner", local, 2, gpus, procs, None, 1, {})
    plan = plan_gpus(record, 1, Warm("2.13.0", True, found), inherited)
    assert (list(map(plan.gpu_of, range(procs))), plan.visible) == (pins, visible)


def test_cpus_are_divided_unless_there_are_too_few():
    assert [cpu_share(range(5), index, 2) for index in range(2)] == [(0, 1), (2, 3)]
    assert cpu_share([0, 1], 2, 3) == (0, 1)
