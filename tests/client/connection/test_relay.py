"""Sites that allow no TCP connection to the nodes."""

from contextlib import contextmanager

from ...harness.waiting import eventually

ALL_REDUCE = """
    %%spmd
    import torch, torch.distributed as dist
    dist.init_process_group()
    total = torch.ones(1)
    dist.all_reduce(total)
    data = bytes(range(256)) * 20_000 + b"\\r\\n\\x03\\x04~."
    total.item()
"""


def relays(cluster):
    return cluster.shell("squeue --steps --noheader --format=%j").split().count("spmd-relay")


@contextmanager
def no_tcp_from_login_to_the_nodes(cluster):
    """But to slurmd's port, and replies to srun's."""
    rule = "oifname eth0 tcp dport != 6818 tcp flags == syn reject with tcp reset"
    chain = f"chain out {{ type filter hook output priority 0; {rule}; }};"
    cluster.as_root("login", f"/usr/sbin/nft 'table inet site {{ {chain} }}'")
    try:
        yield
    finally:
        cluster.as_root("login", "/usr/sbin/nft delete table inet site")


def test_with_forwarding_forbidden_everything_goes_through_srun(open_notebook, allocate, cluster):
    notebook, line = open_notebook(), f"{allocate('testbed-hardened', torch=True)} nodes=2 gpus=2"
    assert "Link     through srun" in notebook.run(line).text
    cluster.shell(f"scancel --signal=USR1 {cluster.jobs()[0]}")
    assert relays(cluster) == 1
    assert notebook.run(ALL_REDUCE).text == "[0-3] 4.0"
    notebook.run("%spmd_pull data rank=3")
    assert notebook.value('data == bytes(range(256)) * 20_000 + b"\\r\\n\\x03\\x04~."')

    cell = notebook.start("%spmd print('in'); __import__('time').sleep(999)")
    cell.until(lambda cell: cell.live == "[0-3] in")
    notebook.interrupt()
    assert cell.finish().error_name == "CellInterrupted"

    notebook.kill()
    eventually(lambda: relays(cluster) == 0)
    eventually(lambda: "cat" not in cluster.user_processes())
    restarted = open_notebook()
    assert "variables were kept" in restarted.run(line).text
    assert restarted.by_rank("total.item()") == [4.0] * 4
    restarted.run("%deallocate")
    eventually(cluster.is_clean)


def test_a_firewall_between_login_and_nodes(notebook, allocate, cluster):
    with no_tcp_from_login_to_the_nodes(cluster):
        notebook.run(allocate())
        assert (relays(cluster), notebook.by_rank("rank")) == (1, [0])
