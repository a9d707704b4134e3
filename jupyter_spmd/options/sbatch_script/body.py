"""Telling a job script's set-up from its launcher, and from what an allocation does itself."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .launcher import Launch, read_launch, words_of
from .statements import Statement, statements

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_ASSIGNED = re.compile(r"(?:^|[\s;])([A-Za-z_]\w*)\+?=")
_MENTION = re.compile(r"\$\{?#?([A-Za-z_]\w*)")
_REFERENCE = re.compile(r'"\$\{(\w+)\[@\]\}"|(?<!\\)\$(?:(\w+)|\{(\w+)(?:\[@\]|:?-([^{}]*))?\})')
_SET_FOR_RANKS = re.compile(r"MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?(RANK|WORLD_SIZE)")
_ASKS_FOR_NODES = re.compile(r"scontrol|NODELIST|srun\s")
_ONLY_PRINTS = re.compile(
    r"(echo|printf|date|hostname|pwd|which|env|printenv|nvidia-smi|module list|scontrol show)"
    r"([ \t](?:(?!&&|>).)*)?",
    re.DOTALL,
)
_CHANGES_THE_SHELL = re.compile(r"set\s+[-+]|trap\s")
_ACTIVATES = re.compile(
    r"\b(activate|module|ml|workon|spack|source)\s|/activate\b|\bPATH=|^\. ", re.M
)
_BLOCK = re.compile(r"(if|for|while|until|case|function)\s|[{(]|[\w-]+\s*\(\)|srun .*<<")
_FUNCTION = re.compile(r"function\s+([\w-]+)|([\w-]+)\s*\(\)")
_TRAINS = re.compile(r"train|tun(e|ing)|main", re.IGNORECASE)
_LONGEST_VALUE = 10_000  # which values that double each other would soon pass

_MEETING = "as each rank is told where to meet the others"
_PRINTING = "as it only prints"
_SHELL = "as the job's own script handles errors and signals"
_PROGRAM = "as it runs a program of yours"
_LAUNCHER = "the launcher"
_LATER = "after the launcher"


@dataclass
class Body:
    setup: list[str] = field(default_factory=list)
    left_out: dict[str, list[int]] = field(default_factory=dict)  # lines, by the reason
    launch: Launch | None = None
    python: str = ""

    def leave_out(self, statement: Statement, why: str) -> None:
        last = statement.line + statement.text.count("\n")
        self.left_out.setdefault(why, []).extend(range(statement.line, last + 1))


def read_body(script: str) -> Body:
    listed, body = list(statements(script)), Body()
    launches, known, functions = dict[int, Launch](), dict[str, str](), dict[str, Launch]()
    for at, (_, text) in enumerate(listed):
        launch = functions.get(text.split()[0]) or _launch_in(text, known)
        if launch and (function := _FUNCTION.match(text)):
            functions[function[1] or function[2]] = launch
        elif launch:
            launches[at] = launch

    def likelihood(at: int) -> tuple[int, bool, bool]:
        launch = launches[at]
        return launch.spread, bool(_TRAINS.search(listed[at].text)), bool(launch.command)

    end = max(launches, key=likelihood, default=len(listed))
    before, body.launch = list[Statement](), launches.get(end)
    for at, statement in enumerate(listed):
        if at >= end:
            body.leave_out(statement, _LATER if at > end else _LAUNCHER)
        elif at in launches:  # which may be the training after all, and take hours
            body.leave_out(statement, _PROGRAM)
        else:
            before.append(statement)
    if body.launch:
        before += (Statement(listed[end].line, text) for text in _chain(listed[end].text)[:-1])
    _choose_setup(body, before)
    is_contained = body.launch and body.launch.options.keys() & {"wrap", "container", "srun"}
    is_activated = is_contained or _ACTIVATES.search("\n".join(body.setup))
    body.python = (body.launch and body.launch.python) or ("python3" if is_activated else "")
    return body


def _chain(text: str) -> list[str]:
    """`cd run && srun ...` has set-up before its launcher."""
    leading = re.match(r"(?:(?:cd|source|\.|module|conda|export)\s[^&'\"]*&&\s*)*", text)
    assert leading
    return [*map(str.strip, leading[0].split("&&")[:-1]), text[leading.end() :]]


def _launch_in(text: str, known: dict[str, str]) -> Launch | None:
    """It also notes what an assignment makes known, since launchers are often built in parts."""
    assignment = _ASSIGNMENT.fullmatch(text)
    if assignment and (assignment[3].startswith("(") or len(words_of(assignment[3])) <= 1):
        name, adds, value = assignment.groups()
        expanded = _expanded(value, known)
        is_array = value.startswith("(")
        inner = expanded[1:-1] if is_array else "".join(words_of(expanded))
        inner = (known.get(name, f"${name}") + " " * is_array) * bool(adds) + inner
        known.pop(name, None)
        is_computed = re.search(r"\$\(|`", inner) and not read_launch(inner)
        if not (is_computed or len(inner) > _LONGEST_VALUE):
            known[name] = inner
        return None
    if not _BLOCK.match(text):
        return (
            None if text.startswith("export ") else read_launch(_expanded(_chain(text)[-1], known))
        )
    for name in _ASSIGNED.findall(text):
        if not read_launch(known.get(name, "")):  # a launcher stays one, whatever is added to it
            known.pop(name, None)
    lines = re.split(r"[\n;]", _expanded(text, known).replace("\\\n", " "))
    commands = (re.sub(r"^\s*(do|then|else)\s|^.*\{\s", "", line).strip() for line in lines)
    inner_launches = (read_launch(e) for e in commands if not _ASSIGNMENT.match(e))
    if launch := max(filter(None, inner_launches), key=lambda each: each.spread, default=None):
        launch.lost.append("the rest of the block or function that it stands in")
    return launch


def _expanded(text: str, known: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        default = found[0] if found[4] is None else found[4]
        return known.get(found[1] or found[2] or found[3], default)

    return _REFERENCE.sub(value, text)


def _choose_setup(body: Body, before: list[Statement]) -> None:
    """What only works out where the ranks meet is dropped, unless a line that stays needs it."""
    meeting, optional = set[str](), set[int]()
    for at, statement in enumerate(before):
        if (found := _ASSIGNMENT.fullmatch(statement.text)) and (
            all(map(_SET_FOR_RANKS.fullmatch, _ASSIGNED.findall(statement.text)))
            or _ASKS_FOR_NODES.search(found[3])
            or meeting & {*_MENTION.findall(found[3])}
        ):
            meeting.add(found[1])
            optional.add(at)
    passed_on = {*_MENTION.findall(body.launch.run_line())} if body.launch else set()
    passed_on = {name for name in passed_on if not _SET_FOR_RANKS.fullmatch(name)}
    needed = set(passed_on)
    for at, statement in reversed(list(enumerate(before))):
        if _ONLY_PRINTS.fullmatch(statement.text):
            body.leave_out(statement, _PRINTING)
        elif _CHANGES_THE_SHELL.match(statement.text) and "-a" not in statement.text.split():
            body.leave_out(statement, _SHELL)
        elif at in optional and not needed & {*_ASSIGNED.findall(statement.text)}:
            body.leave_out(statement, _MEETING)
        else:
            body.setup.append(statement.text)
            needed.update(_MENTION.findall(statement.text))
    body.setup.reverse()
    if unexported := sorted(passed_on & {*_ASSIGNED.findall("\n".join(body.setup))}):
        body.setup.append(f"export {' '.join(unexported)}")
    if "SLURM_SUBMIT_DIR" in needed:  # which would be the home folder
        body.setup.insert(0, "export SLURM_SUBMIT_DIR=$PWD")
