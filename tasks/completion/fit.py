"""Completing a matrix with no tuning by the user: the ridge is chosen on cells that are set aside."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike

from curvrl.errors import require
from curvrl.linalg import lanczos
from curvrl.tasks.completion.model import Cells, LowRank
from curvrl.tasks.completion.scaling import Scaling, offset_ridge

MAX_RANK = 200
_FEWEST_CELLS = 6
_VALIDATION = 0.1
_RIDGES = 10
_CHUNK = 1_000_000  # cells predicted at once


@dataclass(frozen=True)
class Completion:
    """A fitted matrix.

    Attributes:
        holdout_rmse: the error on cells that neither the fit nor the choice of ridge saw; None without any.
        mean_rmse: the error of the mean on those cells.
        ridge: the chosen penalty on the factors of the standardised matrix.
        search: each ridge that was tried, with its standardised validation error.
    """

    holdout_rmse: float | None
    mean_rmse: float | None
    ridge: float
    search: list[tuple[float, float]]
    _observed: Any = field(repr=False)
    _model: LowRank = field(repr=False)
    _scaling: Scaling = field(repr=False)

    def predict(self, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
        """The model's values at these positions, whether observed or not."""
        return _predict(self._model, self._scaling, *np.broadcast_arrays(rows, columns))

    def filled(self) -> np.ndarray:
        """The dense matrix, with the observed values as they were."""
        observed = self._observed
        matrix = self.predict(*np.indices(observed.shape, sparse=True))
        matrix[observed.row, observed.col] = observed.data
        return matrix


def complete(
    matrix: Any,
    rank: int = 5,
    *,
    holdout: float = 0.1,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Completion:
    """Fit row and column offsets plus a product of `rank` to the observed cells.

    Args:
        matrix: an array or data frame with NaN in its empty cells, or a SciPy sparse matrix whose stored
            cells, zeros included, are the observed ones.
        holdout: the share of cells on which the error is measured. The final fit uses them too.
        progress: told how many stages are done, and of how many.
    """
    observed = _observed_cells(matrix)
    height, width = observed.shape
    most = min(height - 1, width - 1, MAX_RANK)
    require(
        1 <= rank <= most, f"The rank must be from 1 to {most} for {height} rows and {width} columns, but is {rank}."
    )
    require(0 <= holdout <= 0.5, f"holdout must be from 0 to 0.5, but is {holdout}.")
    rows, columns, values = observed.row.astype(np.int64), observed.col.astype(np.int64), observed.data
    order = np.random.default_rng(seed).permutation(len(values))
    test, known = np.split(order, [math.ceil(holdout * len(values))])
    validation, training = np.split(known, [math.ceil(_VALIDATION * len(known))])

    scaling = Scaling.of((rows[known], columns[known]), values[known], observed.shape)
    scaled = scaling.apply((rows, columns), values)
    cells = Cells(torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(scaled).float())
    limits = [offset_ridge(lines[known], scaled[known]) for lines in (rows, columns)]

    def part(chosen: np.ndarray) -> Cells:
        return cells.take(torch.from_numpy(np.sort(chosen)))

    def fit(model: LowRank, chosen: np.ndarray, ridge: float) -> None:
        model.fit(part(chosen), ridge, (min(limits[0], ridge), min(limits[1], ridge)))

    # From strong ridges to weak ones, each fit starts at the last, which keeps it out of poor local minima.
    model = best = LowRank(observed.shape, rank, part(known), torch.Generator().manual_seed(seed))
    ridge = _collapsing_ridge(part(training), observed.shape)
    search: list[tuple[float, float]] = []
    for stage in range(_RIDGES):
        errors = [error for _, error in search]
        ridge /= 4 if len(errors) > 1 and errors[-1] < 0.7 * errors[-2] else 2
        model.shake(0.1 * min([1.0, *errors]))
        fit(model, training, ridge)
        search.append((ridge, model.rmse(part(validation))))
        progress(stage + 1, _RIDGES + 2)
        if search[-1][1] < min(errors, default=math.inf):
            best = copy.deepcopy(model)
        if search[-1][1] > 1.005 * min(errors, default=math.inf) or search[-1][1] < 1e-4:
            break
    ridge = min(search, key=lambda tried: tried[1])[0]

    holdout_rmse = mean_rmse = None
    if len(test):
        fit(best, known, ridge)
        holdout_rmse = _rmse(_predict(best, scaling, rows[test], columns[test]) - values[test])
        mean_rmse = _rmse(values[known].mean() - values[test])
    progress(_RIDGES + 1, _RIDGES + 2)
    fit(best, order, ridge)
    progress(_RIDGES + 2, _RIDGES + 2)
    return Completion(holdout_rmse, mean_rmse, ridge, search, observed, best, scaling)


def _observed_cells(matrix: Any) -> Any:
    """A COO matrix in the order of its rows, so that the result does not depend on the order of the input."""
    if scipy.sparse.issparse(matrix):
        given = scipy.sparse.coo_array(matrix, dtype=float)
    else:
        dense = np.asarray(matrix, float)
        require(dense.ndim == 2, f"The matrix must have two dimensions, but has {dense.ndim}.")
        given = scipy.sparse.coo_array((dense[~np.isnan(dense)], np.nonzero(~np.isnan(dense))), dense.shape)
    observed = given.tocsr().tocoo()
    require(observed.nnz == given.nnz, "The sparse matrix holds some cell twice.")
    require(np.isfinite(observed.data).all(), "The observed values must be finite.")
    for kind, lines, size in zip(("Row", "Column"), observed.coords, observed.shape, strict=True):
        empty = np.setdiff1d(np.arange(size), lines)
        require(len(empty) == 0, f"{kind} {empty[:1].sum()} (counting from 0) has no observed value. Remove it.")
    require(observed.nnz >= _FEWEST_CELLS, f"Completion needs at least {_FEWEST_CELLS} observed cells.")
    return observed


def _collapsing_ridge(cells: Cells, shape: tuple[int, int]) -> float:
    """The top singular value of the observed cells: a ridge this strong makes every factor zero."""
    matrix = scipy.sparse.csr_array((cells.values.numpy(), (cells.rows.numpy(), cells.columns.numpy())), shape)
    squares, _ = lanczos(
        lambda v: torch.from_numpy(matrix @ (matrix.T @ v.numpy())), torch.linspace(1, 2, shape[0]), 10
    )
    return max(float(squares[-1]), 1.0) ** 0.5


@torch.no_grad()
def _predict(model: LowRank, scaling: Scaling, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    chunks = (torch.tensor(lines.ravel(), dtype=torch.long).split(_CHUNK) for lines in (rows, columns))
    scaled = torch.cat([model(*chunk)[0] for chunk in zip(*chunks, strict=True)])
    return scaling.undo((rows, columns), scaled.numpy().reshape(rows.shape))


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
