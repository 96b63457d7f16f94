"""Classify a cell's text as a number (with a decimal point or comma), a gap (a missing value), or a word."""

import math
import re
from collections.abc import Iterable
from typing import Literal

Decimal = Literal["point", "comma"]

_GAPS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "—", ".", ".."}
GAP_SPELLINGS = {"NaN", *(spell(gap) for gap in _GAPS for spell in (str.lower, str.upper, str.title))}
_PLAIN_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d+)?", re.ASCII)
_GROUP_SEPARATORS = " '’\u00a0\u202f"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"(?P<sign>[-+−]?)(?=[{mark}]?\d)(?P<whole>[1-9]\d{{0,2}}(?:[{group}{_GROUP_SEPARATORS}]\d{{3}})+|\d*)"
        rf"(?P<rest>(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?)",
        re.ASCII,
    )
    for decimal, mark, group in (("point", ".", ","), ("comma", ",", "."))
}


def plain_number(cell: str, decimal: Decimal) -> str | None:
    """Rewrite a number with a decimal point and no thousands separators. Returns None unless it is a finite number."""
    if decimal == "point" and _PLAIN_NUMBER.fullmatch(cell):
        return cell
    match = _NUMBER_PATTERNS[decimal].fullmatch(cell.strip())
    if match is None:
        return None
    text = match["sign"].replace("−", "-") + re.sub(r"\D", "", match["whole"]) + match["rest"].replace(",", ".")
    return text if math.isfinite(float(text)) else None


def rough_value(cell: str) -> float | None:
    """Parse a cell before the file's decimal mark is known, trying a point and then a comma. None if not a number."""
    text = plain_number(cell, "point") or plain_number(cell, "comma")
    return None if text is None else float(text)


def is_gap(cell: str) -> bool:
    """Whether the cell is empty or a standard missing-value marker, such as `NA`."""
    return cell.strip().lower() in _GAPS


def is_word(cell: str) -> bool:
    """Whether the cell is neither a gap nor a number."""
    return not is_gap(cell) and rough_value(cell) is None


class Codes:
    """The user's missing-value codes. A number matches in any format, and a word in any letter case."""

    def __init__(self, codes: Iterable[object] = ()) -> None:
        self.given = [str(code).strip() for code in codes]
        self.numbers = {value for value in map(rough_value, self.given) if value is not None}
        self.words = {code.lower() for code in self.given if rough_value(code) is None}

    def marks_gap(self, cell: str) -> bool:
        """Whether the cell is a standard gap or one of the user's codes."""
        return is_gap(cell) or cell.strip().lower() in self.words or rough_value(cell) in self.numbers
