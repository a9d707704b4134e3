"""Writing the job script and the command that runs it. Pure functions."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from shlex import quote

from ...options import values
from ...options.request import Request
from ...protocol import records
from ...protocol.expansion import shell_word
from . import node

JOB_NAME_PREFIX = "spmd-"
LONGEST_SLEEP_S = 600  # between looks at the time limit, which may be changed while the job runs
_STEP_PATIENCE_S = 60

# It goes before the set-up, which may take SLURM off the PATH.
ASKING_SLURM = """\
spmd_path=$PATH spmd_conf=${SLURM_CONF-}
spmd_slurm() (unset "${!SQUEUE_@}" "${!SCANCEL_@}" SLURM_CLUSTERS; PATH=$spmd_path; "$@")
spmd_ask() {
    SLURM_TIME_FORMAT=%s spmd_slurm squeue --noheader --all --states=all \\
        --jobs="$SLURM_JOB_ID" --Format="$1" 2>/dev/null | tail -n 1
}"""
_WATCH = f"""\
# Tells the hub when the job will end, as there may be no squeue where that runs.
spmd_watch() {{
    set +eu; trap 'kill $! 2>/dev/null; exit' TERM
    while :; do
        read -r start end < <(spmd_ask StartTime,EndTime)
        [ -z "$end" ] || echo "$start $end" >"$spmd_folder/{records.DEADLINE}"
        [[ $end =~ ^[0-9]+$ ]] && pause=$(((end - $(date +%s)) / 2)) || pause={LONGEST_SLEEP_S}
        sleep $((pause < 30 ? 30 : pause < {LONGEST_SLEEP_S} ? pause : {LONGEST_SLEEP_S})) & wait $!
    done
}}
"""


@dataclass(frozen=True)
class Step:
    """The part of a job that the user holds in which the ranks will run."""

    job: str  # as in a record
    nodes: tuple[str, ...]
    cpus: int  # on each node


@dataclass(frozen=True)
class Plan:
    request: Request
    id: str
    local: bool
    folder: str
    bundle: str
    notebook_python: str
    notebook_cwd: str
    step: Step | None = None
    host: int | None = None  # its number among plain hosts, each of which runs a script of its own

    @property
    def has_slurm(self) -> bool:
        return not self.local and self.host is None


def start_in_background(command: list[str], folder: str) -> str:
    """Bash that starts it in a process group of its own, and prints its process id."""
    log = quote(f"{folder}/{records.LOG}")
    return f"set -m; nohup {shlex.join(command)} </dev/null >>{log} 2>&1 & echo $!"


def sbatch_command(
    plan: Plan, on_failure: Sequence[str] = ("--no-requeue", "--no-kill")
) -> list[str]:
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
        *on_failure,
        f"--nodes={request.nodes}",
        f"--ntasks-per-node={request.ranks_per_node}",
        *(f"--{flag}={value}" for flag, value in asked_for.items() if value),
        *(_without_gpus(request.sbatch) if request.gpus.count else request.sbatch),
        f"{plan.folder}/{records.SCRIPT}",
    ]


def _without_gpus(flags: Sequence[str]) -> Iterator[str]:
    """From SLURM 26.05, --gres may not name GPUs beside --gpus-per-node."""
    words = iter(flags)
    for word in words:
        if word.partition("=")[0] != "--gres":
            yield word
            continue
        resources = (word.partition("=")[2] or next(words, "")).split(",")
        if others := [each for each in resources if each.partition(":")[0] != "gpu"]:
            yield f"--gres={','.join(others)}"


def step_command(plan: Plan) -> list[str]:
    """What runs the job script on the first node of a job that the user holds."""
    assert plan.step is not None
    cluster = plan.step.job.partition(";")[2]
    return [
        "srun",
        *[f"--clusters={cluster}"] * bool(cluster),
        *_step_flags(plan, plan.step, plan.step.nodes[:1]),
        "--cpus-per-task=1",  # SLURM's count of a job's CPUs includes unusable threads
        "--mpi=none",
        "--export=ALL",
        "--input=none",
        f"--immediate={_STEP_PATIENCE_S}",
        *("bash", "-l", f"{plan.folder}/{records.SCRIPT}"),
    ]


def _step_flags(plan: Plan, step: Step, nodes: tuple[str, ...]) -> list[str]:
    gpus = plan.request.gpus
    return [
        f"--jobid={step.job.partition(';')[0]}",
        f"--job-name={JOB_NAME_PREFIX}{plan.id}",
        "--overlap",  # the user's own steps, Jupyter's perhaps, hold the same CPUs
        f"--nodelist={','.join(nodes)}",
        f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}",
        "--ntasks-per-node=1",
        # Left to itself, a task of a job with --gpus-per-task sees only one.
        f"--gpus-per-node={gpus}" if gpus.count else "--gres=none",
    ]


def choose_python(plan: Plan) -> str:
    """Shell that sets `$python`."""
    request = plan.request
    if request.python:
        return f"python={shell_word(request.python)}"
    if request.container:  # an image is chosen for its Python, even if it can see the notebook's
        return "python=python3"
    # A wrapper has it chosen inside.
    fallback = "" if request.wrap else '\n[ -x "$python" ] || python=python3'
    return f"python={quote(plan.notebook_python)}{fallback}"


def job_script(plan: Plan) -> str:
    sections = (_preamble, _leave_outer_step, _helpers, working_folder, setup, _agents)
    return "\n".join(filter(None, (section(plan) for section in sections)))


def opening(plan: Plan) -> str:
    # A login shell, because many sites define `module` only in one.
    return f"""\
{"#!/usr/bin/env bash" if plan.local else "#!/bin/bash -l"}
spmd_folder={quote(plan.folder)}
spmd_bundle={quote(plan.bundle)}
spmd_stage() {{ echo "$1" >"$spmd_folder/{records.STAGE}"; }}
spmd_fail() {{ printf '%s\\n' "$1" >"$spmd_folder/{records.ERROR_PREFIX}script"; exit 1; }}
"""


def _preamble(plan: Plan) -> str:
    # With no scheduler, nothing else would end what the set-up has left in the background.
    leftovers = '; trap "" TERM; kill 0' * (plan.host is not None)
    return f"""{opening(plan)}\
trap 'rm -f "$spmd_folder/{records.SECRETS}"; : >"$spmd_folder/{records.ENDED}"{leftovers}' EXIT
{node.IGNORE_WARNINGS}
"""


def _helpers(plan: Plan) -> str:
    return f"{ASKING_SLURM}\n{_WATCH}" if plan.has_slurm else ""


def _leave_outer_step(plan: Plan) -> str:
    if not plan.step:
        return ""
    names = quote(",".join(plan.step.nodes))
    return f"""\
[ -e "$spmd_folder/{records.SECRETS}" ] || exit  # it was given up while this step was starting
# This script is a step itself, whose shape and CPU binding the next must not inherit.
for name in $(compgen -e); do case $name in
    SLURM_CONF* | SLURM_JWT | SLURM_SACK_* | SLURM_WORKING_CLUSTER | SLURM_JOB*) ;;
    SLURM_* | SRUN_* | PMIX_* | PMI_*) unset "$name" ;;
esac; done
export SLURM_JOB_NODELIST={names} SLURM_JOB_NUM_NODES={plan.request.nodes}
# In a step, SLURM 22.05 gives this the second name.
: "${{SLURM_JOB_CPUS_PER_NODE:=${{SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0:-{plan.step.cpus}}}}}"
"""


def _require_variables(*paths: str | None) -> list[str]:
    """Or `$SCRATCH/run` would quietly mean /run."""
    problem = "is not set in the job. Write the path out."
    return [
        f"[[ ${{{name}+set}} ]] || spmd_fail '${name} {problem}'"
        for name in values.variables(*paths)
    ]


def working_folder(plan: Plan) -> str:
    if not (cwd := plan.request.cwd):
        return f"cd {quote(plan.notebook_cwd)} 2>/dev/null || cd\n"
    if node.is_contained(plan.request):  # it may exist only inside
        enter = f"""\
spmd_cwd={shell_word(cwd)}
cd -- "$spmd_cwd" 2>/dev/null && spmd_cwd=
"""
    else:
        enter = f"""\
cwd={shell_word(cwd)}
cd -- "$cwd" ||
    spmd_fail "The working folder $cwd cannot be entered. Create it, or pass another cwd=."
"""
    return "\n".join([*_require_variables(cwd), enter])


def setup(plan: Plan) -> str:
    if not plan.request.setup:
        return ""
    lines = f"{plan.request.setup}\n\n:"  # or a last `[ -f x ] && . x` would make eval itself fail
    return f"""\
spmd_stage set-up
# The first of these lines to fail ends the job. Files that they source may hold failing commands.
spmd_check() {{
    ((${{#BASH_SOURCE[@]}} > 2)) ||
        spmd_fail "The set-up failed with status $1, at: $2
Correct it and run the cell again."
}}
trap 'spmd_check $? "$BASH_COMMAND"' ERR
eval {quote(lines)}
trap - ERR
"""


def before_tasks(plan: Plan, program: node.Program) -> str:
    request = plan.request
    lines = [
        f'spmd_stage "{records.LAST_STAGE}"',
        *_require_variables(request.python, request.container, *request.mounts, *request.wrap),
        *["cwd=${spmd_cwd:-$PWD}"] * node.is_contained(request),
        choose_python(plan),
        node.definitions(request, program),
    ]
    return "\n".join(lines)


def _agents(plan: Plan) -> str:
    request = plan.request
    lines = [
        before_tasks(plan, node.AGENT),
        _launch_and_wait(plan) if plan.has_slurm else _launch_here(plan),
        *[node.explain_container_failure()] * bool(request.container),
    ]
    return "\n".join(lines) + "\n"


def _launch_here(plan: Plan) -> str:
    request = plan.request
    if plan.host is not None:
        names = (
            f"printf '%s\\n' {shlex.join(host_names(request))} >\"$spmd_folder/{records.NODES}\""
        )
        return f"{names}\n{node.command(request, plan.folder, str(plan.host))}"
    return f"""\
printf 'local%s\\n' {{0..{request.nodes - 1}}} >"$spmd_folder/{records.NODES}"
for node in {{0..{request.nodes - 1}}}; do
    {node.command(request, plan.folder, '"$node"')} &
done
wait"""


def host_names(request: Request) -> tuple[str, ...]:
    return request.hosts or (str(request.host),)


def _launch_and_wait(plan: Plan) -> str:
    return f"""\
spmd_watch & spmd_watcher=$!
export SLURM_OOM_KILL_STEP=0  # or a site's OOMKillStep would end all ranks for one
{launch_with_srun(plan)} &
# After SIGTERM the ranks may be writing a last snapshot, and this script's end would kill them.
spmd_srun=$!; trap : TERM
while wait $spmd_srun; spmd_status=$?; kill -0 $spmd_srun 2>/dev/null; do :; done
kill $spmd_watcher 2>/dev/null || :
(exit $spmd_status)"""


def launch_with_srun(plan: Plan, tasks_are_ranks: bool = False, ends_together: bool = False) -> str:
    request, nodes, nodes_file = plan.request, plan.request.nodes, f'"$spmd_folder/{records.NODES}"'
    per_node = request.ranks_per_node if tasks_are_ranks else 1
    if step := plan.step:
        names = f"printf '%s\\n' {shlex.join(step.nodes)}"
        flags, cpus = (
            _step_flags(plan, step, step.nodes),
            f"$((cpus < {step.cpus} ? cpus : {step.cpus}))",
        )
        shape = [shlex.join(flags[:4]), shlex.join(flags[4:])]
    else:
        names = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
        cpus = "$cpus" if per_node == 1 else f"$((cpus < {per_node} ? 1 : cpus / {per_node}))"
        shape = [f"--nodes={nodes} --ntasks={nodes * per_node} --ntasks-per-node={per_node}"]
    sharing = (
        "One task per node holds all of the job's CPUs there, and divides them among its ranks"
        if per_node == 1
        else "A node's tasks have equal shares of the job's CPUs there"
    )
    rows = [
        *shape,
        f'--cpus-per-task="{cpus}" --export=ALL --kill-on-bad-exit={ends_together:d} --wait=0'
        + " --no-kill" * (not ends_together)
        # A site's default MPI would give all ranks of a node their task's one identity.
        + " --mpi=none" * (not tasks_are_ranks),
        " ".join(node.container_flags(request)),
        shlex.join(request.srun),
        node.command(request, plan.folder),
    ]
    return f"""\
# The set-up may have unloaded SLURM's module.
hash srun scontrol 2>/dev/null ||
    export PATH=$PATH:$spmd_path ${{spmd_conf:+SLURM_CONF="$spmd_conf"}}
{names} >{nodes_file}
# {sharing}.
cpus=$(tr , '\\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun """ + " \\\n    ".join(filter(None, rows))
