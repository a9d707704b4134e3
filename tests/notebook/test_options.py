"""%allocate's line, as people type it."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd import SpmdError
from jupyter_spmd.notebook.parsing.magic_options import read_request
from jupyter_spmd.protocol.expansion import expand, literal, shell_word


def read(line):
    return read_request(line, "", {"n": 2, "folder": "my runs"})


@pytest.mark.parametrize(
    "line",
    [
        "gpus=4   nodes=2\ttime=90m mem=64g\r",
        "Nodes=2 GPUS=4 time=1H30M mem=64GB",
        "--nodes=2 --gpus-per-node 4 --time 1:30:00 --mem=64GiB",
        "nodes = 2, gpus = 4, time = 1.5h, mem = 64G",
        "nodes={n} gpus='4' time=\"1 h 30 min\" mem='64 G'  # it's a comment",
        "nnodes=2 gres=gpu:4 time=90 mem=64G nodes=2",
        "nodes=2 gpus=4 time=0-1:30 mem=64G",
        "-N 2 --gres=gpu:4 -t 90 --mem 64GB",
        "-N2 gpus-per-node=4 -t1:30:00 mem=64GB",
        "-N {n} gpus=4 -t '1h 30m' mem=64G",
    ],
)
def test_spellings_of_one_request(line):
    assert read(line) == read("nodes=2 gpus=4 time=01:30:00 mem=64G")


def test_slurms_short_flags():
    assert read('--dry-run -p gpu -A lab -q high -C "a100|h100" -c 8') == read(
        'dry_run partition=gpu account=lab qos=high constraint="a100|h100" cpus=8'
    )


def test_a_container_as_pyxis_users_write_it():
    request = read("--container-image=nvcr.io#nvidia/pytorch:25.01 --container-mounts=/a:/b:ro,/c")
    assert (request.container, request.mounts) == (
        "nvcr.io#nvidia/pytorch:25.01",
        ("/a:/b:ro", "/c"),
    )


def test_set_up_as_it_is_pasted():
    pasted = read_request("", "module\xa0load \\ \r\n  cuda  \r\n\r\n", {})
    assert pasted.setup == "module load \\\n  cuda"


def test_values_stay_values():
    request = read(
        r"""constraint="a100|h100" cwd=~/{folder} ssh_config=C:\Users\me env.A='$x {n}'"""
    )
    assert (request.constraint, request.cwd) == ("a100|h100", "~/my runs")
    assert request.ssh_config == r"C:\Users\me"
    assert expand(request.env["A"], {"x": "no"}) == "$x 2"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nodes", "nodes needs a value"),
        ("nodes=two", "a whole number"),
        ("nodes=2 nodes=3", "given twice"),
        ("nodes={missing}", "names no variable"),
        ("nodes=4096 procs=512", "the limit is 16,384"),
        ("time=soon", "such as 90m"),
        ("time=0", "or unlimited"),
        ("partition=' '", "one line of text"),
        ("nodes=", "a whole number"),
        ("-n 8", "ranks per node, as procs="),
        ("-G 8", "GPUs per node, as gpus="),
        ("--job-name=x", "use name="),
        ("-N", "nodes needs a value"),
        ("-N 2 nodes=3", "given twice"),
        ("-w node1", 'go in sbatch="-w'),
        ("job=last", "a job's id"),
        ("mounts=/a::/b", "FROM:TO"),
        ("wrap='cd /x && apptainer exec x.sif'", "Other commands go in setup="),
        ("partition='gpu", "never closed"),
        ("partition=“gpu”", "typographic quote"),
        ("setup=module load", 'quote the value: setup="... load"'),
        ("sbatch=--nodes=3", "use nodes="),
        ("env.RANK=1", "sets it for each rank"),
        ("env.A-B=1", "letters, digits and underscores"),
        ("name=" + "x" * 300_000, "limited to"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_name_the_cause(line, expected):
    with pytest.raises(SpmdError) as refusal:
        read(line)
    assert expected in str(refusal.value)


@given(st.text(alphabet="nodes=2 '\"\\{}#-,$~.\n", max_size=30))
def test_any_line_is_read_or_refused(line):
    try:
        assert read(line).nodes >= 1
    except SpmdError as error:
        assert str(error)  # noqa: PT017


templates = st.lists(st.sampled_from([*"$~/ '\"`;\\\n*{}a", "$A", "${A}", "$(id)"])).map("".join)


@given(templates)
def test_the_job_script_expands_a_path_as_the_ranks_do(template):
    env = {"A": "x y*", "HOME": "/home/me"}
    script = f"printf %s {shell_word(template)}"
    assert subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True) == expand(
        template, env
    )
    assert expand(literal(template), env) == template
