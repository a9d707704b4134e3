"""Snapshots of code that only the cluster has, taken on the login node."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from shlex import quote

from ...options import values
from ...options.request import Request
from ...protocol.errors import SpmdError
from ...protocol.expansion import shell_word
from ...schedulers.job_script.node import is_contained
from ...transport.remote_files import change_files
from ..site import Site

SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg", ".py")
SETTINGS_WORDS = ("conf", "cfg", "deepspeed")  # without one, JSON is as often data or a result
MAX_FILES = 5000
_SEARCH_S = 20
_ABSENT, _UNSURE = 3, 4
_PATTERNS = (*SETTINGS, *(f"{word}*.json" for word in SETTINGS_WORDS))
_NAMES = " -o ".join(f"-ipath '*{pattern}'" for pattern in _PATTERNS)
_FIND = f"""timeout {_SEARCH_S} find . -mindepth 1 \\( -name '.*' -o -name site-packages \\
    -o -name conda-meta -o -name node_modules -o -path "./${{state#"$PWD"/}}" \\) -prune \\
    -o -type f -size -1024k \\( {_NAMES} \\) -printf '%P\\0' 2>/dev/null"""


@dataclass(frozen=True)
class ClusterCode:
    root: str
    cwd: str
    script: str  # within `root`; empty for a module
    files: frozenset[str]


def find_code(
    site: Site, request: Request, notebook_cwd: str, script: str, is_module: bool
) -> ClusterCode | None:
    """None if only the job can tell where the code is, or if its folder is too full to search."""
    if re.search(r"\b(cd|pushd)\b", request.setup) and not script.startswith(("/", "~")):
        return None
    if set(values.variables(script)) & set(request.env):
        return None
    known = (f"[[ ${{{name}+set}} ]] || exit {_UNSURE}" for name in values.variables(script))
    if request.cwd:
        enter = f"cd -P -- {shell_word(request.cwd)} 2>/dev/null || exit {_UNSURE}"
    else:
        enter = f"cd -P {quote(notebook_cwd)} 2>/dev/null || cd -P"
    if is_module:
        top = quote(script.partition(".")[0])
        choose = f"file= root=$PWD; [[ -d {top} || -f {top}.py ]] || exit {_UNSURE}"
    else:
        choose = f"""file=$(realpath -m -- {shell_word(script)})
[ -f "$file" ] || {{ printf %s "$file"; exit {_ABSENT}; }}
[[ $file == "$PWD"/* && ! $PWD -ef ~ ]] && root=$PWD || root=${{file%/*}}"""
    listing = f"""state=$(realpath -m {quote(site.state_dir)})
printf '%s\\0' "$root" "$PWD" "${{file#"$root"/}}"
cd -- "$root/" && {_FIND} | head -z -n {MAX_FILES + 1}
((PIPESTATUS[0] <= 1))"""  # 1 is for folders that cannot be read
    answer = site.shell.run("\n".join([*known, enter, choose, listing]))
    if answer.status == _ABSENT and not is_contained(request):
        hint = " Its arguments go after it, each by itself." if " -" in script else ""
        raise SpmdError(
            f"There is no script {script[:200]} in {notebook_cwd}, and no {answer.output[:300]} "
            f"on {site.name}. Check the path.{hint}"
        )
    if answer.status:
        return None
    root, cwd, name, *files = answer.output.split("\0")[:-1]
    # A name that is not UTF-8 has not survived the trip, so its file is linked like data.
    named = frozenset(file for file in (name, *files) if file and "\ufffd" not in file)
    return ClusterCode(root or "/", cwd, name, named) if len(files) <= MAX_FILES else None


def copy_code(site: Site, code: ClusterCode, copy: str) -> None:
    """All else in its folders is linked, so that what the code finds beside itself is there."""
    folders = {""}
    for path in code.files:
        while path := posixpath.dirname(path):
            folders.add(path)
    change_files(
        site.shell,
        f"""set -o pipefail
cd {quote(code.root)}
copy={quote(copy)}
printf '%s\\0' {" ".join(quote(f"./{name}") for name in sorted(code.files))} |
    tar -cf - --null -T - | tar -xf - -C "$copy"
shopt -s nullglob
for folder in {" ".join(map(quote, sorted(folders)))}; do
    others=()
    for entry in "$PWD/$folder"/*; do
        [[ -e $copy/$folder/${{entry##*/}} || $entry == */__pycache__ ]] || others+=("$entry")
    done
    ((${{#others[@]}} == 0)) || printf '%s\\0' "${{others[@]}}" | xargs -0 ln -s -t "$copy/$folder"
done""",
    )
