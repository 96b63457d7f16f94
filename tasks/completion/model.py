"""A matrix as offsets plus a low-rank product, fitted to its observed cells by Gauss-Newton AdaCurv."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvrl.optim import NaturalGradient

_BATCH = 5000  # the thesis's; larger matrices take larger batches, so that an epoch costs as their cells do
_MOST_BATCHES = 4
_MOST_ENTRIES = 8_000_000  # cells times factors in a batch, which bounds the memory of a step
_FIRST_RATE = 0.01
_LAST_RATE = 2e-4  # like the first, a share of the loss
_MOST_EPOCHS = 60


class Cells(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor

    def take(self, chosen: Tensor) -> "Cells":
        return Cells(*(part[chosen] for part in self))


class LowRank(nn.Module):
    """`value[i, j] = r[i] + c[j] + A[i]·B[j]`. Each side holds its offsets first, then its factors.

    Parameters are stored times the root of their number of cells. That evens out the curvature between
    a film with one rating and a film with thousands, which ten steps of CG could not.
    """

    def __init__(self, shape: tuple[int, int], rank: int, cells: Cells, generator: torch.Generator) -> None:
        super().__init__()
        self.sides = nn.ParameterList(torch.zeros(rank + 1, size) for size in shape)
        self._units = [
            (torch.bincount(own, minlength=size) + 3.0) ** -0.5 for own, size in zip(cells[:2], shape, strict=True)
        ]
        self._generator = generator
        self._most_cells = _MOST_ENTRIES // (rank + 1)

    def forward(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The predictions, and each side's offsets and factors."""
        row_side, column_side = self._scaled_sides()
        a = row_side.index_select(1, rows)
        b = column_side.index_select(1, columns)
        return _combine(a, b), row_side, column_side

    @torch.no_grad()
    def predict(self, rows: Tensor, columns: Tensor) -> Tensor:
        """One past the last row or column stands for the average one."""
        row_side, column_side = (torch.cat([side, side.mean(1, keepdim=True)], 1) for side in self._scaled_sides())
        chunks = zip(rows.split(self._most_cells), columns.split(self._most_cells), strict=True)
        return torch.cat([_combine(row_side.index_select(1, i), column_side.index_select(1, j)) for i, j in chunks])

    def rmse(self, cells: Cells) -> float:
        return float((self.predict(cells.rows, cells.columns) - cells.values).square().mean().sqrt())

    @torch.no_grad()
    def shake(self, size: float) -> None:
        """Factors of zero are a saddle, where a ridge that was too strong leaves them."""
        for side, unit in zip(self.sides, self._units, strict=True):
            side[1:] += size * torch.randn(side[1:].shape, generator=self._generator) / unit

    def fit(self, cells: Cells, ridge: float, offset_ridges: tuple[float, float]) -> None:
        """Minimise the squared error plus the ridges. On a plateau the batch grows, and then the rate is cut."""
        count = len(cells.values)
        rank = len(self.sides[0]) - 1
        weights = [torch.tensor([own, *[ridge] * rank])[:, None] / count for own in offset_ridges]

        def penalty(sides: Sequence[Tensor]) -> Tensor:
            row_part, column_part = ((own * side.square()).sum() for own, side in zip(weights, sides, strict=True))
            return row_part + column_part

        def loss_on(batch: Cells) -> tuple[Tensor, tuple[Tensor, ...]]:
            predicted, *sides = self(batch.rows, batch.columns)
            return (predicted - batch.values).square().mean() + penalty(sides), (predicted, *sides)

        @torch.no_grad()
        def whole_loss() -> float:
            return self.rmse(cells) ** 2 + float(penalty(self._scaled_sides()))

        best = whole_loss()
        options = {"shrinkage": "off", "damping": 0.01 / count, "precondition": False}
        optimizer = NaturalGradient(self, "adacurv-adam", _FIRST_RATE * best, provider_options=options)
        fewest = math.ceil(count / self._most_cells)
        batches = max(min(math.ceil(count / _BATCH), _MOST_BATCHES), fewest)
        for _ in range(_MOST_EPOCHS):
            for chosen in torch.randperm(count, generator=self._generator).tensor_split(batches):
                optimizer.step(partial(loss_on, cells.take(chosen.sort().values)))
            loss = whole_loss()
            group = optimizer.param_groups[0]
            # A step of rate η that is far from the minimum gains about √(η · remaining loss).
            if loss > best - group["lr"] / 2:
                if batches > fewest:
                    batches = fewest
                else:
                    group["lr"] /= 4
            elif best - loss > 4 * group["lr"]:
                group["lr"] *= 2
            best = loss
            if group["lr"] < _LAST_RATE * loss:
                break

    def _scaled_sides(self) -> list[Tensor]:
        return [side * unit for side, unit in zip(self.sides, self._units, strict=True)]


def _combine(a: Tensor, b: Tensor) -> Tensor:
    (row_offset, row_factors), (column_offset, column_factors) = a.split([1, len(a) - 1]), b.split([1, len(b) - 1])
    return (row_offset + column_offset)[0] + (row_factors * column_factors).sum(0)
