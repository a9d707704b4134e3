"""The parts of a line that may differ between ranks, and the range that covers each."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection
from decimal import Decimal
from itertools import zip_longest

_BAR = r"(?<=%)\|[^|\n]{1,200}\|"
# A dot between digits is a decimal point, except in versions and addresses such as 10.0.0.1.
_FIELD = re.compile(
    rf"""(?=[-+0-9|\x1b])(
        \x1b\[[0-9;]*m                          # a colour code, whose digits are no number
      | {_BAR}
      | (?<![0-9:])(?:[0-9]{{4}}[-/][0-9]{{2}}[-/][0-9]{{2}}[ T])?
        [0-9]{{1,2}}:[0-9]{{2}}:[0-9]{{2}}(?:[.,][0-9]{{1,9}})?(?![0-9]|:[0-9])
      | (?<=[\[<])[0-9]{{2}}:[0-9]{{2}}(?=[<,])  # tqdm's minutes and seconds
      | \b0x[0-9a-fA-F]+
      | (?:(?<![\w.)\]])[-+])?
        (?: (?<![0-9.,\[(])[0-9]{{1,3}}(?:,[0-9]{{3}})+(?:\.[0-9]+)?(?![0-9])
          | (?<=[\[(])[0-9]{{1,3}}(?:,[0-9]{{3}})+(?=[ /])  # else it is a shape, as in [4,128]
          | (?<![0-9.])[0-9]+\.[0-9]+(?!\.?[0-9])
          | [0-9]+(?:\.(?=[\],)]|\ +-?[0-9]))?  # tensors print whole floats as `3.`
        )
        (?:[eE][-+]?[0-9]{{1,3}}(?!\w))?
    )""",
    re.VERBOSE,
)
_PROGRESS_BAR = re.compile(_BAR)
_ROUGH_NUMBER = re.compile(r"[0-9](?:x[0-9a-f]+|[0-9.,:eE+-]*)|nan|inf|NaN|Inf|#")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_FRACTION = re.compile(r"[.,][0-9]+$")
# Megatron ends every line with its `number of nan iterations`.
NOT_FINITE = re.compile(
    r"(?=[-nNiI])(?:(?<![\w./])|(?<=[0-9]m))(?<!of )-?(?:nan|NaN|NAN|inf|Inf|Infinity)(?![\w/])"
)


class Kind(enum.Enum):
    COLOUR = enum.auto()
    BAR = enum.auto()
    CLOCK = enum.auto()
    ADDRESS = enum.auto()
    NUMBER = enum.auto()


def outline(text: str) -> str:
    """`text` without its numbers or padding: equal for lines that one `print` wrote.

    It counts `nan` as a number, so a rank that printed one stays in step with the others.
    """
    if "%|" in text:
        text = _PROGRESS_BAR.sub("|", text)
    return _ROUGH_NUMBER.sub("#", text).replace("-#", "#").replace(" ", "")


def zero_digits(text: str) -> str:
    """It is far quicker than `outline`, and leaves everything in its place."""
    return text.translate(_DIGITS_TO_ZERO)


def rough_numbers(text: str) -> list[str]:
    """What stands in a line for each `#` of its outline."""
    return _ROUGH_NUMBER.findall(_PROGRESS_BAR.sub("|", text) if "%|" in text else text)


def split(text: str) -> list[str]:
    """Fields are at the odd places."""
    return _FIELD.split(text)


def kind_of(field: str) -> Kind:
    if field[0] in "\x1b|":
        return Kind.BAR if field[0] == "|" else Kind.COLOUR
    return Kind.CLOCK if ":" in field else Kind.ADDRESS if "x" in field else Kind.NUMBER


def value_of(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def span(fields: Collection[str]) -> str:
    """One text for several different fields of one kind."""
    match kind_of(next(iter(fields))):
        case Kind.BAR:
            cells = map(set, zip_longest(*(bar[1:-1] for bar in fields), fillvalue=" "))
            return "|" + "".join(cell.pop() if len(cell) == 1 else "▒" for cell in cells) + "|"
        case Kind.CLOCK:
            return _clock_span(fields)
        case Kind.ADDRESS:
            ordered = sorted(sorted(fields), key=lambda address: int(address, 16))
        case _:
            ordered = sorted(sorted(fields), key=value_of)
    return f"{ordered[0]}…{ordered[-1]}"


def _clock_span(clocks: Collection[str]) -> str:
    """`07:35:31,4··` or `07:35:31…33 `: as wide as one time stamp, so that the log lines up."""
    ordered = sorted(clocks, key=lambda clock: (clock.index(":"), clock))
    if ordered[0].startswith("00:") and ordered[-1].startswith("23:"):  # around midnight
        ordered.sort(key=lambda clock: clock < "12")
    first, last = ordered[0], ordered[-1]
    if last.startswith(("0:", "00:")) and not first.startswith("23:"):  # a duration
        return f"{first}…{last}"
    width = len(first)
    agreed = next(first[:n] for n in range(width, -1, -1) if last.startswith(first[:n]))
    first, last = _FRACTION.sub("", first), _FRACTION.sub("", last)
    if first == last:
        return agreed.ljust(width, "·")
    # The end leaves out all but its seconds, or else its date, if the start has the same.
    shared = next(n for n in (len(last) - 2, max(0, len(last) - 8), 0) if first[:n] == last[:n])
    return f"{first}…{last[shared:]}".ljust(width)
