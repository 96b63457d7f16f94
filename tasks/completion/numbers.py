"""What a cell's text means: a number in one of two conventions, a gap, or a word."""

import math
import re
from collections.abc import Iterable
from typing import Literal

Decimal = Literal["point", "comma"]

_GAPS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "—", ".", ".."}
GAP_SPELLINGS = {"NaN", *(spell(gap) for gap in _GAPS for spell in (str.lower, str.upper, str.title))}
_PLAIN = re.compile(r"-?\d{1,20}(?:\.\d+)?", re.ASCII)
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
    if decimal == "point" and _PLAIN.fullmatch(cell):
        return cell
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


class Codes:
    """The user's own marks for a gap. A number stands for all its spellings, and a word for any letter case."""

    def __init__(self, codes: Iterable[object] = ()) -> None:
        self.given = [str(code).strip() for code in codes]
        self.numbers = {value for value in map(rough_value, self.given) if value is not None}
        self.words = {code.lower() for code in self.given if rough_value(code) is None}

    def marks_gap(self, cell: str) -> bool:
        return is_gap(cell) or cell.strip().lower() in self.words or rough_value(cell) in self.numbers
