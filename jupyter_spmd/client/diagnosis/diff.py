"""The calls that make up a diff, in their order."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...options.values import read_option
from ...output.findings import in_order, joined
from ...protocol import diffs
from ...protocol.diffs import MAX_FINDINGS, Compared, Tolerance
from ...protocol.errors import SpmdError
from ...protocol.ranks import Ranks
from ...protocol.work import Procedure
from ..cells.calls import CallFailed, call
from ..cells.pausing import when_free
from ..cells.results import CellError
from ..connection.requests import HubConnection
from .results import Diff

_UNEVEN_REFERENCE = "The reference is not the same on all ranks: {}."


@dataclass(frozen=True)
class Comparing:
    """One diff, with its options."""

    connection: HubConnection
    world: Ranks
    ranks: Ranks
    names: tuple[str, ...]
    reference: str
    tolerance: Tolerance
    strict: bool

    def now(self) -> Diff:
        """During a loop, just before its optimizer steps."""
        with _saying_what_failed():
            found = when_free(self.connection, self.ranks, self._compare, with_gradients=True)
        well = "Nothing differs from the reference" if self.reference else "Nothing differs"
        return self._as_diff(found, well)

    def during(self, run_body: Callable[[], object], show: Callable[[Diff], None]) -> Diff:
        """If the body fails, what was found until then is shown, and its error is raised."""
        with _saying_what_failed():
            self._call(diffs.WatchModules(self.names, self.reference, self.tolerance, self.strict))
        try:
            run_body()
        except BaseException as error:
            with contextlib.suppress(SpmdError):  # the body's own error says more
                if (so_far := self._end_watch()).findings and isinstance(error, CellError):
                    show(self._as_diff(so_far))
            raise
        if (watched := self._end_watch()).findings:
            return self._as_diff(watched)
        with _saying_what_failed():
            after = self._compare()
        both = replace(
            after, tensors=after.tensors + watched.tensors, notes=watched.notes + after.notes
        )
        like = " from the reference" * bool(self.reference)
        lead = (
            "No module goes wrong, and" if watched.tensors else "No module was checked. Otherwise"
        )
        return self._as_diff(both, f"{lead} nothing differs{like}")

    def _call(self, procedure: Procedure[Any], on_one: bool = False) -> list[Compared]:
        ranks = frozenset({min(self.ranks)}) if on_one else self.ranks
        return [each for _, each in sorted(call(self.connection, ranks, procedure).items())]

    def _end_watch(self) -> Compared:
        return _together(sorted(self._call(diffs.EndWatch()), key=lambda each: each.order))

    def _compare(self) -> Compared:
        if not self.reference:
            found = self._digests(self.names)
            if found.wants_samples:
                self._call(diffs.PostSamples(self.names))
                (found,) = self._call(diffs.CompareSamples(), on_one=True)
            return found
        uneven = self._digests((self.reference,)).findings
        weights = [each for each in uneven if not each.name.endswith(".grad")]
        # A gradient that only some ranks have cannot be averaged.
        has_all_ranks = self.ranks == self.world and not any("None on" in e.text for e in uneven)
        options = self.tolerance, self.strict, len(weights) < len(uneven), has_all_ranks
        found = _together(
            self._call(diffs.CompareToReference(self.names[0], self.reference, *options))
        )
        notes = (*(_UNEVEN_REFERENCE.format(each) for each in weights[:1]), *found.notes)
        return replace(found, findings=in_order(found.findings), notes=notes)

    def _digests(self, names: tuple[str, ...]) -> Compared:
        self._call(diffs.PostDigests(names))
        return self._call(diffs.CompareDigests(self.ranks, self.strict), on_one=True)[0]

    def _as_diff(self, found: Compared, all_well: str = "") -> Diff:
        findings = found.findings[:MAX_FINDINGS]
        return Diff(
            findings, found.total, found.tensors, found.notes, self.ranks, found.mesh, all_well
        )


def _together(of_ranks: list[Compared]) -> Compared:
    findings = tuple(joined(finding for each in of_ranks for finding in each.findings))
    # Ranks that have one reason may name other tensors for it, as a pipeline's stages do.
    notes = {note.partition(":")[0]: note for each in of_ranks[::-1] for note in each.notes}
    total = max(len(findings), *(each.total for each in of_ranks))
    compared = max(each.tensors for each in of_ranks)
    return Compared(findings, total, compared, tuple(notes.values()), of_ranks[0].mesh)


@contextlib.contextmanager
def _saying_what_failed() -> Iterator[None]:
    try:
        yield
    except CallFailed as failure:
        raise SpmdError(f"Nothing was compared. {failure}", code=failure.code) from None


def read_names(names: str | Sequence[str], reference: str) -> tuple[str, ...]:
    listed = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
    if not listed:
        raise SpmdError("Name what to compare, as in `%spmd_diff model`.")
    for name in filter(None, (*listed, reference)):
        try:
            compile(name, "", "eval")
        except (SyntaxError, TypeError, ValueError):
            raise SpmdError(
                f"{str(name)[:40]!r} is not a variable on the ranks. Give its name, as text."
            ) from None
    if reference and (len(listed) > 1 or reference in listed):
        raise SpmdError("ref= goes with one other variable, as in `%spmd_diff model ref=plain`.")
    return listed


def read_tolerance(rtol: object, atol: object, reference: str) -> Tolerance:
    given = {name: n for name, n in (("rtol", rtol), ("atol", atol)) if n is not None}
    if given and not reference:
        raise SpmdError("rtol= and atol= go with ref=. Replicas have to be exactly equal.")
    return Tolerance(**{name: read_option(name, _tolerance, n) for name, n in given.items()})


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError("a number that is not negative, such as 1e-3")
