"""A matrix as offsets plus a low-rank product, fitted to its observed cells by Gauss-Newton AdaCurv."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from curvrl.providers import AdaCurv
from curvrl.providers.base import checked_direction
from curvrl.tasks.completion.objective import Objective, ObjectiveCurvature, predictions

_BATCH_SIZE = 5000  # as in the thesis
_MAX_BATCHES = 4  # per epoch: larger matrices take larger batches, so an epoch's cost stays linear in the cells
_MAX_BATCH_ENTRIES = 8_000_000  # cells times factors in a batch, which bounds the memory of a step
_INITIAL_LR = 0.01  # as a fraction of the loss
_FINAL_LR = 2e-4  # as a fraction of the loss; the fit stops below it
_MAX_EPOCHS = 60
_CG_STEPS = 5  # ten give the same errors, in 1.4 times the time


class Cells(NamedTuple):
    """Observed cells in coordinate form. Each array has the shape (cells,)."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def take(self, chosen: np.ndarray) -> "Cells":
        return Cells(*(part[chosen] for part in self))


class LowRank:
    """The model `value[i, j] = r[i] + c[j] + A[i]·B[j]`.

    Attributes:
        table: `(rows + columns, rank + 1)`: the offset and then the factors of each row, and then of each column.
    """

    def __init__(self, shape: tuple[int, int], rank: int, cells: Cells, rng: np.random.Generator) -> None:
        self.table = np.zeros((sum(shape), rank + 1), np.float32)
        self._shape = shape
        self._rng = rng
        self._most_cells = _MAX_BATCH_ENTRIES // (rank + 1)  # the largest batch size
        # The fit sees each parameter multiplied by about the square root of its number of observed cells. That evens
        # out the curvature between a film with one rating and a film with thousands, which a few steps of CG could not.
        counts = np.bincount(self._lines(cells).ravel(), minlength=len(self.table))
        self._units = np.repeat(np.float32((counts[:, None] + 3) ** -0.5), rank + 1, axis=1)

    def predict(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Predict cells in chunks. An index one past the last row or column stands for the average row or column."""
        row_side, column_side = np.split(self.table, [self._shape[0]])
        table = np.vstack([row_side, row_side.mean(0), column_side, column_side.mean(0)])
        lines = np.stack([rows, columns + len(row_side) + 1], 1)
        chunks = np.split(lines, range(self._most_cells, len(lines), self._most_cells))
        return np.concatenate([predictions(table, chunk) for chunk in chunks])

    def rmse(self, cells: Cells) -> float:
        errors = self.predict(cells.rows, cells.columns) - cells.values
        return math.sqrt(np.square(errors).mean())

    def perturb_factors(self, std: float) -> None:
        """Add Gaussian noise to the factors. Too strong a ridge leaves them at zero, which is a saddle point."""
        factors = self.table[:, 1:]
        factors += std * self._rng.standard_normal(factors.shape, np.float32)

    def fit(self, cells: Cells, ridge: float, offset_ridges: tuple[float, float]) -> None:
        """Minimise the squared error plus L2 penalties: `ridge` on the factors, and `offset_ridges` on the offsets.

        On a plateau the batch size grows first, and after that the learning rate is cut.
        """
        count = len(cells.values)
        penalties = np.full_like(self.table, ridge / count)
        penalties[:, 0] = np.repeat(offset_ridges, self._shape) / count

        def whole_loss() -> float:
            return self.rmse(cells) ** 2 + float((penalties * np.square(self.table)).sum())

        provider = AdaCurv(
            beta1=0.1, beta2=0.1, shrinkage="off", damping=0.01 / count, precondition=False, max_steps=_CG_STEPS
        )
        previous_loss = whole_loss()
        learning_rate = _INITIAL_LR * previous_loss
        min_batches = math.ceil(count / self._most_cells)
        batches = max(min(math.ceil(count / _BATCH_SIZE), _MAX_BATCHES), min_batches)
        for _ in range(_MAX_EPOCHS):
            for batch in self._batches(cells, batches):
                objective = Objective(self._lines(batch), batch.values, penalties, self._units)
                self._step(objective, provider, learning_rate)
            loss = whole_loss()
            # Far from the minimum, a step with learning rate η lowers the loss by about √(η · remaining loss).
            if loss > previous_loss - learning_rate / 2:
                if batches > min_batches:
                    batches = min_batches
                else:
                    learning_rate /= 4
            elif previous_loss - loss > 4 * learning_rate:
                learning_rate *= 2
            previous_loss = loss
            if learning_rate < _FINAL_LR * loss:
                break

    def _step(self, objective: Objective, provider: AdaCurv, learning_rate: float) -> None:
        params = torch.from_numpy((self.table / self._units).ravel())
        gradient = objective.gradient(params)
        direction = checked_direction(provider, gradient, ObjectiveCurvature(objective, params))
        self.table = objective.table(params - direction.step_length(learning_rate, gradient) * direction.vector)

    def _batches(self, cells: Cells, count: int) -> Iterator[Cells]:
        """Random parts of equal size. Each keeps the cells' order, in which a row's cells lie together in memory."""
        if count == 1:
            yield cells
            return
        batch_of_cell = self._rng.permutation(len(cells.values)) % count
        for batch in range(count):
            yield cells.take(np.flatnonzero(batch_of_cell == batch))

    def _lines(self, cells: Cells) -> np.ndarray:
        """Where in the table each cell's row and column are, as `(cells, 2)`."""
        return np.stack([cells.rows, cells.columns + self._shape[0]], 1)
