"""Standardise a matrix in any units, so that one ridge suits all its cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_MAX_SPREAD_RATIO = 20  # the ratio of spreads beyond which rows or columns are taken to be in different units
_MIN_CELLS_PER_LINE = 5


@dataclass(frozen=True)
class Scaling:
    """The map `value = centre + spread · scaled`, with a centre and a spread for each row (`axis` 0) or column.

    `centres` and `spreads` have one extra last entry, for the average row or column. It is meaningless if they
    differ in their units.
    """

    axis: int
    centres: np.ndarray
    spreads: np.ndarray

    @staticmethod
    def of(
        places: tuple[np.ndarray, np.ndarray], values: np.ndarray, shape: tuple[int, int], one_unit: bool
    ) -> "Scaling":
        """Fit the scaling along the shorter axis, where a table has its variables and each has the most cells.

        `places` holds the row and column indices of `values`. `one_unit` forces one spread for the whole matrix.
        """
        axis = int(shape[1] <= shape[0])
        stats = pd.Series(values).groupby(places[axis]).agg(["count", "mean", "std"]).reindex(range(shape[axis]))
        centres = np.full(shape[axis], values.mean())
        spreads = np.full(shape[axis], values.std() or 1.0)
        nonzero_stds = stats["std"][stats["std"] > 0]
        if (stats["count"] >= _MIN_CELLS_PER_LINE).all() and len(nonzero_stds):
            centres = stats["mean"].to_numpy()
            spreads[:] = (values - centres[places[axis]]).std()
            if not one_unit and nonzero_stds.max() > _MAX_SPREAD_RATIO * nonzero_stds.min():
                spreads = np.maximum(stats["std"].to_numpy(), nonzero_stds.min() / _MAX_SPREAD_RATIO)
        return Scaling(axis, np.append(centres, centres.mean()), np.append(spreads, spreads[0]))

    @property
    def has_mixed_units(self) -> bool:
        return bool(np.ptp(self.spreads) > 0)

    def apply(self, places: tuple[np.ndarray, np.ndarray], values: np.ndarray) -> np.ndarray:
        return (values - self.centres[places[self.axis]]) / self.spreads[places[self.axis]]

    def undo(self, places: tuple[np.ndarray, np.ndarray], scaled: np.ndarray) -> np.ndarray:
        return self.centres[places[self.axis]] + self.spreads[places[self.axis]] * scaled


def offset_ridge(lines: np.ndarray, values: np.ndarray) -> float:
    """Return the ridge for row (or column) offsets: the variance within rows divided by that between them.

    This is optimal if offsets and noise are both Gaussian. `lines` holds the row (or column) index of each value.
    """
    groups = pd.Series(values).groupby(lines)
    counts = groups.count().to_numpy()
    within = ((values - groups.transform("mean")) ** 2).sum() / max(len(values) - len(counts), 1)
    between = values.var() - within * (1 - 1 / len(values))
    return float(within / between) if between > 0 and within > 0 else np.inf
