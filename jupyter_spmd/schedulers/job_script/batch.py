"""Writing a batch job's script and the command that queues it. Pure functions."""

from __future__ import annotations

from ...options.batch_request import REQUEUE_AHEAD_S, BatchRequest
from ...protocol import batch_records, records
from ...protocol.batch_records import Launcher
from . import allocation, node
from .allocation import LONGEST_SLEEP_S, Plan

_ENTRY = '"$python" "$bundle/jupyter_spmd/remote/batch"'
_TRAPS = "trap 'spmd_end $?' EXIT; trap 'exit 143' TERM"


def program(launcher: Launcher) -> node.Program:
    return node.Program(f"{_ENTRY} check {launcher.value}", f'exec {_ENTRY} task "$folder" "$node"')


def sbatch_command(plan: Plan, batch: BatchRequest) -> list[str]:
    requeue = "--requeue" if batch.requeue else "--no-requeue"
    return allocation.sbatch_command(plan, (requeue, "--open-mode=append"))


def job_script(plan: Plan, batch: BatchRequest) -> str:
    sections = (
        allocation.opening(plan) + _settings(batch),
        _WATCH,
        _END,
        _START,
        allocation.working_folder(plan),
        allocation.setup(plan)
        + (
            f"set +eu\n{_TRAPS}  # the set-up may have changed these\n"
            if plan.request.setup
            else ""
        ),
        _tasks(plan, batch),
    )
    return "\n".join(filter(None, sections))


def _settings(batch: BatchRequest) -> str:
    return f"""\
spmd_restarts=${{SLURM_RESTART_COUNT:-0}} spmd_most={batch.requeue} spmd_warn={batch.warn}
spmd_say() {{ echo "jupyter_spmd: $1"; }}
{allocation.ASKING_SLURM}
spmd_requeue() {{
    ((spmd_restarts < spmd_most)) && spmd_say "$1, so it goes back to the queue." &&
        spmd_slurm scontrol requeue "$SLURM_JOB_ID"
}}
"""


# sbatch's --signal can come a minute early, and would kill a login shell that is still starting.
_WATCH = f"""\
# Warns the script before the time limit, and requeues the job if it runs on.
spmd_watch() {{
    trap 'kill $! 2>/dev/null; exit' TERM
    local start end lead warned= pause
    while :; do
        read -r start end < <(spmd_ask StartTime,EndTime)
        if [[ $start$end =~ ^[0-9]+$ ]]; then
            lead=$((spmd_warn < (end - start) / 2 ? spmd_warn : (end - start) / 2))
            [ -z "$warned" ] || lead={REQUEUE_AHEAD_S}
            pause=$((end - lead - $(date +%s)))
        else
            pause=$((${{#start}} ? {LONGEST_SLEEP_S} : 10))  # no limit, or no answer
        fi
        if ((pause > 0)); then
            sleep $((pause < {LONGEST_SLEEP_S} ? pause : {LONGEST_SLEEP_S})) & wait $!
        elif [ -z "$warned" ]; then
            spmd_say "$lead s are left. A script that handles the warning gets it now."
            spmd_slurm scancel --signal=URG "$SLURM_JOB_ID"  # each task passes it on
            warned=yes
        else
            spmd_requeue "Time is nearly up"
            return
        fi
    done
}}
"""

_END = f"""\
spmd_end() {{
    set +eu; trap - ERR; trap "" TERM
    [ -z "$spmd_watcher" ] || kill "$spmd_watcher" 2>/dev/null
    spmd_settle "$1"
    [ -z "$spmd_srun" ] || wait "$spmd_srun" 2>/dev/null  # the script may be saving its work
    exit $(($1 ? $1 : spmd_unfinished))
}}
spmd_settle() {{
    local state restarts start preempted reason outcome=failed
    read -r state restarts start preempted reason \\
        < <(spmd_ask State,RestartCnt,StartTime,PreemptTime,Reason)
    ls "$spmd_folder/{batch_records.MEETING}" &>/dev/null  # makes NFS notice new files
    [ -e "$spmd_folder/{records.SECRETS}" ] || return  # cancelled from the notebook
    ((restarts <= spmd_restarts)) || return  # it is back in the queue
    [ -n "$state" ] || (($1 != 143)) || return  # it may be
    if [[ $preempted =~ ^[0-9]+$ ]] && ((preempted >= start)); then
        spmd_requeue "It was preempted" && return
        outcome=preempted
    elif [ "${{state:-RUNNING}}" != RUNNING ]; then
        [ "$reason" = TimeLimit ] && outcome=timeout || outcome=cancelled
    elif [ -e "$spmd_folder/{batch_records.HEEDED}" ]; then
        spmd_requeue "The script has stopped after its warning" && return
        outcome=timeout
    elif (($1 == 0)); then
        outcome=completed
    fi
    [ $outcome = completed ] || spmd_unfinished=1
    echo $outcome >"$spmd_folder/{batch_records.OUTCOME}"
    rm -f "$spmd_folder/{records.SECRETS}"
}}
"""

_START = f"""\
{node.IGNORE_WARNINGS}
[ -e "$spmd_folder/{records.SECRETS}" ] ||
    {{ spmd_say "This job has ended or was cancelled. Submit it again."; exit 1; }}
{_TRAPS}
rm -rf "$spmd_folder"/{{{batch_records.MEETING},{records.ERROR_PREFIX}*}}
((spmd_restarts <= spmd_most)) || spmd_fail "It was requeued more than $spmd_most times."
# On the last start, SLURM must not requeue it either.
((spmd_restarts < spmd_most || !spmd_most)) || scontrol update JobId="$SLURM_JOB_ID" Requeue=0
mkdir "$spmd_folder/{batch_records.MEETING}"
echo $((spmd_restarts + 1)) >"$spmd_folder/{batch_records.STARTS}"
spmd_say "Start $((spmd_restarts + 1)) of at most $((spmd_most + 1)), on $SLURM_JOB_NODELIST."
export {batch_records.FOLDER_VARIABLE}=$spmd_folder
"""


def _tasks(plan: Plan, batch: BatchRequest) -> str:
    request = plan.request
    lines = [
        allocation.before_tasks(plan, program(batch.launcher)),
        "spmd_watch & spmd_watcher=$!",
        allocation.launch_with_srun(plan, batch.launcher is Launcher.SRUN, ends_together=True)
        + " &",
        "spmd_srun=$!",
        'wait "$spmd_srun"',
    ]
    if request.container:
        explanation = node.explain_container_failure()
        lines += ['spmd_status=$?; (exit "$spmd_status")', explanation, 'exit "$spmd_status"']
    return "\n".join(lines) + "\n"
