"""Reading a magic's line: `key=value` words, shell-style quoting and the notebook's `{name}`."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...protocol.errors import SpmdError
from ...protocol.expansion import literal
from .torchrun_line import without_launcher

MAX_LINE_CHARS = 200_000

_PIECE = re.compile(
    r"""(?P<space>\s+)
      | '(?P<single>[^']*)'
      | "(?P<double>(?:\\.|[^"\\])*)"
      | (?P<bare>(?:\\[\s'"]|[^\s'"])+)
      | (?P<unclosed>['"])""",
    re.VERBOSE | re.DOTALL,
)
_QUOTES = {"bare": "", "single": "'", "double": '"'}
_KEY = re.compile(r"(-{0,2}[A-Za-z_][\w.-]*)=")
_SHORT_FLAG = re.compile(r"(-[A-Za-z])([0-9].*)?")
# A backslash escapes only what would otherwise be special, so Windows paths need no doubling.
_SPECIAL = re.compile(
    r"""\\(?P<escaped>[\s'"$])|\{\{(?P<braced>\w+)\}\}|(?<!\$)\{(?P<name>[^\W\d]\w*)\}"""
)
_EXPRESSION = re.compile(r"(?<![${])\{(?P<name>[^\W\d]\w*)[-.\[(*/+!:][^{}]{0,200}\}")
_LEADING_OPTION = re.compile(
    r"""\s*(?P<option>(?:--(?:ranks?|wait|view|at)\s+|(?:--)?(?:ranks?|wait|view|at)\s*=\s*)
        (?P<quote>['"]?)
        (?:all|leaders|merged|plot|ranks|now|step|true|false|yes|no|on|off
          |[0-9]+(?:[,-]\s*[0-9]+)*|\[[0-9, -]*\]|\{\w+\})
        (?P=quote))(?P<code>[\s;].*|)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)

_MISTYPED_OPTION = re.compile(r"\s*(?P<option>-{0,2}\w+=[\w,.:-]+)\s+(?P<code>\S.*)", re.DOTALL)
# What only a shell could work out, unless it is quoted.
_SUBSTITUTION = re.compile(
    r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.
      | (?P<found>\$\((?P<command>(?:[^()]|\([^()]*\))*)\)
                 |`(?P<ticked>[^`]*)`|\$\{\w+[-:#%/][^}]*\})""",
    re.VERBOSE | re.DOTALL,
)
_MARK = "\0"  # its number stands between two of these while the line is split
_MARKED = re.compile(f"{_MARK}([0-9]+){_MARK}")


@dataclass(frozen=True)
class Piece:
    text: str
    quote: str  # "bare", "single" or "double"


@dataclass(frozen=True)
class Word:
    key: str | None
    pieces: tuple[Piece, ...]

    @property
    def as_typed(self) -> str:
        return "".join(f"{_QUOTES[p.quote]}{p.text}{_QUOTES[p.quote]}" for p in self.pieces)

    def value(self, namespace: Mapping[str, Any], expands: bool = False) -> str:
        """With `expands`, a template in which only what the user left unquoted will expand."""
        text = "".join(piece.text for piece in self.pieces if piece.quote != "single")
        for found in _EXPRESSION.finditer(text):
            if found["name"] in namespace:
                raise SpmdError(
                    f"{found[0][:40]} is an expression, and only a plain {{name}} is filled in. "
                    "Assign it to a variable first, or single-quote it for the text itself."
                )
        return "".join(_render(piece, namespace, expands) for piece in self.pieces)


@dataclass(frozen=True)
class ScriptLine:
    options: str  # ours, as a line for `read_options`
    script: str  # a file, or a module's name. It and the arguments are expansion templates.
    is_module: bool
    arguments: tuple[str, ...]
    implied: tuple[str, ...] = field(default=(), compare=False)  # options that torchrun takes as 1


def split_script_line(
    line: str, namespace: Mapping[str, Any], magic: str, switches: Collection[str] = ()
) -> ScriptLine:
    """`[OPTIONS] [torchrun FLAGS] FILE ARGS`, or `-m MODULE ARGS`.

    `switches` are the options that need no value. torchrun's flags become our options.
    """
    found: list[re.Match[str]] = []

    def mark(match: re.Match[str]) -> str:
        found.extend([match] if match["found"] else [])
        return f"{_MARK}{len(found) - 1}{_MARK}" if match["found"] else match[0]

    marked = _SUBSTITUTION.sub(mark, line[: MAX_LINE_CHARS + 1])
    words = [Word(None, (*pieces,)).as_typed for pieces in _split(marked)]
    try:
        options, is_module, command, implied = without_launcher(words, magic, switches)
    except SpmdError as error:
        raise SpmdError(_MARKED.sub(lambda at: found[int(at[1])][0], str(error))) from None
    if left := _MARKED.search(" ".join([*options, *command])):
        raise _needs_a_shell(found[int(left[1])], magic)
    script, *arguments = [text for word in command for text in _arguments(word, namespace)] or [""]
    return ScriptLine(" ".join(options), script, is_module, tuple(arguments), implied)


def _needs_a_shell(match: re.Match[str], magic: str) -> SpmdError:
    command = match["command"] or match["ticked"] or f"echo {match[0]}"
    command = f"echo {match[0]}" if command.startswith("(") else command  # arithmetic
    line = f"{match.string[: match.start()]}{{value}}{match.string[match.end() :]}".strip()
    return SpmdError(
        f"No shell reads a %{magic} line, so {match[0][:80]} would not be filled in. Quote it for "
        f"the text itself, or write:\n    [value] = !{command}\n    %{magic} {line[:2000]}"
    )


def _arguments(typed: str, namespace: Mapping[str, Any]) -> list[str]:
    """One, unless it is nothing but the `{name}` of a list."""
    if (alone := _SPECIAL.fullmatch(typed)) and isinstance(
        items := namespace.get(alone["name"] or ""), list | tuple
    ):
        return [literal(str(item)) for item in items]
    template = Word(None, (*_split(typed)[0],)).value(namespace, True)
    for name in filter(namespace.__contains__, filter(None, re.findall(r"\$\$|\$(\w+)", template))):
        raise SpmdError(
            f"${name} would be an environment variable of the ranks. Write {{{name}}} for the "
            f"notebook's variable, or ${{{name}}} if you mean theirs."
        )
    return [template]


def split_words(line: str) -> list[Word]:
    words = [_with_key(pieces) for pieces in _join(_split(line))]
    for at, word in enumerate(words[:-1]):  # `--time 2:00:00`
        flag = word.pieces[0].text if word.key is None and word.pieces else ""
        following = words[at + 1]
        if (
            flag.startswith("--")
            and following.key is None
            and not following.pieces[0].text.startswith("--")
            and not _short_flag(following)
        ):
            words[at : at + 2] = Word(flag, following.pieces), Word(None, ())
    return [word for word in words if word.key or word.pieces]


def split_leading_options(line: str) -> tuple[str, str]:
    """The options and the code of a one-line `%spmd`, where `ranks=0` could be either."""
    options = []
    while match := _LEADING_OPTION.fullmatch(line):
        # These words have become options since the first release, in which they were code.
        is_newer = re.match(r"at\b|.*\b(plot|now|step)$", match["option"], re.IGNORECASE)
        if (is_newer or re.match(r"\w+\s", match["option"])) and parse(line.strip()):
            break
        if match["code"].lstrip()[:1] in ("", ";"):
            raise SpmdError(
                f"`{match['option']}` could be an option or an assignment. For the option, write "
                f"`%spmd {match['option']} CODE` with no semicolon. To assign, put spaces around "
                "the `=`."
            )
        options.append(re.sub(r"(?<=,)\s+", "", match["option"]))
        line = match["code"].strip()
    # No Python begins so, and its error would not say that the option is at fault.
    if (match := _MISTYPED_OPTION.fullmatch(line)) and not parse(line.strip()):
        code = match["code"]
        if parse(code) or code.startswith(("%", "!")):
            return " ".join([*options, match["option"]]), code
    return " ".join(options), line


def parse(source: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # running it will give them
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def read_options(
    line: str,
    namespace: Mapping[str, Any],
    name_of: Callable[[str], str],
    is_switch: Callable[[str], bool] = lambda _: False,
    expands: Callable[[str], bool] = lambda _: False,
) -> dict[str, str]:
    """A line of nothing but options. `name_of` knows their spellings and refuses unknown ones."""
    options: dict[str, str] = {}
    for word in _with_short_flags(split_words(line)):
        if word.key:
            name = name_of(word.key)
            value = word.value(namespace, expands(name))
        else:
            name, value = _bare_option(word.value(namespace), options, name_of, is_switch), "true"
        if options.setdefault(name, value) != value:
            raise SpmdError(f"{name}= is given twice, with different values. Keep one.")
    return options


def _short_flag(word: Word) -> re.Match[str] | None:
    is_bare = word.key is None and len(word.pieces) == 1 and word.pieces[0].quote == "bare"
    return _SHORT_FLAG.fullmatch(word.pieces[0].text) if is_bare else None


def _with_short_flags(words: list[Word]) -> Iterator[Word]:
    """`-N 2` and `-N2` as `-N=2`."""
    words = words[::-1]
    while words:
        word = words.pop()
        if (flag := _short_flag(word)) and flag[2]:
            word = Word(flag[1], (Piece(flag[2], "bare"),))
        elif flag and words and words[-1].key is None and words[-1].pieces[0].text[:1] != "-":
            word = Word(flag[1], words.pop().pieces)
        yield word


def _bare_option(
    text: str,
    earlier: Mapping[str, str],
    name_of: Callable[[str], str],
    is_switch: Callable[[str], bool],
) -> str:
    try:
        name = name_of(text)
    except SpmdError as error:
        if not earlier or text.startswith("-") or is_switch(list(earlier)[-1]):
            raise
        previous = list(earlier)[-1]
        raise SpmdError(
            f'{error} If it belongs to {previous}=, quote the value: {previous}="... {text[:40]}".'
        ) from None
    if not is_switch(name):
        raise SpmdError(f"{name} needs a value: write {name}=...")
    return name


def _split(line: str) -> list[list[Piece]]:
    if len(line) > MAX_LINE_CHARS:
        raise SpmdError(f"A magic's line is limited to {MAX_LINE_CHARS:,} characters.")
    words: list[list[Piece]] = [[]]
    for match in _PIECE.finditer(line):
        kind = str(match.lastgroup)
        if kind == "unclosed":
            raise SpmdError(
                f"The quote {match[0]} is never closed, at: {line[match.start() :][:40]}"
            )
        if kind == "bare" and not words[-1] and match[0].startswith("#"):
            break
        if kind == "bare" and re.search("(^|=)[“”‘’]", match[0]):
            raise SpmdError(
                f"{match[0][:40]} has a typographic quote. Use a plain \" or ' instead."
            )
        if kind == "space":
            words.append([])
        else:
            words[-1].append(Piece(match[kind], kind))
    return [word for word in words if word]


def _join(words: list[list[Piece]]) -> list[list[Piece]]:
    """Mend `nodes = 2`, `ranks=0, 2`, and the commas of `nodes=2, gpus=4`."""
    joined: list[list[Piece]] = []
    for word in words:
        end = joined[-1][-1].text if joined and joined[-1][-1].quote == "bare" else ""
        start = word[0].text if word[0].quote == "bare" else ""
        new_option = bool(_KEY.match(start)) or start.startswith("--")
        continues = not new_option and (
            end.endswith("=") or (end.endswith(",") and start[:1].isdigit())
        )
        if end and (start.startswith("=") or continues):
            joined[-1][-1:] = [Piece(end + start, "bare"), *word[bool(start) :]]
            continue
        if end.endswith(","):
            joined[-1][-1] = Piece(end[:-1], "bare")
        joined.append(word)
    return joined


def _with_key(pieces: list[Piece]) -> Word:
    if pieces[0].quote == "bare" and (match := _KEY.match(pieces[0].text)):
        return Word(match[1], (Piece(pieces[0].text[match.end() :], "bare"), *pieces[1:]))
    return Word(None, tuple(pieces))


def _render(piece: Piece, namespace: Mapping[str, Any], expands: bool) -> str:
    single = piece.quote == "single"

    def replace(match: re.Match[str]) -> str:
        if match["braced"]:
            return f"{{{match['braced']}}}"
        if match["escaped"]:
            return (
                match[0] if single else literal(match["escaped"]) if expands else match["escaped"]
            )
        if match["name"] not in namespace:
            raise SpmdError(
                f"{match[0]} names no variable of the notebook. "
                f"Define {match['name']}, or write {{{match[0]}}} for the text itself."
            )
        return str(namespace[match["name"]])

    text = _SPECIAL.sub(replace, piece.text)
    return literal(text) if single and expands else text
