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
    SLURM_CONF* | SLURM_JWT | SLURM_WORKING_CLUSTER | SLURM_JOB*) ;;
    SLURM_* | SRUN_* | PMIX_* | PMI_*) unset "$name" ;;
esac; done
export SLURM_JOB_NODELIST=node1,node2 SLURM_JOB_NUM_NODES=2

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
    "$python" "$bundle" node "$folder" "$node" && exit
    status=$?
    problem=$("$python" "$bundle" check) ||
        fail "${problem:-$python does not run. Pass python=...}"
    fail "the agent ended with status $status."
'
printf '%s\n' node1 node2 >"$spmd_folder/nodes"
srun --jobid=4711 --job-name=spmd-id --overlap --nodelist=node1,node2 \
    --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=16 --gpus-per-node=4 \
    --export=ALL --kill-on-bad-exit=0 --wait=0 \
    sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder"

# srun --clusters=west --jobid=4711 --job-name=spmd-id --overlap --nodelist=node1 --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=16 --gpus-per-node=4 --export=ALL --input=none --immediate=60 bash -l /state/allocations/id/job.sh
