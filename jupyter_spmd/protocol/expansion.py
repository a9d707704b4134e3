"""`$VAR`, `${VAR}` and a leading `~` in paths and `env` values, which mean the cluster's.

`$$` is a literal `$` and `$~` a literal `~`. No command is ever substituted.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

_REFERENCE = re.compile(r"\A~(?=/|\Z)|\$([$~])|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)


def literal(text: str) -> str:
    """A template that expands to exactly `text`."""
    return re.sub(r"\$|\A~", r"$\g<0>", text)


def expand(template: str, env: Mapping[str, str]) -> str:
    return "".join(text + (env.get(name, "") if name else "") for text, name in _parts(template))


def unset_in(templates: Iterable[str], env: Mapping[str, str]) -> list[str]:
    return [name for each in templates for _, name in _parts(each) if name and name not in env]


def shell_word(template: str) -> str:
    """One word of shell that expands as `expand` would."""
    words = (
        (shlex.quote(text) if text else "") + (f'"${{{name}}}"' if name else "")
        for text, name in _parts(template)
    )
    return "".join(words) or "''"


def _parts(template: str) -> Iterator[tuple[str, str | None]]:
    """Pairs of literal text and the name of the variable that follows it."""
    end = 0
    for match in _REFERENCE.finditer(template):
        text, end = template[end : match.start()], match.end()
        if match[1]:
            yield text + match[1], None
        else:
            yield text, match[2] or match[3] or "HOME"
    yield template[end:], None
