"""Fit a matrix completion. The ridge (L2 penalty) is chosen on validation cells, so the user need not tune it."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike

from curvrl.errors import UserError, require
from curvrl.linalg import lanczos
from curvrl.tasks.completion.model import Cells, LowRank
from curvrl.tasks.completion.observed import observed_cells
from curvrl.tasks.completion.scaling import Scaling, offset_ridge
from curvrl.tasks.completion.values import Bounds, checked_bounds, rating_range, suspected_code

MAX_RANK = 200
_MIN_CELLS = 6
_VALIDATION_SHARE = 0.1
_MAX_RIDGES = 10
_CHUNK_SIZE = 1_000_000  # cells predicted at once


@dataclass(frozen=True)
class Completion:
    """A fitted matrix.

    Attributes:
        holdout_rmse: the error on cells that neither the fit nor the choice of ridge saw; None without any.
        mean_rmse: the error of the mean on those cells.
        ridge: the chosen penalty on the factors of the standardised matrix.
        search: each ridge that was tried, with its standardised validation error.
        bounds: the least and the most that a prediction may be.
    """

    holdout_rmse: float | None
    mean_rmse: float | None
    ridge: float
    search: list[tuple[float, float]]
    bounds: tuple[float, float]
    _observed: Any = field(repr=False)
    _index_maps: list[np.ndarray] = field(repr=False)  # for each axis, from the matrix's index to the model's
    _model: LowRank = field(repr=False)
    _scaling: Scaling = field(repr=False)

    def predict(self, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
        """The model's values at these positions, whether observed or not."""
        rows, columns = np.broadcast_arrays(rows, columns)
        values = np.empty(rows.shape)
        for start in range(0, values.size, _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            model_rows = self._index_maps[0][rows.flat[chunk]]
            model_columns = self._index_maps[1][columns.flat[chunk]]
            values.flat[chunk] = _predict(self._model, self._scaling, model_rows, model_columns).clip(*self.bounds)
        return values[()]

    def filled(self) -> np.ndarray:
        """The dense matrix, with the observed values as they were."""
        observed = self._observed
        matrix = self.predict(*np.indices(observed.shape, sparse=True))
        matrix[observed.row, observed.col] = observed.data
        return matrix


class UnknownUnits(UserError):
    """A row (`axis` 0) or column has no observed value, and the others differ in units, so its scale is unknown."""

    def __init__(self, axis: int, line: int, place: str | None = None) -> None:
        kind = ("row", "column")[axis]
        place = place or f"{kind.title()} {line} (counting from 0)"
        super().__init__(f"{place} has no observed value, and the {kind}s differ in their units. Remove it.")
        self.axis = axis
        self.line = line


def complete(
    matrix: Any,
    rank: int = 5,
    *,
    holdout: float = 0.1,
    seed: int = 0,
    missing: float | str | Iterable[float | str] = (),
    bounds: Bounds | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Completion:
    """Fit row and column offsets plus a product of `rank` to the observed cells.

    Args:
        matrix: an array, masked array or data frame whose empty cells are NaN, None, NA or masked, or a SciPy
            sparse matrix whose stored cells, zeros included, are the observed ones.
        holdout: the share of cells on which the error is measured. The final fit uses them too.
        missing: codes that also mark an empty cell, such as -999.
        bounds: the least and the most that a prediction may be, with None for an open side. By default, ratings
            stay within their range.
        progress: called as `progress(done, total)` after each stage of the fit.
    """
    observed = observed_cells(matrix, missing)
    completion = fit_cells(observed, rank, holdout, seed, bounds, progress)
    if code := suspected_code(observed.data):
        warnings.warn(f"{code} lies far from the other values. If it marks gaps, pass missing={code}.", stacklevel=2)
    for kind, indices in zip(("row", "column"), unseen_lines(observed), strict=True):
        if len(indices):
            message = f"No value is observed in {len(indices)} of the {kind}s, first in {kind} {indices[0]}."
            warnings.warn(f"{message} The average {kind} stands in for them.", stacklevel=2)
    return completion


def unseen_lines(observed: Any) -> list[np.ndarray]:
    """Return the indices of the rows, and those of the columns, that have no observed value."""
    axes = zip(observed.coords, observed.shape, strict=True)
    return [np.flatnonzero(np.bincount(indices, minlength=size) == 0) for indices, size in axes]


def fit_cells(
    observed: Any, rank: int, holdout: float, seed: int, bounds: Bounds | None, progress: Callable[[int, int], None]
) -> Completion:
    """Search for the best ridge, measure the held-out error, and then refit on all cells.

    `observed` is a COO matrix from `observed_cells`. Only rows and columns with an observed value get parameters.
    """
    require(observed.nnz >= _MIN_CELLS, f"Completion needs at least {_MIN_CELLS} observed cells.")
    unseen = unseen_lines(observed)
    # Number the observed rows (and columns) from 0. The empty ones share the next index, which means the average.
    index_maps = []
    for size, empty in zip(observed.shape, unseen, strict=True):
        index_map = np.full(size, size - len(empty))
        index_map[np.delete(np.arange(size), empty)] = np.arange(size - len(empty))
        index_maps.append(index_map)
    rows = index_maps[0][observed.row]
    columns = index_maps[1][observed.col]
    values = observed.data
    height = int(rows.max()) + 1
    width = int(columns.max()) + 1
    shape = (height, width)
    max_rank = min(height - 1, width - 1, MAX_RANK)
    require(max_rank, "Completion needs observed values in at least two rows and two columns.")
    require(
        1 <= rank <= max_rank,
        f"The rank must be from 1 to {max_rank} for {height} rows and {width} columns, but is {rank}.",
    )
    require(0 <= holdout <= 0.5, f"holdout must be from 0 to 0.5, but is {holdout}.")
    rating_bounds = rating_range(values)
    if bounds is None:
        bounds = rating_bounds or (None, None)
    bounds = checked_bounds(bounds)
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(values))
    test, non_test = np.split(shuffled, [math.ceil(holdout * len(values))])
    validation, training = np.split(non_test, [math.ceil(_VALIDATION_SHARE * len(non_test))])

    scaling = Scaling.of(
        (rows[non_test], columns[non_test]), values[non_test], shape, one_unit=rating_bounds is not None
    )
    if scaling.has_mixed_units and len(unseen[scaling.axis]):
        raise UnknownUnits(scaling.axis, int(unseen[scaling.axis][0]))
    scaled = scaling.apply((rows, columns), values)
    cells = Cells(rows, columns, scaled.astype(np.float32))
    max_offset_ridges = [offset_ridge(axis_indices[non_test], scaled[non_test]) for axis_indices in (rows, columns)]

    def subset(indices: np.ndarray) -> Cells:
        return cells.take(np.sort(indices))

    def fit(model: LowRank, indices: np.ndarray, ridge: float) -> None:
        model.fit(subset(indices), ridge, (min(max_offset_ridges[0], ridge), min(max_offset_ridges[1], ridge)))

    # Go from strong ridges to weak ones. Each fit is warm-started from the last, which avoids poor local minima.
    model = best_model = LowRank(shape, rank, subset(non_test), rng)
    ridge = _collapsing_ridge(subset(training), shape)
    search: list[tuple[float, float]] = []
    for stage in range(_MAX_RIDGES):
        errors = [error for _, error in search]
        best_error = min(errors, default=math.inf)
        is_improving_fast = len(errors) > 1 and errors[-1] < 0.7 * errors[-2]
        ridge /= 4 if is_improving_fast else 2
        model.perturb_factors(0.1 * min([1.0, *errors]))
        fit(model, training, ridge)
        validation_error = model.rmse(subset(validation))
        search.append((ridge, validation_error))
        progress(stage + 1, _MAX_RIDGES + 2)
        if validation_error < best_error:
            best_model = copy.deepcopy(model)
        if validation_error > 1.005 * best_error or validation_error < 1e-4:
            break
    ridge = min(search, key=lambda trial: trial[1])[0]

    holdout_rmse = mean_rmse = None
    if len(test):
        fit(best_model, non_test, ridge)
        holdout_rmse = _rmse(_predict(best_model, scaling, rows[test], columns[test]).clip(*bounds) - values[test])
        mean_rmse = _rmse(values[non_test].mean() - values[test])
    progress(_MAX_RIDGES + 1, _MAX_RIDGES + 2)
    fit(best_model, shuffled, ridge)
    progress(_MAX_RIDGES + 2, _MAX_RIDGES + 2)
    return Completion(holdout_rmse, mean_rmse, ridge, search, bounds, observed, index_maps, best_model, scaling)


def _collapsing_ridge(cells: Cells, shape: tuple[int, int]) -> float:
    """Estimate the smallest ridge that makes every factor zero: the top singular value of the observed cells."""
    matrix = scipy.sparse.csr_array((cells.values, (cells.rows, cells.columns)), shape)
    squared_singular_values, _ = lanczos(
        lambda v: torch.from_numpy(matrix @ (matrix.T @ v.numpy())), torch.linspace(1, 2, shape[0]), 10
    )
    return max(float(squared_singular_values[-1]), 1.0) ** 0.5


def _predict(model: LowRank, scaling: Scaling, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Predict in the matrix's original units. `rows` and `columns` are the model's indices."""
    return scaling.undo((rows, columns), model.predict(rows, columns))


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
