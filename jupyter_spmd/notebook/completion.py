"""Tab completion of the magics' options."""

from __future__ import annotations

import re

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)

from .magics import OPTION_NAMES

_AT_AN_OPTION = re.compile(r"\s*(%%?)(\w+)\s+(?:.*\s)?(\w*)")


@context_matcher(identifier="jupyter_spmd.options")  # type: ignore[untyped-decorator]
def complete_options(context: CompletionContext) -> SimpleMatcherResult:
    match = _AT_AN_OPTION.fullmatch(context.text_until_cursor)
    if not match or match[1] + match[2] == "%spmd":  # what follows that one is code
        return {"completions": []}
    spelt = (
        name if name.endswith((".", "cold", "dry_run")) else name + "="
        for name in OPTION_NAMES.get(match[2], ())
    )
    found = [SimpleCompletion(text, type="param") for text in spelt if text.startswith(match[3])]
    return {"completions": found, "suppress": bool(found)}
