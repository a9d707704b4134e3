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
_BLOCK = re.compile(r"(if|for|while|until|case|function)\s|[{(]|[\w-]+\s*\(\)")
_LONGEST_VALUE = 10_000  # which values that double each other would soon pass

_MEETING = "as each rank is told where to meet the others"
_PRINTING = "as it only prints"
_SHELL = "as the job's own script handles errors and signals"
_LAUNCHER = "the launcher"
_LATER = "as it comes after the launcher"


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
    launches, known = dict[int, Launch](), dict[str, str]()
    for at, statement in enumerate(listed):
        if launch := _launch_in(statement.text, known):
            launches[at] = launch
    # Programs that run before a distributed one prepare for it.
    distributed = (at for at, launch in launches.items() if launch.is_distributed)
    end = next(distributed, max(launches, default=len(listed)))
    before, body.launch = listed[:end], launches.get(end)
    if body.launch:
        chained = _chain(listed[end].text)[:-1]
        before += (Statement(listed[end].line, text) for text in chained)
        body.leave_out(listed[end], _LAUNCHER)
    for statement in listed[end + 1 :]:
        body.leave_out(statement, _LATER)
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
        known.pop(name, None)
    lines = re.split(r"[\n;]", _expanded(text, known).replace("\\\n", " "))
    inner_launches = (read_launch(re.sub(r"^\s*(do|then|else)\s", "", e).strip()) for e in lines)
    return next((each for each in inner_launches if each and each.is_distributed), None)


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
            _SET_FOR_RANKS.fullmatch(found[1])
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
