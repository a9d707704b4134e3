"""Who takes part, whose turn it is, and what happens to one that fails. It uses a single thread."""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from .contenders import Contender
from .kernel import Failure
from .results import Row

_WORTH_TELLING_S = 4


def timed(*actions: Callable[[], object]) -> float:
    began = time.perf_counter()
    for action in actions:
        action()
    return time.perf_counter() - began


def tell(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def surviving(name: str, rows: Sequence[Row]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  (the table shows it, and the others carry on)
        cause = str(error) if isinstance(error, Failure) else repr(error)
        tell(f"{name} failed: {cause}")
        for row in rows:
            row.failed[name] = " ".join(cause.split())[:200]


@contextlib.contextmanager
def running(contender: Contender) -> Iterator[Contender]:
    try:
        yield contender
        with contextlib.suppress(Failure):
            contender.release()
    finally:
        contender.kernel.close()


def make_ready(contender: Contender) -> None:
    contender.start()
    contender.all_reduce()
    contender.check_all_reduce()
    contender.kernel.family.settle()


class Arena(contextlib.AbstractContextManager):
    def __init__(self, kinds: Sequence[type[Contender]], rounds: int | None) -> None:
        self._kinds, self._rounds = kinds, rounds
        self._chance = random.Random(0)
        self._held: dict[str, Contender] = {}

    def __exit__(self, *_: object) -> None:
        self.clear()

    def rounds(self, usual: int) -> range:
        return range(self._rounds or usual)

    def kinds(self, work: str, rows: Sequence[Row]) -> list[type[Contender]]:
        """Those that can do the work. The rows get the others' reasons."""
        for row in rows:
            row.absent |= {k.name: k.cannot[work] for k in self._kinds if work in k.cannot}
        return [kind for kind in self._kinds if work not in kind.cannot]

    def narrowed(self, kinds: Sequence[type[Contender]], row: Row, reason: str) -> Arena:
        """An arena for these alone. The row gets the reason for the others."""
        self.clear()
        row.absent |= {kind.name: reason for kind in self._kinds if kind not in kinds}
        return Arena([kind for kind in self._kinds if kind in kinds], self._rounds)

    def contested(self, names: Iterable[str], rows: Sequence[Row]) -> list[str]:
        """Unless rounds were asked for, slow work is not repeated for peers that cannot be best."""
        return [n for n in names if self._rounds or not all(row.is_far_behind(n) for row in rows)]

    def turns(self, names: Iterable[str], rows: Sequence[Row]) -> list[str]:
        """One round, in a new order, so that nobody always follows the same contender."""
        left = [name for name in names if name not in rows[0].failed]
        self._chance.shuffle(left)
        return left

    @contextlib.contextmanager
    def turn(self, name: str, rows: Sequence[Row]) -> Iterator[None]:
        began = time.monotonic()
        with surviving(name, rows):
            yield
        if (seconds := time.monotonic() - began) > _WORTH_TELLING_S:
            tell(f"  {name} had a turn of {seconds:.0f} s")
        if name in rows[0].failed and name in self._held:  # it may still be using the CPU
            self._held.pop(name).kernel.close()

    def held(self, work: str, ranks: int, rows: Sequence[Row]) -> dict[str, Contender]:
        """Contenders after their first all_reduce. They are kept for the next work of this size."""
        if any(contender.ranks != ranks for contender in self._held.values()):
            self.clear()
        kinds = self.kinds(work, rows)
        for kind in kinds:
            if kind.name not in self._held:
                with self.turn(kind.name, rows):
                    self._held[kind.name] = kind(ranks)
                    make_ready(self._held[kind.name])
        return {kind.name: self._held[kind.name] for kind in kinds if kind.name in self._held}

    def clear(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._held:
                stack.enter_context(running(self._held.popitem()[1]))
