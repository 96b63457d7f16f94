"""Infer from the observed values a rating scale, a likely missing-value code, and the digits needed to print them."""

import math
import re

import numpy as np

from curvrl.errors import UserError, require

Bounds = tuple[float | None, float | None]

_COMMON_MISSING_CODE = re.compile(r"-?9{2,}(\.9+)?|-9|-1|0|-?(77+|88+|9+[78])|-3276[78]|65535")
_MIN_DIGITS = 9
_MAX_DIGITS = 17


def rating_range(values: np.ndarray) -> tuple[float, float] | None:
    """Return the minimum and maximum if the values look like ratings, and otherwise None.

    Ratings repeat, on a short scale: multiples of 0.5 up to 10, or at most 11 multiples of 5 up to 100.
    """
    levels = np.unique(values)
    if len(levels) < 2 or len(values) < 2 * len(levels):
        return None
    magnitude = abs(levels).max()
    is_short = magnitude <= 10 and len(levels) <= 21 and not (levels % 0.5).any()
    is_percent = magnitude <= 100 and len(levels) <= 11 and not (levels % 5).any()
    return (float(levels[0]), float(levels[-1])) if is_short or is_percent else None


def checked_bounds(bounds: Bounds) -> tuple[float, float]:
    """Validate the bounds and return them as floats, with an infinity for each open side."""
    try:
        given_low, given_high = bounds
        low = -np.inf if given_low is None else float(given_low)
        high = np.inf if given_high is None else float(given_high)
    except (TypeError, ValueError):
        raise UserError(f"The bounds must be two numbers, or none for an open side, but are {bounds!r}.") from None
    require(low < high, f"The bounds must be the low one and then the high one, but are {low:g} and {high:g}.")
    return low, high


def suspected_code(values: np.ndarray) -> str | None:
    """Return a value that is probably a missing-value code, or None.

    It must be a common code, such as 99 or -999, and lie further from the other values than their range is wide.
    """
    levels = np.unique(values)
    if len(levels) < 3:
        return None
    for extreme, other_levels in ((levels[-1], levels[:-1]), (levels[0], levels[1:])):
        if _COMMON_MISSING_CODE.fullmatch(f"{extreme:.9g}") and abs(other_levels - extreme).min() > np.ptp(
            other_levels
        ):
            return f"{extreme:.9g}"
    return None


def number_format(values: np.ndarray) -> str:
    """Return a format spec that keeps every integer digit of the values, and six digits of their differences."""
    magnitude = float(abs(values).max()) or 1.0
    resolution = min(1.0, 1e-6 * (float(np.ptp(values)) or magnitude))
    digits = math.floor(math.log10(magnitude)) - math.floor(math.log10(resolution)) + 2
    return f".{min(max(digits, _MIN_DIGITS), _MAX_DIGITS)}g"
