"""The part of the job script that runs on each node, in its container if it has one."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from ...options.request import Request
from ...protocol import records
from ...protocol.expansion import shell_word

# SLURM's --signal may reach every process of a step. Children inherit that these are ignored.
IGNORE_WARNINGS = 'trap "" USR1 USR2'

_NO_FOLDER = 79  # an exit status, since the folder is where anything more would be reported
_NAME = f'name=$(sed -n "$((node + 1))p" "$folder/{records.NODES}")'
_FAIL = f'fail() {{ printf "%s\\n" "$name: $1" >"$folder/{records.ERROR_PREFIX}$name"; exit 1; }}'
# A wrapper may pass on no signal, or die of it. So this looks for our Python below it.
_SIGNAL_INSIDE = [
    "pass_on() {",
    '    case $(tr "\\0" "\\n" <"/proc/$2/cmdline" | sed -n 2p) in',
    '        */bundles/jupyter_spmd-*) kill -s "$1" "$2" ;;',
    '        *) for pid in $(grep -ls "^PPid:[[:space:]]*$2\\$" /proc/[0-9]*/status |',
    '            cut -d/ -f3); do pass_on "$1" "$pid"; done ;;',
    "    esac",
    "} 2>/dev/null",
]
_SIGNAL_CHILD = ['pass_on() { kill -s "$1" "$2" 2>/dev/null; }']


@dataclass(frozen=True)
class Program:
    """What a task runs, as shell that has `$python`, `$bundle`, `$folder` and `$node`."""

    check: str  # prints why this Python will not do
    run: str
    failure: str = ""  # with one, `run` is the shell's child, and only its failure costs a check


AGENT = Program(
    '"$python" "$bundle" check',
    '"$python" "$bundle" node "$folder" "$node"',
    failure="the agent ended with status $status.",
)


def is_contained(request: Request) -> bool:
    """Whether the ranks may see other files than the job script does."""
    return bool(request.container or request.wrap)


def definitions(request: Request, program: Program = AGENT) -> str:
    """Shell that defines what `command` and `container_flags` use."""
    parts = [_on_node(request, program)]
    if request.wrap:
        parts.append(f'printf %s "$on_node" >"$spmd_folder/{records.ON_NODE}"')
        parts.append(_around_wrap(request))
    if request.container:
        parts.append(_mounts(request, program))
    return "\n".join(parts)


def command(request: Request, folder: str, node: str = "") -> str:
    """`node` is shell for the node's number. Without it, SLURM's is used."""
    # `apptainer run` evaluates its arguments once more, so these have no `$` and no `"`.
    file = shlex.quote(f"{folder}/{records.ON_NODE}")
    script = (
        shlex.quote(f"[ -r {file} ] || exit {_NO_FOLDER}; . {file}")
        if request.wrap
        else '"$on_node"'
    )
    inner = f'sh -c {script} sh "$python" "$spmd_bundle" "$spmd_folder"'
    inner += ' "$cwd"' if is_contained(request) else ""
    if not request.wrap:
        return f"{inner} {node}".rstrip()
    outer = f'sh -c "$around_wrap" sh "$spmd_folder" {node or "slurm"}'
    return f'{outer} "${{wrap[@]}}" \\\n    {inner}'


def container_flags(request: Request) -> list[str]:
    if not request.container:
        return []
    return [f"--container-image={shell_word(request.container)}", '--container-mounts="$mounts"']


def explain_container_failure() -> str:
    """Shell to follow srun. Nothing of ours runs outside a container on the other nodes."""
    return f"""\
case $? in
    0) ;;
    {_NO_FOLDER}) spmd_fail "The state folder $spmd_folder cannot be read and written inside the \
container. Take away the mount that hides it, or pass another state_dir=." ;;
    *) ls "$spmd_folder" | grep -q ^{records.ERROR_PREFIX} ||
        spmd_fail "The container did not run. Check container= and mounts=. \
They need the pyxis plugin; without it, use wrap=." ;;
esac"""


def _on_node(request: Request, program: Program) -> str:
    # Each node checks its own Python, and says at once if it will not do.
    lines = [IGNORE_WARNINGS]
    if is_contained(request):
        hidden = (
            'fail "the working folder $cwd is not there inside. Mount it, or pass another cwd=."'
        )
        lines += [
            "python=$1 bundle=$2 folder=$3 cwd=$4 node=${5:-$SLURM_NODEID}",
            f'[ -r "$bundle" ] && [ -r "$folder/{records.NODES}" ] && [ -w "$folder" ] ||'
            f" exit {_NO_FOLDER}",
            _NAME,
            _FAIL,
            f'cd -- "$cwd" ||\n        {hidden}' if request.cwd else 'cd -- "$cwd" 2>/dev/null',
        ]
        if request.wrap:  # or the ranks would take other jobs' GPUs
            lines.append('[ -z "$6" ] || export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES-$6}"')
        if not (request.python or request.container):
            lines.append('[ -x "$python" ] || python=python3')
    else:
        lines += ["python=$1 bundle=$2 folder=$3 node=${4:-$SLURM_NODEID}", _NAME, _FAIL]
    check = [
        f"problem=$({program.check}) ||",
        '    fail "${problem:-$python does not run. Pass python=...}"',
    ]
    lines.append(
        'command -v "$python" >/dev/null || fail "there is no Python at $python. Pass python=..."'
    )
    if program.failure:
        lines += [*_SIGNAL_CHILD, *_waiting_for(program.run), *check, f'fail "{program.failure}"']
    else:
        lines += [*check, program.run]
    return _assignment("on_node", lines)


def _waiting_for(command: str) -> list[str]:
    """Under proctrack/cgroup, SLURM signals only the task itself, so that calls `pass_on`.

    The shell also outlasts SIGTERM, since SLURM kills the rest once it has ended. What follows
    these lines runs only if the command has failed by itself.
    """
    return [
        f"{command} &",
        "child=$! stopped=",
        'for signal in URG USR1 USR2; do trap "heard=yes; pass_on $signal $child" $signal; done',
        'trap "heard=yes stopped=yes; pass_on TERM $child" TERM',
        'while heard=; wait $child; status=$?; [ -n "$heard" ]; do :; done',
        '[ $status != 0 ] && [ -z "$stopped" ] || exit $status',
    ]


def _around_wrap(request: Request) -> str:
    # The node's number and its GPUs are arguments, because a container may clear the environment.
    lines = [
        IGNORE_WARNINGS,
        "folder=$1 node=$2; shift 2",
        '[ "$node" != slurm ] || node=$SLURM_NODEID',
        *[f'[ -w "$folder" ] || exit {_NO_FOLDER}'] * bool(request.container),
        _NAME,
        _FAIL,
        'command -v "$1" >/dev/null ||',
        '    fail "there is no command $1. Correct wrap=, or load it in setup=."',
        *_SIGNAL_INSIDE,
        *_waiting_for('"$@" "$node" "${CUDA_VISIBLE_DEVICES-}"'),
        f'[ ! -e "$folder/{records.ERROR_PREFIX}$name" ] || exit 1',
        f"[ $status != {_NO_FOLDER} ] ||",
        '    fail "the state folder ${folder%/*/*} cannot be read and '
        'written inside wrap=. Bind it there under the same path, or pass another state_dir=."',
        'fail "$1 ended with status $status. Check wrap=."',
    ]
    words = " ".join(map(shell_word, request.wrap))
    return f"{_assignment('around_wrap', lines)}\nwrap=({words})"


def _mounts(request: Request, program: Program) -> str:
    # A later mount covers an earlier one. Other allocations' secrets stay outside.
    theirs = "".join(f"mounts+={_mount(mount)},\n" for mount in request.mounts)
    snapshots = f"""
id=${{spmd_folder##*/}} && kept=${{bundles%/*}}/{records.KEPT}/${{id%-*}}
(umask 077; mkdir -p "$kept") && mounts+=,$kept:$kept"""
    return f"""\
mounts= bundles=${{spmd_bundle%/*}}
[[ $cwd$spmd_folder != *[[:space:],:]* ]] || spmd_fail "pyxis cannot mount $cwd or $spmd_folder: \
one has a space, a comma or a colon. Pass another cwd= or state_dir=."
[[ $cwd != "$PWD" || $cwd == / ]] || mounts=$cwd:$cwd,
{theirs}mounts+=$bundles:$bundles:ro,$spmd_folder:$spmd_folder{snapshots * (program is AGENT)}"""


def _mount(mount: str) -> str:
    source, *rest = mount.split(":")
    if not rest or re.fullmatch(r"r[ow](\+\w+)*", rest[0]):  # `/data` or `/data:ro`
        rest.insert(0, source)
    return ":".join(map(shell_word, [source, *rest]))


def _assignment(name: str, lines: list[str]) -> str:
    return f"{name}='\n" + "".join(f"    {line}\n" for line in lines) + "'"
