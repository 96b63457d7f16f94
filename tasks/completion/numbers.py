"""What a cell's text means: a number in one of two conventions, a gap, or a word."""

import math
import re
from typing import Literal

Decimal = Literal["point", "comma"]

_GAPS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "—", ".", ".."}
_SPACES = " '’\u00a0\u202f"
_PATTERNS = {
    decimal: re.compile(
        rf"(?P<sign>[-+−]?)(?=[{mark}]?\d)(?P<whole>[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)"
        rf"(?P<rest>(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?)",
        re.ASCII,
    )
    for decimal, mark, group in (("point", ".", ","), ("comma", ",", "."))
}


def plain_number(cell: str, decimal: Decimal) -> str | None:
    """The same digits with a decimal point and no grouping, or None for anything but a finite number."""
    match = _PATTERNS[decimal].fullmatch(cell.strip())
    if match is None:
        return None
    text = match["sign"].replace("−", "-") + re.sub(r"\D", "", match["whole"]) + match["rest"].replace(",", ".")
    return text if math.isfinite(float(text)) else None


def rough_value(cell: str) -> float | None:
    """A cell's number before the file's convention is known."""
    text = plain_number(cell, "point") or plain_number(cell, "comma")
    return None if text is None else float(text)


def is_gap(cell: str) -> bool:
    return cell.strip().lower() in _GAPS


def is_word(cell: str) -> bool:
    return not is_gap(cell) and rough_value(cell) is None
