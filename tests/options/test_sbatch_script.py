"""Job scripts as people write them."""

# ruff: noqa: E501

import shlex
import textwrap

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.notebook.parsing.words import split_script_line
from jupyter_spmd.options.sbatch_script.adopt import read_request

USUAL = r"""#!/bin/bash
#SBATCH --job-name=llm          # what squeue shows
#SBATCH -N 2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:4
#SBATCH -c32 --mem 200G
##SBATCH --partition=debug
#SBATCH -p gpu
#SBATCH --time=1-00:00:00
#SBATCH -o logs/%x-%j.out
#SBATCH --exclusive

set -euo pipefail
module purge; module load cuda/12.4   # it's needed
source ~/miniconda3/etc/profile.d/conda.sh
conda activate train
#SBATCH --qos=late

nodes=( $( scontrol show hostnames "$SLURM_JOB_NODELIST" ) )
head_node=${nodes[0]}
export MASTER_ADDR=$(srun --nodes=1 --ntasks=1 -w "$head_node" hostname --ip-address)
export MASTER_PORT=29500
export NCCL_DEBUG=WARN
LR=3e-4
OUT=$SCRATCH/run-$(date +%F)
echo "Starting on $head_node"

srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=$SLURM_GPUS_ON_NODE \
    --rdzv_id $RANDOM --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT \
    train.py --lr $LR --out "$OUT" --name 'two words' 2>&1 | tee log.txt
echo done
"""


@pytest.fixture
def adopt(tmp_path):
    def adopt(script, **options):
        (file := tmp_path / "train.sbatch").write_bytes(script.encode())
        said = []
        request = read_request({"from_": file, **options}, said.append)
        return dict(request.typed), "\n".join(said).replace(f"{tmp_path}/", "")

    return adopt


def test_the_usual_script(adopt):
    typed, said = adopt(USUAL)
    assert said.splitlines() == [
        "From train.sbatch:",
        "  Took     nodes=2 gpus=a100:4 cpus=8 time=1-00:00:00 partition=gpu mem=200G "
        "sbatch=--exclusive python=python3",
        "  Set-up   module purge",
        "           module load cuda/12.4",
        "           source ~/miniconda3/etc/profile.d/conda.sh",
        "           conda activate train",
        "           export NCCL_DEBUG=WARN",
        "           LR=3e-4",
        "           OUT=$SCRATCH/run-$(date +%F)",
        "           export OUT",
        "  Left out --job-name=llm -o logs/%x-%j.out, as this is no batch job",
        "           line 13, as the job's own script handles errors and signals",
        "           line 17, which sbatch ignores too",
        "           lines 19-22, as each rank is told where to meet the others",
        "           line 26, as it only prints",
        "           lines 28-30, the launcher",
        "           line 31, after the launcher",
        "  Run it   %spmd_run train.py --lr 3e-4 --out ${OUT} --name 'two words'",
    ]
    line = split_script_line(said.rpartition("%spmd_run")[2], {}, "spmd_run")
    assert line.arguments == ("--lr", "3e-4", "--out", "${OUT}", "--name", "two words")
    assert adopt("\ufeff" + USUAL.replace("\n", "\r\n")) == (typed, said)


def test_the_line_wins(adopt):
    typed, said = adopt(USUAL, nodes=1, time="10m", partition="", sbatch="-x n1", setup="cd run")
    assert (typed["nodes"], typed["time"], typed["sbatch"]) == ("1", "10m", "--exclusive -x n1")
    assert "partition" not in typed
    assert typed["setup"].endswith("export OUT\ncd run")
    assert "nodes=2 time=1-00:00:00 partition=gpu, for the line's options" in said
    assert adopt(USUAL, job=7)[0].keys() == {"job", "python", "setup"}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--nodes 2 --ntasks-per-node 4 --gpus-per-node=4 -c 6", "nodes=2 gpus=4 cpus=6"),
        ("-N2 -n8 --gpus-per-task=1", "nodes=2 gpus=4"),
        ("--ntasks=8 --ntasks-per-node=4 -G h100:8", "nodes=2 gpus=h100:4"),
        ("--nodes=2-4 --gres=nvme:1,gpu --cpus-per-gpu=5", "nodes=2 gpus=1 cpus=5 sbatch=--gres=nvme:1"),
        ("--ntasks-per-node=2 --gres gpu:4", "gpus=4 procs=2"),
        ("-n 3 --part=cpu -t 0 -D /work", "procs=3 time=unlimited partition=cpu cwd=/work"),
        ('-C "a100|h100" --mail-type END --mem-per-cpu 4G', "constraint='a100|h100' sbatch='--mem-per-cpu 4G'"),
    ],
)  # fmt: skip
def test_headers(adopt, flags, options):
    assert adopt(f"#SBATCH {flags}")[0] == dict(w.split("=", 1) for w in shlex.split(options))


@pytest.mark.parametrize(
    ("body", "run", "options"),
    [
        ("python -m torch.distributed.run --nproc-per-node 2 -m pkg.train -x", "-m pkg.train -x", {"procs": "2"}),
        ("python prepare.py\nA=1 srun -l /env/bin/python -u t.py", "env.A=1 t.py", {"python": "/env/bin/python"}),
        ("python train.py\npython eval.py", "train.py", {}),
        ("for s in 1 2; do\n  python fit.py\ndone\npython plot.py", "fit.py", {}),
        ("srun -n1 python get.py\ncd run\nsrun torchrun t.py", "t.py", {"setup": "cd run"}),
        ("tune run --nproc_per_node 4 full\npython plot.py", "FILE ARGS, with the Python script that its launcher starts", {}),
        ('C="torchrun t.py"\nif [ "$R" ]; then C="$C -r"; fi\neval $C', "t.py", {"setup": 'C="torchrun t.py"\nif [ "$R" ]; then C="$C -r"; fi'}),
        ('go() { torchrun t.py "$@"; }\ncd run\ngo', "t.py", {"setup": 'go() { torchrun t.py "$@"; }\ncd run'}),
        ("export MASTER_PORT=1 NCCL_DEBUG=INFO\nsrun bash <<END\ntorchrun t.py\nEND", "t.py", {"setup": "export MASTER_PORT=1 NCCL_DEBUG=INFO"}),
        ('srun shifter bash -c "cd /w && $PROFILER python t.py"', "t.py", {"wrap": "shifter", "python": "python3"}),
        ("cd run && python t.py > log &\nwait", "t.py", {"setup": "cd run"}),
        ("srun bash -c 'torchrun --node_rank $SLURM_NODEID t.py --r $SLURM_PROCID'", "t.py --r ${SLURM_PROCID}", {}),
        ('L="accelerate launch \\\n --main_process_ip $MASTER_ADDR"\nA=(--x 1)\nC="$L t.py ${A[@]}"\nsrun $C', "t.py --x 1", None),
        ("srun --container-image x.sqsh --environment=pt --mpi=pmix python t.py", "t.py", {"container": "x.sqsh", "srun": "--environment=pt", "python": "python3"}),
        ("srun apptainer exec --nv x.sif torchrun t.py ${LR:-0.1}", "t.py 0.1", {"wrap": "apptainer exec --nv x.sif", "python": "python3"}),
        ("for lr in 1 2; do\n  srun python t.py $lr\ndone", "t.py ${lr}", {}),
        ("cat >c.yaml <<END\nit's: python x.py\nEND\ntorchrun t.py", "t.py", {"setup": "cat >c.yaml <<END\nit's: python x.py\nEND"}),
        ("if [ -d x ]; then\n  case $A in a) cd x ;; esac\nfi\nsrun ./train.sh", "FILE ARGS, with the Python script that its launcher starts", {"setup": "if [ -d x ]; then\n  case $A in a) cd x ;; esac\nfi"}),
        ("cd $SLURM_SUBMIT_DIR\npython -m pip install x\npython t.py", "t.py", {"setup": "export SLURM_SUBMIT_DIR=$PWD\ncd $SLURM_SUBMIT_DIR\npython -m pip install x"}),
    ],
)  # fmt: skip
def test_launchers(adopt, body, run, options):
    typed, said = adopt(f"#SBATCH --gres=gpu:4\n{body}")
    assert f"  Run it   %spmd_run {run}" in said.splitlines()
    assert (
        typed == {"gpus": "4", **options} if options is not None else "srun" not in typed["setup"]
    )


def test_what_the_run_line_lacks_is_said(adopt):
    typed, said = adopt(
        "source activate $1\nif true; then\nsrun --chdir=/p deepspeed --num_gpus 2 t.py\nfi"
    )
    assert typed["procs"] == "2"
    assert [line.strip() for line in said.splitlines()[-4:]] == [
        "That lacks deepspeed's own flags.",
        "That lacks srun's --chdir.",
        "That lacks the rest of the block or function that it stands in.",
        "Warning  $1 is an argument of the script, and is empty here.",
    ]


def test_all_that_is_wrong_comes_at_once_with_the_line_to_write(adopt):
    script = """\
        #SBATCH --nodes=2 --gpus=3
        #SBATCH --account=<your account> --time=$LIMIT -p gpu
        #SBATCH hetjob
        module load cuda
        srun python t.py"""
    with pytest.raises(SpmdError) as refusal:
        adopt(textwrap.dedent(script), host="lab", env={"TOKEN": "secret"})
    said = str(refusal.value)
    assert said.count("\n- ") == 4
    line = (
        "nodes=2 gpus=... time=... partition=gpu account=... python=python3 host=lab env.TOKEN=..."
    )
    assert f"\n%%allocate {line}\nmodule load cuda\n" in said
    assert said.endswith("%spmd_run t.py")
    mended = textwrap.dedent(script).replace("#SBATCH hetjob", "")
    assert adopt(mended, gpus=2, account="a", time="1h")[0]["gpus"] == "2"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("#!/bin/tcsh\nsetenv A 1", "written for tcsh"),
        ("#PBS -l nodes=2", "another scheduler"),
        ("true\necho 'a", "line 2: what begins there is never closed by '"),
        ("\n", "is empty"),
        ("x" * 200_000, "at most 100,000 characters"),
    ],
    ids=range(5),
)
def test_what_is_no_job_script(adopt, script, reason):
    with pytest.raises(SpmdError, match=reason):
        adopt(script)


def test_nothing_is_run_here(adopt, tmp_path):
    adopt(f"#SBATCH -N 1\nA=$(touch {tmp_path}/ran)\n`touch {tmp_path}/ran`\npython t.py $A")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(SpmdError, match="has to be on the notebook's machine"):
        read_request({"from": tmp_path / "absent"}, print)


def test_lines_under_the_cell_magic():
    request = read_request({"setup": "\nmodule load x\n  #SBATCH -N 3\n", "gpus": 2}, print)
    assert (request.nodes, request.gpus.count, request.setup) == (3, 2, "module load x")
