"""The penalised squared error of a low-rank model on a batch of cells, with its gradient and Gauss-Newton matrix.

The model is a table of `(lines, rank + 1)`, where a line is a row of the matrix or, after the rows, a column. Index 0
of a line is its offset, and the rest are its factors. A cell depends on two lines, so the Jacobian is sparse.
"""

from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from curvrl.curvature import Curvature


def predictions(table: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """`r[i] + c[j] + A[i]·B[j]` for each cell. `lines` is `(cells, 2)`: the lines of its row and of its column."""
    row_part, column_part = (table.take(side, 0) for side in lines.T)
    return row_part[:, 0] + column_part[:, 0] + np.einsum("ij,ij->i", row_part[:, 1:], column_part[:, 1:])


class Objective:
    """`mean((prediction - value)²) + sum(penalties · table²)`, as a function of the flat `table / units`.

    Args:
        lines: as in `predictions`.
        values: `(cells,)`.
        penalties, units: of the table's shape.
    """

    def __init__(self, lines: np.ndarray, values: np.ndarray, penalties: np.ndarray, units: np.ndarray) -> None:
        self.lines = lines
        self.values = values
        self.penalties = penalties
        self.units = units
        width = units.shape[1]
        positions = np.arange(units.size, dtype=np.int32).reshape(units.shape)
        self._jacobian_columns = positions.take(lines, 0).ravel()
        self._jacobian_starts = np.arange(len(lines) + 1, dtype=np.int32) * (2 * width)
        self._partner_lines = np.ascontiguousarray(lines[:, ::-1])

    def table(self, params: Tensor) -> np.ndarray:
        return params.numpy().reshape(self.units.shape) * self.units

    def jacobian(self, table: np.ndarray) -> scipy.sparse.csr_array:
        """The derivatives of the predictions with respect to the flat table, `(cells, table.size)`.

        They are 1 for the two offsets, `B[j]` for the row's factors `A[i]`, and `A[i]` for the column's factors `B[j]`.
        """
        derivatives = table.copy()
        derivatives[:, 0] = 1
        entries = derivatives.take(self._partner_lines, 0).ravel()
        shape = len(self.lines), table.size
        return scipy.sparse.csr_array((entries, self._jacobian_columns, self._jacobian_starts), shape)

    def gradient(self, params: Tensor) -> Tensor:
        table = self.table(params)
        errors = predictions(table, self.lines) - self.values
        return self.add_penalty(self.jacobian(table).T @ errors, table)

    def add_penalty(self, jacobian_product: np.ndarray, penalised: np.ndarray) -> Tensor:
        """`2 (Jᵀu / cells + penalties · penalised)`, in the units of the flat parameters.

        This is the gradient if `u` is the errors and `penalised` the table. It is the Gauss-Newton product with a
        change `v` of the table if `u` is `Jv` and `penalised` is `v`.
        """
        by_table = jacobian_product.reshape(penalised.shape) / len(self.lines) + self.penalties * penalised
        return torch.from_numpy((2 * self.units * by_table).ravel())


class ObjectiveCurvature(Curvature):
    """The objective's Gauss-Newton matrix. Sparse products take a fifth of the time of autograd's."""

    def __init__(self, objective: Objective, params: Tensor) -> None:
        super().__init__(params, len(objective.lines), [slice(0, len(params))])
        self._objective = objective

    def __call__(self, vector: Tensor) -> Tensor:
        jacobian, transposed = self._jacobians
        change = self._objective.table(vector)
        return self._objective.add_penalty(transposed @ (jacobian @ change.ravel()), change)

    def at(self, params: Tensor) -> Curvature:
        return ObjectiveCurvature(self._objective, params)

    @cached_property
    def _jacobians(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csc_array]:
        jacobian = self._objective.jacobian(self._objective.table(self.params))
        return jacobian, jacobian.T
