"""Running means and variances that are robust to outliers, and have no bias toward zero."""

import math
from typing import Any

import numpy as np

_MAX_PERIODS = 16
_OUTLIER_RATIO = 25.0  # a period is discounted if its variance is more than this many times an ordinary period's
# New rows wait until they are 1 / _PENDING_DIVISOR of the earlier rows, or until there are _MAX_PENDING_ROWS.
_PENDING_DIVISOR = 50
_MAX_PENDING_ROWS = 2048
_MAX_FLAG_SCORE = 5.0  # the most standard deviations that a rarely set flag is standardised to


class Moments:
    """The running mean and variance of each column of a stream of rows.

    The past is kept as a few periods of equal length, and one or two whose spread dwarfs the others' are discounted. So
    an outlier changes nothing, whereas a lasting growth of the values is accepted once it has lasted.

    Attributes:
        periods: `(periods, 4, columns)`: the count, the mean, the variance and the largest magnitude.
        peak: the largest magnitude that more than two periods have reached.
    """

    def __init__(self, size: int) -> None:
        self.periods = np.zeros((0, 4, size))
        self._period_rows = 0
        self._filled = 0
        self._n_rows = 0
        self.count, self.mean, self.var, self.peak = np.zeros((4, size))
        self._pending: list[np.ndarray] = []

    @staticmethod
    def of(count: float, mean: np.ndarray, var: np.ndarray) -> "Moments":
        """Moments for a past of which only the count, the mean and the variance are known."""
        moments = Moments(len(mean))
        if count >= 1:
            period = [np.full(len(mean), count / 8), mean, np.maximum(var, 0), np.zeros(len(mean))]
            moments.load_state_dict(
                {"periods": np.array([period] * 8), "counts": [math.ceil(count / 8)] * 2 + [int(count)]}
            )
        return moments

    def add(self, values: np.ndarray) -> bool:
        """Add `(rows, columns)` values, oldest first, and return whether the mean and variance were updated."""
        self._pending.append(values)
        min_rows = min(self._n_rows / _PENDING_DIVISOR, _MAX_PENDING_ROWS)
        if sum(map(len, self._pending)) < max(min_rows, 1):
            return False
        rows = np.concatenate(self._pending, dtype=float)
        self._pending = []
        self._n_rows += len(rows)
        self._period_rows = self._period_rows or max(len(rows) // 8, 1)
        while len(rows):
            if not len(self.periods) or self._filled >= self._period_rows:
                self._open_period()
            part, rows = np.split(rows, [self._period_rows - self._filled])
            part_moments = [np.full(part.shape[1], len(part)), part.mean(0), part.var(0), np.abs(part).max(0)]
            self.periods[-1] = _pooled(np.array([self.periods[-1], part_moments]))
            self._filled += len(part)
        self._summarise()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"periods": self.periods.copy(), "counts": [self._period_rows, self._filled, self._n_rows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.periods = np.array(state["periods"], float).reshape(len(state["periods"]), 4, len(self.mean))
        self._period_rows, self._filled, self._n_rows = (max(int(count), 0) for count in state["counts"])
        self._pending = []
        if len(self.periods):
            self._summarise()

    def _open_period(self) -> None:
        """Start a new period. If there are too many, first merge them in pairs."""
        if len(self.periods) == _MAX_PERIODS:
            self.periods = _pooled(np.array([self.periods[::2], self.periods[1::2]]))
            self._period_rows *= 2
        self.periods = np.concatenate([self.periods, np.zeros((1, *self.periods.shape[1:]))])
        self._filled = 0

    def _summarise(self) -> None:
        """Recompute the count, mean, variance and peak from the periods, with outlying periods discounted."""
        periods = self.periods.copy()
        counts, means, variances, peaks = periods.swapaxes(0, 1)
        spreads = (variances + np.square(means - np.median(means, 0))) * (counts > 0)
        third_largest = -min(3, len(periods))
        ordinary = np.sort(spreads, 0)[third_largest]
        self.peak = np.sort(peaks, 0)[third_largest]
        is_outlier = (spreads > _OUTLIER_RATIO * ordinary) & (ordinary > 0)
        self.count = counts.sum(0)
        counts *= np.square(np.divide(_OUTLIER_RATIO * ordinary, spreads, np.ones_like(spreads), where=is_outlier))
        _, self.mean, self.var, largest = _pooled(periods)
        # Only a flag, which is 0 or its largest value, has this variance. Standardised, a rare flag would dwarf the
        # other columns, so its variance gets a floor.
        is_flag = np.isclose(self.var, np.abs(self.mean) * (largest - np.abs(self.mean)), atol=0)
        self.var = np.maximum(self.var, is_flag * np.square((largest - np.abs(self.mean)) / _MAX_FLAG_SCORE))


def _pooled(periods: np.ndarray) -> np.ndarray:
    """Merge the periods along the first axis into one."""
    counts, means, variances, peaks = np.moveaxis(periods, -2, 0)
    count = counts.sum(0)
    shares = np.divide(counts, count, np.zeros_like(counts), where=count > 0)
    mean = (shares * means).sum(0)
    return np.stack([count, mean, (shares * (variances + np.square(means - mean))).sum(0), peaks.max(0)], -2)
