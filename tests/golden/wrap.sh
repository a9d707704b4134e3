#!/bin/bash -l
spmd_folder=/state/allocations/id
spmd_bundle=/state/bundles/a.zip
spmd_stage() { echo "$1" >"$spmd_folder/stage"; }
spmd_fail() { printf '%s\n' "$1" >"$spmd_folder/error-script"; exit 1; }
trap 'rm -f "$spmd_folder/secrets.json"; : >"$spmd_folder/ended"' EXIT
trap "" USR1 USR2

cd /work 2>/dev/null || cd

spmd_stage "the start of the ranks"
[[ ${SCRATCH+set} ]] || spmd_fail '$SCRATCH is not set in the job. Write the path out.'
cwd=${spmd_cwd:-$PWD}
python=/bin/py
on_node='
    trap "" USR1 USR2
    python=$1 bundle=$2 folder=$3 cwd=$4 node=${5:-$SLURM_NODEID}
    [ -r "$bundle" ] && [ -r "$folder/nodes" ] && [ -w "$folder" ] || exit 79
    name=$(sed -n "$((node + 1))p" "$folder/nodes")
    fail() { printf "%s\n" "$name: $1" >"$folder/error-$name"; exit 1; }
    cd -- "$cwd" 2>/dev/null
    [ -x "$python" ] || python=python3
    command -v "$python" >/dev/null || fail "there is no Python at $python. Pass python=..."
    "$python" "$bundle" node "$folder" "$node" && exit
    status=$?
    problem=$("$python" "$bundle" check) ||
        fail "${problem:-$python does not run. Pass python=...}"
    fail "the agent ended with status $status."
'
around_wrap='
    trap "" USR1 USR2
    folder=$1 node=$2; shift 2
    [ "$node" != slurm ] || node=$SLURM_NODEID
    name=$(sed -n "$((node + 1))p" "$folder/nodes")
    fail() { printf "%s\n" "$name: $1" >"$folder/error-$name"; exit 1; }
    command -v "$1" >/dev/null ||
        fail "there is no command $1. Correct wrap=, or load it in setup=."
    "$@" "$node" && exit
    status=$?
    [ ! -e "$folder/error-$name" ] || exit 1
    [ $status != 79 ] ||
        fail "the state folder ${folder%/*/*} cannot be read and written inside wrap=. Bind it there under the same path, or pass another state_dir=."
    fail "$1 ended with status $status. Check wrap=."
'
wrap=(apptainer exec --nv "${SCRATCH}"'/my image.sif')
scontrol show hostnames "$SLURM_JOB_NODELIST" >"$spmd_folder/nodes"
# One task per node holds all of the job's CPUs there, and divides them among its ranks.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task="$cpus" \
    --export=ALL --kill-on-bad-exit=0 --wait=0 \
    sh -c "$around_wrap" sh "$spmd_folder" slurm "${wrap[@]}" \
    sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder" "$cwd"

# sbatch --parsable --job-name=spmd-id --output=/state/allocations/id/job.log --no-requeue --nodes=2 --ntasks-per-node=1 /state/allocations/id/job.sh
