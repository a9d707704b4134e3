"""Wording and ordering a diff's findings, which the ranks and the notebook both do."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from ..protocol.findings import Finding
from ..protocol.ranks import Ranks, format_ranks, name_ranks

_RANKS_AND_AMOUNT = re.compile(r" on ranks? [0-9,-]*[0-9](, by up to \S*[^\s.])?")


def in_brackets(ranks: Ranks) -> str:
    return f"[{format_ranks(ranks)}]"


def not_finite_on(name: str, subject: str, value: str, ranks: Ranks) -> Finding:
    return Finding(
        "not finite", name, ranks, f"{subject} is not finite ({value}) on {name_ranks(ranks)}"
    )


def unlike_reference(name: str, subject: str, ranks: Ranks, amount: float | None = None) -> Finding:
    text = f"{subject} differs from the reference on {name_ranks(ranks)}{_by(amount)}"
    return Finding("reference", name, ranks, text, amount)


def with_amount(finding: Finding, amount: float, is_exact: bool) -> Finding:
    return replace(finding, amount=amount, text=finding.text + _by(amount, is_exact))


def _by(amount: float | None, is_exact: bool = True) -> str:
    if amount is None:
        return ""
    number = re.sub(r"e\+?(-?)0?", r"e\1", f"{amount:.1e}").removesuffix("e0")
    return f", by up to {number}" if is_exact else f", by {number} or more"


def joined(findings: Iterable[Finding]) -> list[Finding]:
    """Those that differ only in their ranks and amounts become one, in the place of the first."""
    alike: dict[str, list[Finding]] = {}
    for each in findings:
        alike.setdefault(_RANKS_AND_AMOUNT.sub("", each.text), []).append(each)
    return list(map(_as_one, alike.values()))


def _as_one(alike: list[Finding]) -> Finding:
    ranks = frozenset[int]().union(*(each.ranks for each in alike))
    amount = max((each.amount for each in alike if each.amount is not None), default=None)
    text = _RANKS_AND_AMOUNT.sub(f" on {name_ranks(ranks)}{_by(amount)}", alike[0].text)
    return replace(alike[0], ranks=ranks, amount=amount, text=text)


def in_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """What is not finite leads, then what has no amount, and then the largest difference.

    Gradients come last in each part, since wrong weights would explain them.
    """
    return tuple(
        sorted(
            findings,
            key=lambda each: (
                each.kind != "not finite",
                each.name.endswith(".grad"),
                -(math.inf if each.amount is None else each.amount),
            ),
        )
    )
