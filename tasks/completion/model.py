"""A matrix as offsets plus a low-rank product, fitted to its observed cells by Gauss-Newton AdaCurv."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvrl.optim import NaturalGradient

_BATCH_SIZE = 5000  # as in the thesis
_MAX_BATCHES = 4  # per epoch: larger matrices take larger batches, so an epoch's cost stays linear in the cells
_MAX_BATCH_ENTRIES = 8_000_000  # cells times factors in a batch, which bounds the memory of a step
_INITIAL_LR = 0.01  # as a fraction of the loss
_FINAL_LR = 2e-4  # as a fraction of the loss; the fit stops below it
_MAX_EPOCHS = 60


class Cells(NamedTuple):
    """Observed cells in coordinate form. Each tensor has the shape (cells,)."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def take(self, chosen: Tensor) -> "Cells":
        return Cells(*(part[chosen] for part in self))


class LowRank(nn.Module):
    """The model `value[i, j] = r[i] + c[j] + A[i]·B[j]`.

    `sides` holds the rows' parameters, (rank + 1, rows), and the columns', (rank + 1, columns). In each, index 0 is
    the offsets and the rest are the factors.

    A parameter is stored multiplied by about the square root of its number of observed cells. That evens out the
    curvature between a film with one rating and a film with thousands, which ten steps of CG could not.
    """

    def __init__(self, shape: tuple[int, int], rank: int, cells: Cells, generator: torch.Generator) -> None:
        super().__init__()
        self.sides = nn.ParameterList(torch.zeros(rank + 1, size) for size in shape)
        # For each side, the factor from a stored parameter to its actual value.
        self._units = [
            (torch.bincount(indices, minlength=size) + 3.0) ** -0.5
            for indices, size in zip(cells[:2], shape, strict=True)
        ]
        self._generator = generator
        self._most_cells = _MAX_BATCH_ENTRIES // (rank + 1)  # the largest batch size

    def forward(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predictions, (cells,), and the offsets and factors of all rows and of all columns."""
        row_side, column_side = self._scaled_sides()
        row_params = row_side.index_select(1, rows)
        column_params = column_side.index_select(1, columns)
        return _combine(row_params, column_params), row_side, column_side

    @torch.no_grad()
    def predict(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Predict cells in chunks. An index one past the last row or column stands for the average row or column."""
        row_side, column_side = (torch.cat([side, side.mean(1, keepdim=True)], 1) for side in self._scaled_sides())
        chunks = zip(rows.split(self._most_cells), columns.split(self._most_cells), strict=True)
        return torch.cat([_combine(row_side.index_select(1, i), column_side.index_select(1, j)) for i, j in chunks])

    def rmse(self, cells: Cells) -> float:
        return float((self.predict(cells.rows, cells.columns) - cells.values).square().mean().sqrt())

    @torch.no_grad()
    def perturb_factors(self, std: float) -> None:
        """Add Gaussian noise to the factors. Too strong a ridge leaves them at zero, which is a saddle point."""
        for side, scale in zip(self.sides, self._units, strict=True):
            side[1:] += std * torch.randn(side[1:].shape, generator=self._generator) / scale

    def fit(self, cells: Cells, ridge: float, offset_ridges: tuple[float, float]) -> None:
        """Minimise the squared error plus L2 penalties: `ridge` on the factors, and `offset_ridges` on the offsets.

        On a plateau the batch size grows first, and after that the learning rate is cut.
        """
        count = len(cells.values)
        rank = len(self.sides[0]) - 1
        penalty_weights = [
            torch.tensor([offset_ridge, *[ridge] * rank])[:, None] / count for offset_ridge in offset_ridges
        ]

        def penalty(sides: Sequence[Tensor]) -> Tensor:
            row_part, column_part = (
                (weight * side.square()).sum() for weight, side in zip(penalty_weights, sides, strict=True)
            )
            return row_part + column_part

        def loss_on(batch: Cells) -> tuple[Tensor, tuple[Tensor, ...]]:
            predicted, *sides = self(batch.rows, batch.columns)
            return (predicted - batch.values).square().mean() + penalty(sides), (predicted, *sides)

        @torch.no_grad()
        def whole_loss() -> float:
            return self.rmse(cells) ** 2 + float(penalty(self._scaled_sides()))

        previous_loss = whole_loss()
        options = {"shrinkage": "off", "damping": 0.01 / count, "precondition": False}
        optimizer = NaturalGradient(self, "adacurv-adam", _INITIAL_LR * previous_loss, provider_options=options)
        min_batches = math.ceil(count / self._most_cells)
        batches = max(min(math.ceil(count / _BATCH_SIZE), _MAX_BATCHES), min_batches)
        for _ in range(_MAX_EPOCHS):
            for indices in torch.randperm(count, generator=self._generator).tensor_split(batches):
                optimizer.step(partial(loss_on, cells.take(indices.sort().values)))
            loss = whole_loss()
            group = optimizer.param_groups[0]
            # Far from the minimum, a step with learning rate η lowers the loss by about √(η · remaining loss).
            if loss > previous_loss - group["lr"] / 2:
                if batches > min_batches:
                    batches = min_batches
                else:
                    group["lr"] /= 4
            elif previous_loss - loss > 4 * group["lr"]:
                group["lr"] *= 2
            previous_loss = loss
            if group["lr"] < _FINAL_LR * loss:
                break

    def _scaled_sides(self) -> list[Tensor]:
        """Return the actual offsets and factors, undoing the scaling with which they are stored."""
        return [side * scale for side, scale in zip(self.sides, self._units, strict=True)]


def _combine(row_params: Tensor, column_params: Tensor) -> Tensor:
    """Compute predictions, (cells,), from the parameters of each cell's row and column, both (rank + 1, cells)."""
    row_offset, row_factors = row_params.split([1, len(row_params) - 1])
    column_offset, column_factors = column_params.split([1, len(column_params) - 1])
    return (row_offset + column_offset)[0] + (row_factors * column_factors).sum(0)
