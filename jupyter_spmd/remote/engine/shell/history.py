"""What a rank remembers of its cells, which must not grow for as long as it lives."""

from __future__ import annotations

import linecache
import re
from collections import deque
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.history import HistoryManager

CELLS_KEPT = 1000
_MAY_RUN_LATER = re.compile(r"\b(def|class|lambda)\b")


class RecentHistory(HistoryManager):
    """`In`, `_i7` and `%history` have the text of the latest cells."""

    # Not traits, which are slow to set, as each cell does.
    _i00: Any = ""
    _i: Any = ""
    _ii: Any = ""
    _iii: Any = ""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._names: deque[str] = deque()

    def store_inputs(self, line_num: int, source: str, source_raw: str | None = None) -> None:
        super().store_inputs(line_num, source, source_raw)
        self.db_input_cache.clear()  # there is no database to write it to
        self._names.append(f"_i{line_num}")
        if len(self._names) > CELLS_KEPT:
            assert self.shell is not None
            oldest = self._names.popleft()
            for namespace in (self.shell.user_ns, self.shell.user_ns_hidden):
                namespace.pop(oldest, None)
            for texts in (self.input_hist_parsed, self.input_hist_raw):
                if len(texts) > CELLS_KEPT:
                    texts[-CELLS_KEPT - 1] = ""


class ForgetfulCompiler(CachingCompiler):
    """It keeps the lines of the latest cells, and of all that define something."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._passing: dict[str, None] = {}

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        name: str = super().cache(transformed_code, number, raw_code)
        if not _MAY_RUN_LATER.search(transformed_code):
            self._passing.pop(name, None)
            self._passing[name] = None
            if len(self._passing) > CELLS_KEPT:
                del self._passing[oldest := next(iter(self._passing))]
                linecache.cache.pop(oldest, None)
                self._filename_map.pop(oldest, None)
        return name
