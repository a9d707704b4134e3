#!/bin/bash -l
spmd_folder=/state/runs/id
spmd_bundle=/state/a.zip
spmd_stage() { echo "$1" >"$spmd_folder/stage"; }
spmd_fail() { printf '%s\n' "$1" >"$spmd_folder/error-script"; exit 1; }
spmd_restarts=${SLURM_RESTART_COUNT:-0} spmd_most=5 spmd_warn=120
spmd_say() { echo "jupyter_spmd: $1"; }
spmd_path=$PATH spmd_conf=${SLURM_CONF-}
spmd_slurm() (unset "${!SQUEUE_@}" "${!SCANCEL_@}" SLURM_CLUSTERS; PATH=$spmd_path; "$@")
spmd_ask() {
    SLURM_TIME_FORMAT=%s spmd_slurm squeue --noheader --all --states=all \
        --jobs="$SLURM_JOB_ID" --Format="$1" 2>/dev/null | tail -n 1
}
spmd_requeue() {
    ((spmd_restarts < spmd_most)) && spmd_say "$1, so it goes back to the queue." &&
        spmd_slurm scontrol requeue "$SLURM_JOB_ID"
}

# Warns the script before the time limit, and requeues the job if it runs on.
spmd_watch() {
    trap 'kill $! 2>/dev/null; exit' TERM
    local start end lead warned= pause
    while :; do
        read -r start end < <(spmd_ask StartTime,EndTime)
        if [[ $start$end =~ ^[0-9]+$ ]]; then
            lead=$((spmd_warn < (end - start) / 2 ? spmd_warn : (end - start) / 2))
            [ -z "$warned" ] || lead=10
            pause=$((end - lead - $(date +%s)))
        else
            pause=$((${#start} ? 600 : 10))  # no limit, or no answer
        fi
        if ((pause > 0)); then
            sleep $((pause < 600 ? pause : 600)) & wait $!
        elif [ -z "$warned" ]; then
            spmd_say "$lead s are left. A script that handles the warning gets it now."
            spmd_slurm scancel --signal=URG "$SLURM_JOB_ID"  # each task passes it on
            warned=yes
        else
            spmd_requeue "Time is nearly up"
            return
        fi
    done
}

spmd_end() {
    set +eu; trap - ERR; trap "" TERM
    [ -z "$spmd_watcher" ] || kill "$spmd_watcher" 2>/dev/null
    spmd_settle "$1"
    [ -z "$spmd_srun" ] || wait "$spmd_srun" 2>/dev/null  # the script may be saving its work
    exit $(($1 ? $1 : spmd_unfinished))
}
spmd_settle() {
    local state restarts start preempted reason outcome=failed
    read -r state restarts start preempted reason \
        < <(spmd_ask State,RestartCnt,StartTime,PreemptTime,Reason)
    ls "$spmd_folder/meeting" &>/dev/null  # makes NFS notice new files
    [ -e "$spmd_folder/secrets.json" ] || return  # cancelled from the notebook
    ((restarts <= spmd_restarts)) || return  # it is back in the queue
    [ -n "$state" ] || (($1 != 143)) || return  # it may be
    if [[ $preempted =~ ^[0-9]+$ ]] && ((preempted >= start)); then
        spmd_requeue "It was preempted" && return
        outcome=preempted
    elif [ "${state:-RUNNING}" != RUNNING ]; then
        [ "$reason" = TimeLimit ] && outcome=timeout || outcome=cancelled
    elif [ -e "$spmd_folder/meeting/heeded" ]; then
        spmd_requeue "The script has stopped after its warning" && return
        outcome=timeout
    elif (($1 == 0)); then
        outcome=completed
    fi
    [ $outcome = completed ] || spmd_unfinished=1
    echo $outcome >"$spmd_folder/outcome"
    rm -f "$spmd_folder/secrets.json"
}

trap "" USR1 USR2
[ -e "$spmd_folder/secrets.json" ] ||
    { spmd_say "This job has ended or was cancelled. Submit it again."; exit 1; }
trap 'spmd_end $?' EXIT; trap 'exit 143' TERM
rm -rf "$spmd_folder"/{meeting,error-*}
((spmd_restarts <= spmd_most)) || spmd_fail "It was requeued more than $spmd_most times."
# On the last start, SLURM must not requeue it either.
((spmd_restarts < spmd_most || !spmd_most)) || scontrol update JobId="$SLURM_JOB_ID" Requeue=0
mkdir "$spmd_folder/meeting"
echo $((spmd_restarts + 1)) >"$spmd_folder/starts"
spmd_say "Start $((spmd_restarts + 1)) of at most $((spmd_most + 1)), on $SLURM_JOB_NODELIST."
export SPMD_RUN_DIR=$spmd_folder

[[ ${SCRATCH+set} ]] || spmd_fail '$SCRATCH is not set in the job. Write the path out.'
cwd="${SCRATCH}"/run
cd -- "$cwd" ||
    spmd_fail "The working folder $cwd cannot be entered. Create it, or pass another cwd=."

spmd_stage set-up
# The first of these lines to fail ends the job. Files that they source may hold failing commands.
spmd_check() {
    ((${#BASH_SOURCE[@]} > 2)) ||
        spmd_fail "The set-up failed with status $1, at: $2
Correct it and run the cell again."
}
trap 'spmd_check $? "$BASH_COMMAND"' ERR
eval 'module load cuda
export A='"'"'it is'"'"'

:'
trap - ERR
set +eu
trap 'spmd_end $?' EXIT; trap 'exit 143' TERM  # the set-up may have changed these

spmd_stage "the start of the ranks"
python=/bin/py
[ -x "$python" ] || python=python3
on_node='
    trap "" USR1 USR2
    python=$1 bundle=$2 folder=$3 node=${4:-$SLURM_NODEID}
    name=$(sed -n "$((node + 1))p" "$folder/nodes")
    fail() { printf "%s\n" "$name: $1" >"$folder/error-$name"; exit 1; }
    command -v "$python" >/dev/null || fail "there is no Python at $python. Pass python=..."
    problem=$("$python" "$bundle/jupyter_spmd/remote/batch" check torchrun) ||
        fail "${problem:-$python does not run. Pass python=...}"
    exec "$python" "$bundle/jupyter_spmd/remote/batch" task "$folder" "$node"
'
spmd_watch & spmd_watcher=$!
# The set-up may have unloaded SLURM's module.
hash srun scontrol 2>/dev/null ||
    export PATH=$PATH:$spmd_path ${spmd_conf:+SLURM_CONF="$spmd_conf"}
scontrol show hostnames "$SLURM_JOB_NODELIST" >"$spmd_folder/nodes"
# One task per node holds all of the job's CPUs there, and divides them among its ranks.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 \
    --cpus-per-task="$cpus" --export=ALL --kill-on-bad-exit=1 --wait=0 --mpi=none \
    sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder" &
spmd_srun=$!
wait "$spmd_srun"

# sbatch --parsable --job-name=spmd-id --output=/state/runs/id/job.log --requeue --open-mode=append --nodes=2 --ntasks-per-node=4 --gpus-per-node=h100:4 --time=04:00:00 /state/runs/id/job.sh
