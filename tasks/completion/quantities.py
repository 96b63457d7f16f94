"""Which columns of a wide table hold quantities. The others are carried through as they are."""

import re
from collections.abc import Sequence

import numpy as np

from curvrl.tasks.completion.numbers import rough_value

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|zip|(zip|post|postal)[ _.-]?code|plz|sku)|unnamed: 0)|.*[a-z](Id|ID)")
#: Over whole numbers, these name things or moments.
_CODE_NAME = re.compile(
    r"(?i:(.*[ _.-])?(code|key|(tele)?phone|mobile|fax|isbn|ean|barcode|fips|serial|account|date|timestamp))"
    r"|(?i:day|month|week|(phone|serial|account|order|invoice|part|house|room)[ _.-]?(number|no|nr)\.?)"
)
#: These do only where no number recurs: an index may be a price's.
_COUNTER_NAME = re.compile(r"index|no\.?|nr\.?|#|row|user|item|customer|name", re.IGNORECASE)
_REMARK_NAME = re.compile(r"(note|comment|remark|description)s?", re.IGNORECASE)
_DAY = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_WITH_UNIT = re.compile(r"([^\w\s]?) ?([-+]?\d[\d.,]*+) ?(\D{0,12})")


def is_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name.strip()[-100:]) is not None


def is_text(cells: Sequence[str]) -> bool:
    """Whether cells that are no gaps hold names, dates or remarks, and not numbers with a unit or a typing error."""
    distinct = {cell.strip() for cell in cells}
    words = [cell for cell in distinct if rough_value(cell) is None]
    if 2 * len(words) <= len(distinct):
        return False
    matches = map(_WITH_UNIT.fullmatch, words)
    units = {match.group(1, 3) if match and rough_value(match[2]) is not None else None for match in matches}
    return len(units) > 1 or None in units


def are_codes(name: str, cells: Sequence[str]) -> bool:
    """Whether numbers that are no gaps stand for things or moments, by their column's name or by their own form."""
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
        or (len(cells) >= 3 and all(map(_DAY.fullmatch, cells)))
    )


def counts_lines(cells: np.ndarray) -> bool:
    """Whether they are 0, 1, 2 and so on, from any start."""
    if len(cells) < 5 or not all(cell.strip().isdecimal() and len(cell) < 19 for cell in cells):
        return False
    return bool((np.diff([int(cell) for cell in cells]) == 1).all())
