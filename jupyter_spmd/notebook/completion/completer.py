"""Tab and Shift-Tab: for the magics' options, and from a rank for code that will run on the ranks.

The completer is wrapped, because a matcher that finds nothing lets the notebook's names in.
"""

from __future__ import annotations

import builtins
import json
import keyword
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from IPython.core.completer import Completion
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.latex_symbols import latex_symbols

from ...client import session
from ...client.quick_queries import look_up
from ...protocol.completion import Match, Move, Question, Topic
from ...protocol.errors import SpmdError
from ..magics import auto, classify_cell
from ..parsing.magic_options import OPTION_NAMES
from ..parsing.words import split_leading_options, split_words
from ..patches import Kernel
from . import cursor, paths

_MAGIC_LINE = re.compile(r"\s*(?:%time\s+)?(?P<escape>%%?)(?P<name>\w+)(?P<rest>[^\w].*|)")
_OPTION = re.compile(r"(?:^|[\s,])-{0,2}(?:(?P<key>[\w.-]+)=)?(?P<word>\w*)\Z")
_LATEX = re.compile(r"\\[\w^]+\Z")
_BUILT_INS = sorted(
    name
    for name, value in vars(builtins).items()
    if name[0] != "_" and getattr(value, "__module__", "") == "builtins"
)
_BOOLEAN = ("true", "false")
_VALUES = {
    "ranks": ("all", "leaders"),
    "view": ("merged", "plot", "ranks"),
    "at": ("now", "step"),
    "wait": _BOOLEAN,
    "cold": _BOOLEAN,
    "dry_run": _BOOLEAN,
    "setup": _BOOLEAN,
}
_OUR_MAGICS = (
    *sorted("%" + name for name in classify_cell.OUR_LINE_MAGICS),
    *sorted("%%" + name for name in classify_cell.OUR_CELL_MAGICS),
)


class Offer(NamedTuple):
    prefix: str  # what the matches replace
    matches: list[Match]


class RankCode(NamedTuple):
    start: int  # within the cell
    ranks: str


class Typing:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def completions(self, text: str, offset: int) -> Iterator[Completion]:
        if (offer := self._offer(text[:offset])) is None:
            completer = self._shell.Completer
            yield from type(completer).completions(completer, text, offset)
            return
        start = offset - len(offer.prefix)
        for match in {match.text: match for match in offer.matches}.values():
            yield Completion(start, offset, match.text, type=match.kind, signature="")

    def inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *more: Any) -> Any:
        if target := self._rank_code(code[:cursor_pos]):
            topic = Topic.SOURCE if detail_level else Topic.HELP
            question = cursor.help_at(code[target.start :], cursor_pos - target.start, topic)
            text = (
                look_up(session.default, question, target.ranks).help if question.subjects else ""
            )
            # Our own magics are only here, and a rank imports IPython's at their first use.
            if text or not any(route[0].move is Move.MAGIC for route in question.subjects):
                data = {"text/plain": text} if text else {}
                return {"status": "ok", "found": bool(text), "data": data, "metadata": {}}
        kernel = self._shell.kernel  # type: ignore[attr-defined]
        return type(kernel).do_inspect(kernel, code, cursor_pos, detail_level, *more)

    def _offer(self, before: str) -> Offer | None:
        """None leaves it to the notebook's own completer."""
        target = self._rank_code(before)
        options = _offer_options(line := before.rpartition("\n")[2], self._shell.user_ns)
        if target is None:
            return options and _with_paths(options, line)
        offer = _offer_code(before[target.start :], target)
        # At the start of a one-line %spmd, a word may begin an option as well.
        if options and options.prefix == offer.prefix:
            offer.matches.extend(options.matches)
        return offer

    def _rank_code(self, before: str) -> RankCode | None:
        """The code at the end of `before`, if that is bound for the ranks."""
        opening, line = classify_cell.our_opening(before), before.rpartition("\n")[2]
        if opening and opening.name in ("spmd", "spmd_diff", "spmd_profile"):
            in_body = before[: opening.body_start].endswith("\n")
            return RankCode(opening.body_start, self._ranks(opening.line)) if in_body else None
        magic = _MAGIC_LINE.fullmatch(line)
        if magic and magic["name"] in classify_cell.OUR_LINE_MAGICS and magic["rest"]:
            if magic["escape"] + magic["name"] != "%spmd" or _ends_in_option(magic["rest"]):
                return None
            try:
                options, code = split_leading_options(magic["rest"] + "_")
            except SpmdError:
                return None
            return RankCode(len(before) + 1 - len(code), self._ranks(options))
        return RankCode(0, "all") if not opening and auto.installed(self._shell).applies else None

    def _ranks(self, options: str) -> str:
        try:
            for word in split_words(options):
                if (word.key or "").lstrip("-").lower() in ("rank", "ranks"):
                    return word.value(self._shell.user_ns)
        except SpmdError:  # the line is unfinished
            pass
        return "all"


def _ends_in_option(rest: str) -> bool:
    """Whether a one-line %spmd has got no further than an option's value."""
    return bool(re.fullmatch(r"(\s+(--)?(ranks?|wait|view)=\S*)+", rest))


def _offer_options(line: str, variables: Iterable[str]) -> Offer | None:
    magic = _MAGIC_LINE.fullmatch(line)
    if not magic or not magic["rest"] or re.search(r"\{\w*\Z", line):  # the notebook's variable
        return None
    name = magic["name"]
    # Only %allocate has values that the notebook can help with, such as paths.
    nothing = Offer("", []) if name in classify_cell.OUR_LINE_MAGICS - {"allocate"} else None
    if not (at := _OPTION.search(magic["rest"])):
        return nothing
    word = at["word"]
    one_line = magic["escape"] + name == "%spmd"
    if one_line and not _ends_in_option(magic["rest"][: at.start()] + " ranks="):
        return None
    if at["key"]:
        choices: Iterable[str] = _VALUES.get(at["key"], ()) if name in OPTION_NAMES else ()
    elif name == "spmd_auto":
        choices = ("on", "off")
    else:
        bare = (".", "cold", "dry_run", "stop", "strict", *["setup"] * (name == "spmd"))
        keys = (key for key in OPTION_NAMES.get(name, ()) if not (one_line and key == "setup"))
        choices = [key if key.endswith(bare) else key + "=" for key in keys]
        choices += ["now", "off"] * (name == "spmd_keep")
    matches = _starting(word, choices, "param")
    if name in ("spmd_pull", "spmd_keep", "spmd_diff") and at["key"] in (None, "ref"):
        matches += look_up(session.default, Question(Topic.VARIABLES, word), "all").matches
    elif name == "spmd_push" and not at["key"]:
        matches += _starting(word, sorted(v for v in variables if v[:1] != "_"), "instance")
    return Offer(word, matches) if matches else nothing


def _with_paths(options: Offer, line: str) -> Offer:
    magic = _MAGIC_LINE.fullmatch(line)
    if not magic or magic["name"] not in ("spmd_sync", "spmd_fetch", "spmd_run"):
        return options
    prefix, matches = paths.offer(magic["name"], magic["rest"])
    if magic["name"] == "spmd_run" and not re.fullmatch(
        r"(\s+(cold|\S+=\S*))*\s+\S*", magic["rest"]
    ):
        return Offer(prefix, matches)  # what follows the script is its own
    if magic["name"] == "spmd_run" and "=" in prefix:
        return options
    return Offer(prefix, matches + (options.matches if options.prefix == prefix else []))


def _offer_code(code: str, target: RankCode) -> Offer:
    spot = cursor.spot_at_end(code)
    if (latex := _LATEX.search(code)) and not (spot and spot.quote):
        if symbol := latex_symbols.get(latex[0]):
            return Offer(latex[0], [Match(symbol, "latex")])
        return Offer(latex[0], _starting(latex[0], latex_symbols, "latex"))
    if spot is None:
        return Offer("", [])
    topic, prefix = spot.question.topic, spot.question.prefix
    matches = list(look_up(session.default, spot.question, target.ranks).matches)
    if topic is Topic.KEYS:
        matches = list(_as_keys(matches, spot.quote))
    elif topic is Topic.MAGICS and not target.start:
        matches += _starting(prefix, _OUR_MAGICS, "magic")
    elif topic is Topic.NAMES:
        known = {match.text for match in matches}
        certain = (
            *_starting(prefix, spot.unrun_names, "instance"),
            *_starting(prefix, _BUILT_INS, "function"),
            *_starting(prefix, keyword.kwlist, "keyword"),
        )
        matches += (match for match in certain if match.text not in known)
    return Offer(prefix, matches)


def _as_keys(matches: Iterable[Match], quote: str) -> Iterator[Match]:
    for match in matches:
        key = json.loads(match.text)
        if not quote:
            yield Match(repr(key), match.kind)
        elif isinstance(key, str):
            escaped = json.dumps(key, ensure_ascii=False)[1:-1].replace('\\"', '"')
            yield Match(escaped.replace(quote[0], "\\" + quote[0]), match.kind)


def _starting(prefix: str, texts: Iterable[str], kind: str) -> list[Match]:
    return [Match(text, kind) for text in texts if text.startswith(prefix)]


def install(shell: InteractiveShell) -> None:
    typing = Typing(shell)
    Kernel.COMPLETIONS.replace(typing.completions, on=shell.Completer)
    if kernel := getattr(shell, "kernel", None):
        Kernel.INSPECT.replace(typing.inspect, on=kernel)
