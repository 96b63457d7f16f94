"""Running means and variances that no unit, no start at zero and no outlier can spoil."""

import math
from typing import Any

import numpy as np

_MOST_PERIODS = 16
_TRUSTED = 25.0  # times the spread of an ordinary period, as a variance
_FRESHNESS, _LONGEST_WAIT = 50, 2048  # new rows count once they are that share of the old, or so many
_TRIAL_ROWS, _FEWEST_ROWS = 1000, 200  # that can show another unit; and that can show a plainly other one
_HIGHEST_FLAG = 5.0  # in standard deviations
_CONVERSIONS = 4  # the first rows were played half blind, so each conversion corrects the last
_OTHER_UNIT = math.log(6)
_PLAINLY_OTHER = math.log(50)


class Moments:
    """It keeps the past as a few periods of equal length, and discounts one or two whose spread dwarfs the others'.

    So a wild value moves nothing, whereas values that grow for good are believed once they have lasted.

    Attributes:
        periods: for each period and column, the count, the mean, the variance and the largest magnitude.
        peak: the largest magnitude that more than two periods have reached.
        conversions: how often the past has been converted since it was last doubted.
    """

    def __init__(self, size: int) -> None:
        self.periods = np.zeros((0, 4, size))
        self._length = 0
        self._filled = 0
        self._seen = 0
        self.count, self.mean, self.var, self.peak = np.zeros((4, size))
        self._waiting: list[np.ndarray] = []
        self.is_on_trial = False
        self._changed = np.zeros(size, bool)
        self.conversions = 0

    @staticmethod
    def of(count: float, mean: np.ndarray, var: np.ndarray) -> "Moments":
        """Those of a past of which only the summary is known."""
        moments = Moments(len(mean))
        if count >= 1:
            period = [np.full(len(mean), count / 8), mean, np.maximum(var, 0), np.zeros(len(mean))]
            moments.load_state_dict(
                {"periods": np.array([period] * 8), "counts": [math.ceil(count / 8)] * 2 + [int(count)]}
            )
        return moments

    @property
    def has_new_unit(self) -> bool:
        return self.conversions > 0

    def doubt(self, is_in_doubt: bool = True) -> None:
        """The next rows come from another environment, and the past is converted where its unit differs."""
        self.is_on_trial = is_in_doubt and bool(self._seen)
        self.conversions = 0

    def add(self, values: np.ndarray) -> bool:
        """Take in rows, oldest first, and tell whether the summary has changed."""
        self._waiting.append(values)
        enough = _FEWEST_ROWS if self.is_on_trial else min(self._seen / _FRESHNESS, _LONGEST_WAIT)
        if sum(map(len, self._waiting)) < max(enough, 1):
            return False
        rows = np.concatenate(self._waiting, dtype=float)
        self._waiting = []
        if self.is_on_trial and not self.has_new_unit:
            changes, typical = self._changes(rows)
            if len(rows) < _TRIAL_ROWS and typical < _PLAINLY_OTHER:
                self._waiting = [rows]
                return False
            self._changed = np.abs(changes) > (0 if typical > _OTHER_UNIT else _PLAINLY_OTHER)
            self.is_on_trial = bool(self._changed.any())
        if self.is_on_trial:
            self.periods[..., self._changed] = self._in_unit_of(rows)[..., self._changed]
            self.conversions += 1
            self.is_on_trial = self.conversions < _CONVERSIONS
            self._summarise()
            return True
        self._seen, self._length = self._seen + len(rows), self._length or max(len(rows) // 8, 1)
        while len(rows):
            if not len(self.periods) or self._filled >= self._length:
                self._open_period()
            part, rows = np.split(rows, [self._length - self._filled])
            new = [np.full(part.shape[1], len(part)), part.mean(0), part.var(0), np.abs(part).max(0)]
            self.periods[-1], self._filled = _pooled(np.array([self.periods[-1], new])), self._filled + len(part)
        self._summarise()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"periods": self.periods.copy(), "counts": [self._length, self._filled, self._seen]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.periods = np.array(state["periods"], float).reshape(len(state["periods"]), 4, len(self.mean))
        self._length, self._filled, self._seen = (max(int(count), 0) for count in state["counts"])
        self._waiting = []
        if len(self.periods):
            self._summarise()

    def _open_period(self) -> None:
        if len(self.periods) == _MOST_PERIODS:
            self.periods, self._length = _pooled(np.array([self.periods[::2], self.periods[1::2]])), 2 * self._length
        self.periods = np.concatenate([self.periods, np.zeros((1, *self.periods.shape[1:]))])
        self._filled = 0

    def _summarise(self) -> None:
        periods = self.periods.copy()
        counts, means, variances, peaks = periods.swapaxes(0, 1)
        spreads = (variances + np.square(means - np.median(means, 0))) * (counts > 0)
        ordinary, self.peak = (np.sort(own, 0)[-min(3, len(own))] for own in (spreads, peaks))
        is_wild = (spreads > _TRUSTED * ordinary) & (ordinary > 0)
        self.count = counts.sum(0)
        counts *= np.square(np.divide(_TRUSTED * ordinary, spreads, np.ones_like(spreads), where=is_wild))
        _, self.mean, self.var, largest = _pooled(periods)
        # Only a number that is 0 or else its largest has this variance. A rare one would drown all the others.
        is_flag = np.isclose(self.var, np.abs(self.mean) * (largest - np.abs(self.mean)), atol=0)
        self.var = np.maximum(self.var, is_flag * np.square((largest - np.abs(self.mean)) / _HIGHEST_FLAG))

    def _in_unit_of(self, rows: np.ndarray) -> np.ndarray:
        """The periods, shifted and stretched so that the last ones look like these rows, as they did to the policy."""
        (counts, means, variances, peaks), (_, mean, var, _) = self.periods.swapaxes(0, 1), _pooled(self.periods[-2:])
        ratio = np.sqrt(np.divide(rows.var(0), var, np.ones_like(var), where=(var > 0) & (rows.var(0) > 0)))
        shift = rows.mean(0) - ratio * mean
        return np.stack([counts, ratio * means + shift, ratio**2 * variances, ratio * peaks + np.abs(shift)], 1)

    def _changes(self, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """The logarithm of each column's change in size, and how large a typical one is.

        A trained policy's values may differ from those of its whole past, but seldom from its last period's too.
        """
        sizes = [np.sqrt(var + mean**2) for mean, var in ((self.mean, self.var), _pooled(self.periods[-2:])[1:3])]
        new = np.sqrt(np.square(rows).mean(0))
        small = np.minimum(*sizes)
        large = np.maximum(*sizes)
        is_known = (new > 0) & (small > 0)
        change = np.log(np.divide(new, new.clip(small, large), np.ones_like(new), where=is_known))
        return change, abs(float(np.median(change[is_known]))) if is_known.any() else 0.0


def _pooled(periods: np.ndarray) -> np.ndarray:
    """Those along the first axis as one."""
    counts, means, variances, peaks = np.moveaxis(periods, -2, 0)
    count = counts.sum(0)
    shares = np.divide(counts, count, np.zeros_like(counts), where=count > 0)
    mean = (shares * means).sum(0)
    return np.stack([count, mean, (shares * (variances + np.square(means - mean))).sum(0), peaks.max(0)], -2)
