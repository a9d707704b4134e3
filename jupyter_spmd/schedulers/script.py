"""Writing the job script and the sbatch command. Pure functions."""

from __future__ import annotations

from dataclasses import dataclass
from shlex import quote

from ..protocol import records
from ..protocol.expansion import shell_word
from .request import Request

JOB_NAME_PREFIX = "spmd-"


@dataclass(frozen=True)
class Plan:
    request: Request
    id: str
    local: bool
    folder: str
    bundle: str
    notebook_python: str
    notebook_cwd: str


def sbatch_command(plan: Plan) -> list[str]:
    """Flags and not #SBATCH lines, which a stray SBATCH_* variable would override."""
    request = plan.request
    asked_for = {
        "gpus-per-node": request.gpus if request.gpus.count else None,
        "cpus-per-task": request.cpus,
        "mem": request.mem,
        "time": request.time,
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "constraint": request.constraint,
    }
    return [
        "sbatch",
        "--parsable",
        f"--job-name={JOB_NAME_PREFIX}{plan.id}",
        f"--output={plan.folder.replace('%', '%%')}/{records.LOG}",
        "--no-requeue",
        f"--nodes={request.nodes}",
        f"--ntasks-per-node={request.ranks_per_node}",
        *(f"--{flag}={value}" for flag, value in asked_for.items() if value),
        *request.sbatch,
        f"{plan.folder}/{records.SCRIPT}",
    ]


def choose_python(plan: Plan) -> str:
    """Shell that sets `$python`."""
    if plan.request.python:
        return f"python={shell_word(plan.request.python)}"
    return f'python={quote(plan.notebook_python)}\n[ -x "$python" ] || python=python3'


def job_script(plan: Plan) -> str:
    sections = (_preamble(plan), _working_folder(plan), _setup(plan), _agents(plan))
    return "\n".join(filter(None, sections))


def _preamble(plan: Plan) -> str:
    # A login shell, because many sites define `module` only in one.
    return f"""\
{"#!/usr/bin/env bash" if plan.local else "#!/bin/bash -l"}
spmd_folder={quote(plan.folder)}
spmd_bundle={quote(plan.bundle)}
spmd_stage() {{ echo "$1" >"$spmd_folder/{records.STAGE}"; }}
spmd_fail() {{ printf '%s\\n' "$1" >"$spmd_folder/{records.ERROR_PREFIX}script"; exit 1; }}
trap 'rm -f "$spmd_folder/{records.SECRETS}"; : >"$spmd_folder/{records.ENDED}"' EXIT
"""


def _working_folder(plan: Plan) -> str:
    if not plan.request.cwd:
        return f"cd {quote(plan.notebook_cwd)} 2>/dev/null || cd\n"
    return f"""\
cwd={shell_word(plan.request.cwd)}
cd -- "$cwd" ||
    spmd_fail "The working folder $cwd cannot be entered. Create it, or pass another cwd=."
"""


def _setup(plan: Plan) -> str:
    if not plan.request.setup:
        return ""
    return f"""\
spmd_stage set-up
# The first of these lines to fail ends the job. Files that they source may hold failing commands.
spmd_check() {{
    ((${{#BASH_SOURCE[@]}} > 2)) ||
        spmd_fail "The set-up failed with status $1. Correct it and run the cell again."
}}
trap 'spmd_check $?' ERR
eval {quote(plan.request.setup)}
trap - ERR
"""


def _agents(plan: Plan) -> str:
    # Each node checks its own Python, and says at once if it will not do.
    on_node = f"""\
on_node='
    python=$1 bundle=$2 folder=$3 node=${{4:-$SLURM_NODEID}}
    name=$(sed -n "$((node + 1))p" "$folder/{records.NODES}")
    fail() {{ printf "%s\\n" "$name: $1" >"$folder/{records.ERROR_PREFIX}$name"; exit 1; }}
    command -v "$python" >/dev/null || fail "there is no Python at $python. Pass python=..."
    problem=$("$python" "$bundle" check) ||
        fail "${{problem:-$python does not run. Pass python=...}}"
    "$python" "$bundle" agent "$folder" "$node" || fail "the agent ended with status $?."
'"""
    arguments = 'sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder"'
    nodes, nodes_file = plan.request.nodes, f'"$spmd_folder/{records.NODES}"'
    if plan.local:
        launch = f"""\
printf 'local%s\\n' {{0..{nodes - 1}}} >{nodes_file}
for node in {{0..{nodes - 1}}}; do
    {arguments} "$node" &
done
wait"""
    else:
        launch = f"""\
scontrol show hostnames "$SLURM_JOB_NODELIST" >{nodes_file}
# One task per node holds all of the job's CPUs there, and divides them among its ranks.
cpus=$(tr , '\\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 --cpus-per-task="$cpus" \\
    --export=ALL --kill-on-bad-exit=0 --wait=0 \\
    {arguments}"""
    return f'spmd_stage "the start of the ranks"\n{choose_python(plan)}\n{on_node}\n{launch}\n'
