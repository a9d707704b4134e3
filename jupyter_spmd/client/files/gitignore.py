"""What `.gitignore` files exclude, as git decides it, with no need for git or a repository."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...protocol.errors import SpmdError

_LINE = re.compile(r"(?P<negated>!?)(?P<glob>(?:\\.|[^\\])*?)(?P<folder>/?) *")
_CLASSES = {  # which pathspec lacks
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_CLASS = re.compile(rf"\[:({'|'.join(_CLASSES)}):\]")


@dataclass(frozen=True)
class _Rule:
    """pathspec also matches all that is below a match, which is wrong after a `!`. git judges each
    level by itself, so the name and the depth have to fit too."""

    base: int  # the length of its folder's path
    ignores: bool
    folders_only: bool
    name: re.Pattern[str]
    path: re.Pattern[str] | None  # None if it applies at any depth
    depth: int | None

    def fits(self, path: str, is_folder: bool) -> bool:
        if self.folders_only and not is_folder:
            return False
        below = path[self.base :]
        return not self.path or (
            self.depth in (None, below.count("/")) and bool(self.path.search(below))
        )


@dataclass(frozen=True)
class Rules:
    """Those that hold in one folder, the strongest first."""

    _rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, folder: Path) -> Rules:
        """From the repository's top. With none, from below the home folder, whose own are for
        dotfiles, unless that is where the notebook is."""
        chain = [folder, *folder.parents]
        top = next((each for each in chain if (each / ".git").exists()), None)
        home = Path.home().resolve()
        rules = cls()
        if top:
            chain = chain[: chain.index(top) + 1]
            rules = rules._with(top / ".git" / "info" / "exclude", top)
        elif home in chain:
            chain = chain[: chain.index(home) + (Path.cwd().resolve() == home)]
        for parent in reversed(chain[1:]):
            rules = rules.within(parent)
        return rules

    def within(self, folder: Path) -> Rules:
        return self._with(folder / ".gitignore", folder)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        name, text = path.name, path.as_posix()
        for rule in self._rules:
            if rule.name.search(name) and rule.fits(text, is_folder):
                return rule.ignores
        return False

    def _with(self, file: Path, folder: Path) -> Rules:
        try:
            text = file.read_bytes().decode("utf-8-sig", "surrogateescape")
        except OSError:  # git carries on too
            return self
        if "\0" in text:  # as Windows PowerShell's `>` writes it
            raise SpmdError(
                f"{file} is not UTF-8 text, so it would exclude nothing, here or in git. "
                "Save it as UTF-8."
            )
        own = list(_parse(text, len(folder.as_posix().rstrip("/")) + 1))
        return Rules((*reversed(own), *self._rules))


def _parse(text: str, base: int) -> Iterator[_Rule]:
    for line in re.split("\r?\n" if "\n" in text else "\r", text):
        if line.startswith("#") or not (match := _LINE.fullmatch(line)):
            continue
        glob = _CLASS.sub(lambda found: _CLASSES[found[1]], match["glob"])
        *folders, last = glob.removeprefix("/").split("/")
        name, path = last and _compile(last), _compile(glob.removeprefix("/"))
        if name and path:
            depth = None if "**" in (*folders, last) else len(folders)
            anchored = path if "/" in glob else None
            yield _Rule(base, not match["negated"], bool(match["folder"]), name, anchored, depth)


def _compile(glob: str) -> re.Pattern[str] | None:
    try:
        patterns = GitIgnoreSpec.from_lines([f"/{glob}"]).patterns
    except (ValueError, re.error):  # to git, a malformed pattern matches nothing
        return None
    regex: re.Pattern[str] | None = getattr(next(iter(patterns)), "regex", None)
    return regex
