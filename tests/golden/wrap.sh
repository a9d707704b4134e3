#!/bin/bash -l
spmd_folder=/state/allocations/id
spmd_bundle=/state/bundles/a.zip
spmd_stage() { echo "$1" >"$spmd_folder/stage"; }
spmd_fail() { printf '%s\n' "$1" >"$spmd_folder/error-script"; exit 1; }
trap 'rm -f "$spmd_folder/secrets.json"; : >"$spmd_folder/ended"' EXIT
trap "" USR1 USR2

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
    [ -z "$6" ] || export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES-$6}"
    [ -x "$python" ] || python=python3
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
printf %s "$on_node" >"$spmd_folder/on_node.sh"
around_wrap='
    trap "" USR1 USR2
    folder=$1 node=$2; shift 2
    [ "$node" != slurm ] || node=$SLURM_NODEID
    name=$(sed -n "$((node + 1))p" "$folder/nodes")
    fail() { printf "%s\n" "$name: $1" >"$folder/error-$name"; exit 1; }
    command -v "$1" >/dev/null ||
        fail "there is no command $1. Correct wrap=, or load it in setup=."
    pass_on() {
        case $(tr "\0" "\n" <"/proc/$2/cmdline" | sed -n 2p) in
            */bundles/jupyter_spmd-*) kill -s "$1" "$2" ;;
            *) for pid in $(grep -ls "^PPid:[[:space:]]*$2\$" /proc/[0-9]*/status |
                cut -d/ -f3); do pass_on "$1" "$pid"; done ;;
        esac
    } 2>/dev/null
    "$@" "$node" "${CUDA_VISIBLE_DEVICES-}" &
    child=$! stopped=
    for signal in URG USR1 USR2; do trap "heard=yes; pass_on $signal $child" $signal; done
    trap "heard=yes stopped=yes; pass_on TERM $child" TERM
    while heard=; wait $child; status=$?; [ -n "$heard" ]; do :; done
    [ $status != 0 ] && [ -z "$stopped" ] || exit $status
    [ ! -e "$folder/error-$name" ] || exit 1
    [ $status != 79 ] ||
        fail "the state folder ${folder%/*/*} cannot be read and written inside wrap=. Bind it there under the same path, or pass another state_dir=."
    fail "$1 ended with status $status. Check wrap=."
'
wrap=(apptainer exec --nv "${SCRATCH}"'/my image.sif')
spmd_watch & spmd_watcher=$!
export SLURM_OOM_KILL_STEP=0  # or a site's OOMKillStep would end all ranks for one
# The set-up may have unloaded SLURM's module.
hash srun scontrol 2>/dev/null ||
    export PATH=$PATH:$spmd_path ${spmd_conf:+SLURM_CONF="$spmd_conf"}
scontrol show hostnames "$SLURM_JOB_NODELIST" >"$spmd_folder/nodes"
# One task per node holds all of the job's CPUs there, and divides them among its ranks.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 \
    --cpus-per-task="$cpus" --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill --mpi=none \
    sh -c "$around_wrap" sh "$spmd_folder" slurm "${wrap[@]}" \
    sh -c '[ -r /state/allocations/id/on_node.sh ] || exit 79; . /state/allocations/id/on_node.sh' sh "$python" "$spmd_bundle" "$spmd_folder" "$cwd" &
# After SIGTERM the ranks may be writing a last snapshot, and this script's end would kill them.
spmd_srun=$!; trap : TERM
while wait $spmd_srun; spmd_status=$?; kill -0 $spmd_srun 2>/dev/null; do :; done
kill $spmd_watcher 2>/dev/null || :
(exit $spmd_status)

# sbatch --parsable --job-name=spmd-id --output=/state/allocations/id/job.log --no-requeue --no-kill --nodes=2 --ntasks-per-node=1 /state/allocations/id/job.sh
