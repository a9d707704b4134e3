"""What a diff has to say beside its findings."""

from __future__ import annotations

from collections import defaultdict


class Notes:
    """One sentence for all the names that have one reason."""

    def __init__(self) -> None:
        self._names = defaultdict[tuple[str, str], dict[str, None]](dict)

    def skip(self, name: str, why: str) -> None:
        self._names["Not compared, since", f"{why}"][name] = None

    def allow(self, name: str, why: str) -> None:
        self._names["No finding without `strict`, since", why][name] = None

    def sentences(self) -> tuple[str, ...]:
        return tuple(f"{lead} {why}: {_some([*of])}." for (lead, why), of in self._names.items())


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")
