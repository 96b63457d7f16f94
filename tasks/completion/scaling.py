"""Bringing a matrix in any units to the scale on which one ridge suits all its cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_OWN_UNITS = 20  # the ratio of spreads beyond which rows or columns are taken to be in different units
_ENOUGH_CELLS = 5


@dataclass(frozen=True)
class Scaling:
    """`value = centre + spread · scaled`, with a centre and a spread for each row (`axis` 0) or column.

    One past the last stands for the average one, which means nothing where each has its own units.
    """

    axis: int
    centres: np.ndarray
    spreads: np.ndarray

    @staticmethod
    def of(
        places: tuple[np.ndarray, np.ndarray], values: np.ndarray, shape: tuple[int, int], one_unit: bool
    ) -> "Scaling":
        """Along the shorter side, where a table has its variables and each has the most cells."""
        axis = int(shape[1] <= shape[0])
        lines = pd.Series(values).groupby(places[axis]).agg(["count", "mean", "std"]).reindex(range(shape[axis]))
        centres = np.full(shape[axis], values.mean())
        spreads = np.full(shape[axis], values.std() or 1.0)
        varying = lines["std"][lines["std"] > 0]
        if (lines["count"] >= _ENOUGH_CELLS).all() and len(varying):
            centres = lines["mean"].to_numpy()
            spreads[:] = (values - centres[places[axis]]).std()
            if not one_unit and varying.max() > _OWN_UNITS * varying.min():
                spreads = np.maximum(lines["std"].to_numpy(), varying.min() / _OWN_UNITS)
        return Scaling(axis, np.append(centres, centres.mean()), np.append(spreads, spreads[0]))

    @property
    def has_own_units(self) -> bool:
        return bool(np.ptp(self.spreads) > 0)

    def apply(self, places: tuple[np.ndarray, np.ndarray], values: np.ndarray) -> np.ndarray:
        return (values - self.centres[places[self.axis]]) / self.spreads[places[self.axis]]

    def undo(self, places: tuple[np.ndarray, np.ndarray], scaled: np.ndarray) -> np.ndarray:
        return self.centres[places[self.axis]] + self.spreads[places[self.axis]] * scaled


def offset_ridge(lines: np.ndarray, values: np.ndarray) -> float:
    """The variance within lines over that between them: the best ridge for their offsets, if both are normal."""
    groups = pd.Series(values).groupby(lines)
    counts = groups.count().to_numpy()
    within = ((values - groups.transform("mean")) ** 2).sum() / max(len(values) - len(counts), 1)
    between = values.var() - within * (1 - 1 / len(values))
    return float(within / between) if between > 0 and within > 0 else np.inf
