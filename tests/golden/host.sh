#!/bin/bash -l
spmd_folder=/state/allocations/id
spmd_bundle=/state/bundles/a.zip
spmd_stage() { echo "$1" >"$spmd_folder/stage"; }
spmd_fail() { printf '%s\n' "$1" >"$spmd_folder/error-script"; exit 1; }
trap 'rm -f "$spmd_folder/secrets.json"; : >"$spmd_folder/ended"; trap "" TERM; kill 0' EXIT
trap "" USR1 USR2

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
printf '%s\n' a me@b >"$spmd_folder/nodes"
sh -c "$on_node" sh "$python" "$spmd_bundle" "$spmd_folder" 1
