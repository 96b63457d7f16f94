"""Detect which columns of a wide table hold quantities to complete. The others are copied to the output unchanged."""

import re
from collections.abc import Sequence

import numpy as np

from curvrl.tasks.completion.numbers import rough_value

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|zip|(zip|post|postal)[ _.-]?code|plz|sku)|unnamed: 0)|.*[a-z](Id|ID)")
#: A column of whole numbers with one of these names holds identifiers or dates.
_CODE_NAME = re.compile(
    r"(?i:(.*[ _.-])?(code|key|(tele)?phone|mobile|fax|isbn|ean|barcode|fips|serial|account|date|timestamp))"
    r"|(?i:day|month|week|(phone|serial|account|order|invoice|part|house|room)[ _.-]?(number|no|nr)\.?)"
)
#: These names mean identifiers only if no number repeats: "index" could also be a price index.
_COUNTER_NAME = re.compile(r"index|no\.?|nr\.?|#|row|user|item|customer|name", re.IGNORECASE)
_REMARK_NAME = re.compile(r"(note|comment|remark|description)s?", re.IGNORECASE)
_YYYYMMDD = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_NUMBER_WITH_UNIT = re.compile(r"([^\w\s]?) ?([-+]?\d[\d.,]*+) ?(\D{0,12})")


def is_id_name(name: str) -> bool:
    """Whether a column's name marks it as an identifier, such as `user_id`, `movieId` or `zip`."""
    return _ID_NAME.fullmatch(name.strip()[-100:]) is not None


def is_text(cells: Sequence[str]) -> bool:
    """Whether the cells, given without gaps, hold names, dates or remarks, and not numbers with a unit or a typo."""
    distinct = {cell.strip() for cell in cells}
    words = [cell for cell in distinct if rough_value(cell) is None]
    if 2 * len(words) <= len(distinct):
        return False
    matches = map(_NUMBER_WITH_UNIT.fullmatch, words)
    units = {match.group(1, 3) if match and rough_value(match[2]) is not None else None for match in matches}
    return len(units) > 1 or None in units


def are_codes(name: str, cells: Sequence[str]) -> bool:
    """Whether numeric cells, given without gaps, are ids or dates, judging by the column's name or their form."""
    name = name.strip()[-100:]
    cells = [cell.strip() for cell in cells]
    if is_id_name(name) or (_REMARK_NAME.fullmatch(name) and not cells):
        return True
    if not cells or not all(cell.removeprefix("+").replace(" ", "").isdecimal() for cell in cells):
        return False
    return bool(
        _CODE_NAME.fullmatch(name)
        or (_COUNTER_NAME.fullmatch(name) and len(set(cells)) == len(cells))
        or (name.lower() == "year" and all(len(cell) == 4 for cell in cells))
        or any(re.match(r"0\d\d", cell) for cell in cells)  # no quantity is written as 007
        or (len(cells) >= 3 and all(map(_YYYYMMDD.fullmatch, cells)))
    )


def counts_lines(cells: np.ndarray) -> bool:
    """Whether the cells are at least five consecutive integers, from any start."""
    if len(cells) < 5 or not all(cell.strip().isdecimal() and len(cell) < 19 for cell in cells):
        return False
    return bool((np.diff([int(cell) for cell in cells]) == 1).all())
