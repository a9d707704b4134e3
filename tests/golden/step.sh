#!/bin/bash -l
spmd_folder=/state/allocations/id
spmd_bundle=/state/bundles/a.zip
spmd_stage() { echo "$1" >"$spmd_folder/stage"; }
spmd_fail() { printf '%s\n' "$1" >"$spmd_folder/error-script"; exit 1; }
trap 'rm -f "$spmd_folder/secrets.json"; : >"$spmd_folder/ended"' EXIT
trap "" USR1 USR2

[ -e "$spmd_folder/secrets.json" ] || exit  # it was given up while this step was starting
# This script is a step itself, whose shape and CPU binding the next must not inherit.
for name in $(compgen -e); do case $name in
    SLURM_CONF* | SLURM_JWT | SLURM_SACK_* | SLURM_WORKING_CLUSTER | SLURM_JOB*) ;;
    SLURM_* | SRUN_* | PMIX_* | PMI_*) unset "$name" ;;
esac; done
export SLURM_JOB_NODELIST=node1,node2 SLURM_JOB_NUM_NODES=2
# In a step, SLURM 22.05 gives this the second name.
: "${SLURM_JOB_CPUS_PER_NODE:=${SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0:-16}}"

spmd_path=$PATH spmd_conf=${SLURM_CONF-}
spmd_slurm() (unset "${!SQUEUE_@}" "${!SCANCEL_@}" SLURM_CLUSTERS; PATH=$spmd_path; "$@")
spmd_ask() {
    SLURM_TIME_FORMAT=%s spmd_slurm squeue --noheader --all --states=all \
        --jobs="$SLURM_JOB_ID" --Format="$1" 2>/dev/null | tail -n 1
}
# Tells the hub when the job will end, as there may be no squeue where that runs.
spmd_watch() {
    set +eu; trap 'kill $! 2>/dev/null; exit' TERM
    while :; do
        read -r start end < <(spmd_ask StartTime,EndTime)
        [ -z "$end" ] || echo "$start $end" >"$spmd_folder/deadline"
        [[ $end =~ ^[0-9]+$ ]] && pause=$(((end - $(date +%s)) / 2)) || pause=600
        sleep $((pause < 30 ? 30 : pause < 600 ? pause : 600)) & wait $!
    done
}

cd /work 2>/dev/null || cd

spmd_stage "the start of the ranks"
python=/bin/py
[ -x "$python" ] || python=python3
on_node='
    trap "" USR1 USR2
    python=$1 bundle=$2 folder=$3 node=${4:-$SLURM_NODEID}
    name=$(sed -n "$((node + 1))p" "$folder/nodes")
    fail() { printf "%s\n" "$name: $1" >"$folder/error-$name"; exit 1; }
    command -v "$python" >/dev/null || fail "there is no Python at $python. Pass python=..."
    pass_on() { kill -s "$1" "$2" 2>/dev/null; }
    "$python" "$bundle" node "$folder" "$node" &
    child=$! stopped=
    for signal in URG USR1 USR2; do trap "heard=yes; pass_on $signal $child" $signal; done
    trap "heard=yes stopped=yes; pass_on TERM $child" TERM
    while heard=; wait $child; status=$?; [ -n "$heard" ]; do :; done
    [ $status != 0 ] && [ -z "$stopped" ] || exit $status
    problem=$("$python" "$bundle" check) ||
        fail "${problem:-$python does not run. Pass python=...}"
    fail "the agent ended with status $status."
'
spmd_watch & spmd_watcher=$!
export SLURM_OOM_KILL_STEP=0  # or a site's OOMKillStep would end all ranks for one
# The set-up may have unloaded SLURM's module.
hash srun scontrol 2>/dev/null ||
    export PATH=$PATH:$spmd_path ${spmd_conf:+SLURM_CONF="$spmd_conf"}
printf '%s\n' node1 node2 >"$spmd_folder/nodes"
# One task per node holds all of the job's CPUs there, and divides them among its ranks.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun --jobid=4711 --job-name=spmd-id --overlap --nodelist=node1,node2 \
    --nodes=2 --ntasks=2 --ntasks-per-node=1 --gpus-per-node=4 \
    --cpus-per-task="$((cpus < 16 ? cpus : 16))" --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill --mpi=none \
    sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder" &
# After SIGTERM the ranks may be writing a last snapshot, and this script's end would kill them.
spmd_srun=$!; trap : TERM
while wait $spmd_srun; spmd_status=$?; kill -0 $spmd_srun 2>/dev/null; do :; done
kill $spmd_watcher 2>/dev/null || :
(exit $spmd_status)

# srun --clusters=west --jobid=4711 --job-name=spmd-id --overlap --nodelist=node1 --nodes=1 --ntasks=1 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=1 --mpi=none --export=ALL --input=none --immediate=60 bash -l /state/allocations/id/job.sh
