"""Reading the line of a magic that takes a script."""

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.notebook.parsing.words import ScriptLine, split_script_line
from jupyter_spmd.protocol.expansion import expand


def split(line: str) -> ScriptLine:
    return split_script_line(
        line, {"lr": 0.1, "n": 2, "more": ["a b", "$A", 3]}, "spmd_run", ("cold", "dry_run")
    )


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("t.py", ""),
        ("cold wait=false t.py", "cold wait=false"),
        ("--dry-run --time 2h -N2 nodes = 2 t.py", "--dry-run --time 2h -N2 nodes = 2"),
        ("python=/env/bin/python t.py", "python=/env/bin/python"),
        ("setup='module load x' t.py", "setup='module load x'"),
        ("torchrun --standalone --nproc-per-node=4 t.py", "procs=4"),
        ("!torchrun --nnodes 1:1 --nproc_per_node {n} --rdzv_id=$ID t.py", "nodes=1 procs={n}"),
        ("--nproc-per-node gpu t.py", ""),
        ("A=1 python -u -m torch.distributed.run --master-port 1234 t.py", "env.A=1"),
    ],
)
def test_what_follows_the_script_is_the_scripts(line: str, options: str) -> None:
    theirs = ("cold", "-m", "wait=false", "--nnodes", "2,", "3")
    assert split(f"{line} {' '.join(theirs)}") == ScriptLine(options, "t.py", False, theirs)


def test_a_module() -> None:
    assert split("torchrun -m --nnodes=2 a.b -x") == ScriptLine("nodes=2", "a.b", True, ("-x",))


def test_arguments_expand_as_in_a_shell() -> None:
    line = split("""t.py --lr={lr} "$A b" '$A' ~/x '~' "" '{"k": 1}' '>' # a comment""")
    expanded = [expand(word, {"A": "a", "HOME": "/h"}) for word in line.arguments]
    assert expanded == ["--lr=0.1", "a b", "$A", "/h/x", "~", "", '{"k": 1}', ">"]


def test_a_list_gives_several_arguments() -> None:
    expanded = [expand(word, {"A": "a"}) for word in split("t.py {more} '{lr:.1}' {a:1}").arguments]
    assert expanded == ["a b", "$A", "3", "{lr:.1}", "{a:1}"]


def test_torchrun_implies_one_of_what_it_is_not_told() -> None:
    lines = ("t.py", "torchrun t.py", "torchrun --nproc-per-node=gpu t.py")
    assert [split(line).implied for line in lines] == [(), ("nodes", "procs"), ("nodes",)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cold", "needs a script"),
        ("-m", "needs a script"),
        ("torchrun --nnodes=1:4 t.py", "Write nodes=N"),
        ("torchrun --tee 3 t.py", "nothing like torchrun's --tee"),
        (
            "torchrun --nproc_per_node=8 --role rank --run-path --tee 3 -m a.b --x",
            "--role, --run-path, --tee. Write `%spmd_run procs=8 -m a.b ARGS`",
        ),
        ("torchrun --no-python ./t", "runs Python only"),
        ("t.py --lr={lr*2}", "is an expression"),
        ("accelerate launch t.py", "Leave out accelerate"),
        ("python -m torch.distributed.launch t.py", "Leave out torch.distributed.launch"),
        ("t.py 2>&1 | tee log", "No shell"),
    ],
)
def test_refusals_give_the_spelling(line: str, message: str) -> None:
    with pytest.raises(SpmdError, match=message):
        split(line)


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ("$(date +%s)", "date +%s"),
        ("`git rev-parse HEAD`", "git rev-parse HEAD"),
        ("${NAME:-a b}", "echo ${NAME:-a b}"),
        ("$((2 * 3))", "echo $((2 * 3))"),
    ],
)
def test_what_needs_a_shell_is_refused_with_the_lines_to_write(typed, command):
    with pytest.raises(SpmdError) as refusal:
        split(f"t.py --name run-{typed} -x")
    lines = f"[value] = !{command}\n    %spmd_run t.py --name run-{{value}} -x"
    assert str(refusal.value).endswith(lines)
    assert len(split(f"t.py '{typed}' # {typed}").arguments) == 1


def test_a_substitution_in_a_flag_of_torchrun_does_not_hide_the_script():
    with pytest.raises(SpmdError, match=r"--role, --tee\. Write `%spmd_run train\.py`"):
        split("torchrun --role $(hostname -s): --tee 3 train.py")
