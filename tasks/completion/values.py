"""What the observed values say about themselves: their range, a code among them, and the digits that they need."""

import math
import re

import numpy as np

from curvrl.errors import UserError, require

Bounds = tuple[float | None, float | None]

_CODE = re.compile(r"-?9{2,}(\.9+)?|-9|-1|0|-?(77+|88+|9+[78])|-3276[78]|65535")
_LEAST_DIGITS = 9
_MOST_DIGITS = 17


def rating_range(values: np.ndarray) -> tuple[float, float] | None:
    """The range of values that recur on a short scale: halves up to 10, or up to 11 multiples of 5 up to 100."""
    levels = np.unique(values)
    if len(levels) < 2 or len(values) < 2 * len(levels):
        return None
    top = abs(levels).max()
    is_short = top <= 10 and len(levels) <= 21 and not (levels % 0.5).any()
    is_percent = top <= 100 and len(levels) <= 11 and not (levels % 5).any()
    return (float(levels[0]), float(levels[-1])) if is_short or is_percent else None


def checked_bounds(bounds: Bounds) -> tuple[float, float]:
    try:
        low, high = (open_ if own is None else float(own) for own, open_ in zip(bounds, (-np.inf, np.inf), strict=True))
    except (TypeError, ValueError):
        raise UserError(f"The bounds must be two numbers, or none for an open side, but are {bounds!r}.") from None
    require(low < high, f"The bounds must be the low one and then the high one, but are {low:g} and {high:g}.")
    return low, high


def suspected_code(values: np.ndarray) -> str | None:
    """A usual code for a gap, such as 99 or -999, that lies further from the other values than they spread."""
    levels = np.unique(values)
    if len(levels) < 3:
        return None
    for end, rest in ((levels[-1], levels[:-1]), (levels[0], levels[1:])):
        if _CODE.fullmatch(f"{end:.9g}") and abs(rest - end).min() > np.ptp(rest):
            return f"{end:.9g}"
    return None


def number_format(values: np.ndarray) -> str:
    """Keeps every whole digit of such values, and six digits of their differences."""
    top = float(abs(values).max()) or 1.0
    unit = min(1.0, 1e-6 * (float(np.ptp(values)) or top))
    digits = math.floor(math.log10(top)) - math.floor(math.log10(unit)) + 2
    return f".{min(max(digits, _LEAST_DIGITS), _MOST_DIGITS)}g"
