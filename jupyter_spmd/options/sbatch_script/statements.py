"""Cutting a shell script into its top-level statements."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_IN_CODE = re.compile(
    r"""(?P<comment>(?<![^\s;])\#[^\n]*) | \\. | '[^']*' | <<<
      | <<-?[ \t]*\\?['"]?(?P<heredoc>[A-Za-z_]\w*)['"]?
      | (?P<open>\$\{|\(|"|`|') | (?P<close>[)}]) | (?P<joint>(?:&&|\|\|?)\s*) | (?P<end>[\n;])
      | (?P<word>[^\s;()}"'`\\$<&|]+)""",
    re.VERBOSE | re.DOTALL,
)
_IN_QUOTES = re.compile(r'\\.|(?P<open>\$\(|\$\{|`|")', re.DOTALL)
_IN_BRACES = re.compile(r"""\\.|'[^']*'|(?P<open>\$\(|\$\{|")|(?P<close>\})""", re.DOTALL)
_CLOSERS = {"(": ")", "$(": ")", "${": "$}", '"': '"', "`": "`", "'": "'", "{": "}"}
_BLOCKS = {"if": "fi", "case": "esac", **dict.fromkeys(("for", "while", "until"), "done")}
_BEFORE_A_COMMAND = ("then", "do", "else", "elif", "!", "function", "{", *_BLOCKS)


class Statement(NamedTuple):
    line: int
    text: str  # without its comments


class Unclosed(Exception):
    """Its text says what is missing."""


def statements(script: str) -> Iterator[Statement]:
    """A block, such as an `if` or a function, is one statement."""
    script += "\n"
    awaited, heredocs, pieces = list[str](), list[str](), list[str]()
    at = copied = 0
    line, is_command = 1, True
    while token := _pattern(awaited).search(script, at):
        at, kind, text = token.end(), token.lastgroup, token[0]
        if awaited and text == awaited[-1].lstrip("$") and (kind != "word" or is_command):
            awaited.pop()
        elif kind == "open" or (is_command and text == "{"):
            awaited.append(_CLOSERS[text])
        elif kind == "word" and is_command and text in _BLOCKS:
            awaited.append(_BLOCKS[text])
        elif kind == "heredoc":
            heredocs.append(token[kind])
        elif kind == "comment":
            pieces.append(script[copied : token.start()])
            copied = at
        while text == "\n" and heredocs:
            ending = re.compile(rf"^\t*{(name := heredocs.pop(0))}\n", re.MULTILINE)
            if not (found := ending.search(script, at)):
                raise Unclosed(f"line {line}: its <<{name} has no end")
            at = found.end()
        is_command = kind in ("end", "joint", "open", "close") or text in _BEFORE_A_COMMAND
        if kind == "end" and not awaited:
            whole = "".join((*pieces, script[copied:at]))
            if code := whole.strip().removesuffix(";").strip():
                yield Statement(line, code)
            line, pieces, copied = line + whole.count("\n"), [], at
    if awaited:
        raise Unclosed(
            f"line {line}: what begins there is never closed by {awaited[0].lstrip('$')}"
        )


def _pattern(awaited: list[str]) -> re.Pattern[str]:
    return (
        _IN_QUOTES if awaited[-1:] == ['"'] else _IN_BRACES if awaited[-1:] == ["$}"] else _IN_CODE
    )
