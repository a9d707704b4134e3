"""What to ask a rank, given the code before the cursor. Pure functions."""

from __future__ import annotations

import keyword
import re
from typing import NamedTuple

from ...protocol.completion import Move, Question, Step, Topic
from .expressions import Bindings

# Python's own tokenizer gives up on unfinished code, each version in its own way.
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<string>(?P<flags>[rbfu]{0,2})(?P<quote>(?P<long>'{3}|"{3})|'|")
          (?P<content>(?:\\.?|(?!(?P=quote))(?(long)[^\\]|[^\\\n]))*)(?P<closed>(?P=quote))?)
      | (?P<name>\w+)
      | (?P<sign>\n|\S)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_WORD = re.compile(r"(?<!\w)\w*\Z")
_MAGIC = re.compile(r"\s*(?:[\w, ]+=\s*)?(%%?\w*)")
_COMMAND = re.compile(
    r"\s*(?:[\w, ]+=\s*)?"
    r"(?:!|%%?(?:cat|cd|cp|ll|load|ls|mkdir|mv|pip|pushd|pycat|rm|run|writefile)\s)"
    r"(?:.*[\s='\"])?(?P<path>[^\s='\"{$]*)"
)
_IMPORT = re.compile(
    r"(?:^|[;:])\s*(?:import\s+(?:[\w. ]+,)*\s*|from\s+|%(?:re)?load_ext\s+)(?P<name>[\w.]*)\Z"
)
_FROM_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*from\s+(?P<module>[\w.]+)\s+import(?:\s*\([\w\s,]*|[ \t][\w \t,]*)\Z",
    re.MULTILINE,
)
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")

Token = re.Match[str]


class Spot(NamedTuple):
    """A match replaces the question's prefix."""

    question: Question
    quote: str = ""  # of the string that the cursor is in
    unrun_names: tuple[str, ...] = ()  # that the cell binds


def spot_at_end(code: str) -> Spot | None:
    above, _, line = code.rpartition("\n")
    if magic := _MAGIC.fullmatch(line):
        return Spot(Question(Topic.MAGICS, magic[1]))
    if command := _COMMAND.fullmatch(line):
        return Spot(Question(Topic.PATHS, command["path"]))
    tokens = list(_TOKEN.finditer(code))
    if tokens and tokens[-1]["comment"]:
        return None
    if tokens and tokens[-1]["string"] and not tokens[-1]["closed"]:
        return _in_string(above, tokens)
    word = _last_word(code)
    if imported := _IMPORT.search(line):
        return _in_module(Topic.MODULES, imported["name"].rpartition(".")[0], word)
    if imported := _FROM_IMPORT.search(code):
        return _in_module(Topic.IMPORTABLES, imported["module"], word)
    if word[:1].isdigit():
        return None
    before, bindings = tokens[:-1] if word else tokens, Bindings(above)
    sign = before[-1][0] if before else ""
    if sign == ".":
        return Spot(Question(Topic.ATTRIBUTES, word, bindings.subjects(_operand(before[:-1]))))
    if sign == "[" and not word and (keyed := _operand(before[:-1])):
        return Spot(Question(Topic.KEYS, "", bindings.subjects(keyed)))
    called = bindings.subjects(_callee(before)) if sign in ("(", ",", "\n") else ()
    return Spot(Question(Topic.NAMES, word, called), unrun_names=tuple(bindings.routes))


def help_at(code: str, cursor: int, topic: Topic) -> Question:
    """About the name under the cursor, or else about the call that the cursor is in or after."""
    code = code[: cursor + len(re.split(r"\W", code[cursor:], maxsplit=1)[0])]
    above, _, line = code.rpartition("\n")
    if magic := _MAGIC.fullmatch(line.rstrip()):
        return Question(topic, "", ((Step(Move.MAGIC, magic[1]),),))
    tokens, bindings = list(_TOKEN.finditer(code)), Bindings(above)
    if tokens and tokens[-1][0] == ".":
        tokens.pop()
    named = tokens and tokens[-1]["name"] and not tokens[-1][0][0].isdigit()
    after_call = tokens and tokens[-1][0] == ")"
    expressions = [
        _operand(tokens) if named or (tokens and tokens[-1][0] == "]") else "",
        _callee(tokens[:-1] if after_call else tokens),
    ]
    subjects = tuple(route for each in expressions for route in bindings.subjects(each))
    return Question(topic, "", subjects)


def _in_string(above: str, tokens: list[Token]) -> Spot | None:
    *before, string = tokens
    content, quote = string["content"], string["quote"]
    if "f" in string["flags"].lower() and (field := re.search(r"(?<!{){([^{}]*)\Z", content)):
        return spot_at_end(f"{above}\n({field[1]}")
    if before and before[-1][0] == "[" and (keyed := _operand(before[:-1])):
        return Spot(Question(Topic.KEYS, content, Bindings(above).subjects(keyed)), quote)
    return Spot(Question(Topic.PATHS, content), quote)


def _in_module(topic: Topic, package: str, word: str) -> Spot:
    return Spot(Question(topic, word, ((Step(Move.MODULE, package),),) if package else ()))


def _last_word(code: str) -> str:
    word = _WORD.search(code.rpartition("\n")[2])
    return word[0] if word else ""


def _operand(tokens: list[Token]) -> str:
    """The chain of names, calls and subscripts that the tokens end with."""
    start = len(tokens)
    while start:
        last = tokens[start - 1]
        if last[0] in _CLOSERS:
            start = _opener(tokens[: start - 1]) or 0
        elif last["string"] or (last["name"] and not keyword.iskeyword(last[0])):
            start -= 1
            if not (start and tokens[start - 1][0] == "."):
                break
            start -= 1
        else:
            break
    chain = tokens[start:]
    return chain[0].string[chain[0].start() : chain[-1].end()] if chain else ""


def _opener(tokens: list[Token]) -> int | None:
    """The innermost bracket that is still open."""
    depth = 0
    for at in reversed(range(len(tokens))):
        depth += (tokens[at][0] in _CLOSERS) - (tokens[at][0] in _OPENERS)
        if depth < 0:
            return at
    return None


def _callee(tokens: list[Token]) -> str:
    at = _opener(tokens)
    return _operand(tokens[:at]) if at and tokens[at][0] == "(" else ""
