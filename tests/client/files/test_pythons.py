"""The nodes' half on each Python that it supports."""

from .servers import SERVE, forward, get
from .trees import read, write


def test_a_round_trip(each_python, tmp_path):
    write(tmp_path, {"code/a.py": "A"})
    each_python.run(f"%spmd_sync {tmp_path}/code\n%spmd_fetch code/*.py {tmp_path}/back")
    assert read(tmp_path / "back") == {"a.py": "A"}
    each_python.run(f"{SERVE}\nport = serve().server_address[1]")
    assert get(forward(each_python, each_python.by_rank("port")[0])) == "rank 0"
