"""Completing a matrix with no tuning by the user: the ridge is chosen on cells that are set aside."""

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
        bounds: the least and the most that a prediction may be.
    """

    holdout_rmse: float | None
    mean_rmse: float | None
    ridge: float
    search: list[tuple[float, float]]
    bounds: tuple[float, float]
    _observed: Any = field(repr=False)
    _places: list[np.ndarray] = field(repr=False)
    _model: LowRank = field(repr=False)
    _scaling: Scaling = field(repr=False)

    def predict(self, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
        """The model's values at these positions, whether observed or not."""
        rows, columns = np.broadcast_arrays(rows, columns)
        values = np.empty(rows.shape)
        for start in range(0, values.size, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            places = self._places[0][rows.flat[chunk]], self._places[1][columns.flat[chunk]]
            values.flat[chunk] = _predict(self._model, self._scaling, *places).clip(*self.bounds)
        return values[()]

    def filled(self) -> np.ndarray:
        """The dense matrix, with the observed values as they were."""
        observed = self._observed
        matrix = self.predict(*np.indices(observed.shape, sparse=True))
        matrix[observed.row, observed.col] = observed.data
        return matrix


class UnknownUnits(UserError):
    """A row (`axis` 0) or column has no value, among others that each have their own units."""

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
        progress: told how many stages are done, and of how many.
    """
    observed = observed_cells(matrix, missing)
    completion = fit_cells(observed, rank, holdout, seed, bounds, progress)
    if code := suspected_code(observed.data):
        warnings.warn(f"{code} lies far from the other values. If it marks gaps, pass missing={code}.", stacklevel=2)
    for kind, lines in zip(("row", "column"), unseen_lines(observed), strict=True):
        if len(lines):
            message = f"No value is observed in {len(lines)} of the {kind}s, first in {kind} {lines[0]}."
            warnings.warn(f"{message} The average {kind} stands in for them.", stacklevel=2)
    return completion


def unseen_lines(observed: Any) -> list[np.ndarray]:
    """The rows, and the columns, that have no observed value."""
    sides = zip(observed.coords, observed.shape, strict=True)
    return [np.flatnonzero(np.bincount(lines, minlength=size) == 0) for lines, size in sides]


def fit_cells(
    observed: Any, rank: int, holdout: float, seed: int, bounds: Bounds | None, progress: Callable[[int, int], None]
) -> Completion:
    """`observed` comes from `observed_cells`. Only the rows and columns that it touches get parameters."""
    require(observed.nnz >= _FEWEST_CELLS, f"Completion needs at least {_FEWEST_CELLS} observed cells.")
    unseen = unseen_lines(observed)
    places = []
    for size, empty in zip(observed.shape, unseen, strict=True):
        places.append(np.full(size, size - len(empty)))
        places[-1][np.delete(np.arange(size), empty)] = np.arange(size - len(empty))
    rows = places[0][observed.row]
    columns = places[1][observed.col]
    values = observed.data
    shape = height, width = int(rows.max()) + 1, int(columns.max()) + 1
    most = min(height - 1, width - 1, MAX_RANK)
    require(most, "Completion needs observed values in at least two rows and two columns.")
    require(
        1 <= rank <= most, f"The rank must be from 1 to {most} for {height} rows and {width} columns, but is {rank}."
    )
    require(0 <= holdout <= 0.5, f"holdout must be from 0 to 0.5, but is {holdout}.")
    ratings = rating_range(values)
    bounds = checked_bounds((ratings or (None, None)) if bounds is None else bounds)
    order = np.random.default_rng(seed).permutation(len(values))
    test, known = np.split(order, [math.ceil(holdout * len(values))])
    validation, training = np.split(known, [math.ceil(_VALIDATION * len(known))])

    scaling = Scaling.of((rows[known], columns[known]), values[known], shape, one_unit=ratings is not None)
    if scaling.has_own_units and len(unseen[scaling.axis]):
        raise UnknownUnits(scaling.axis, int(unseen[scaling.axis][0]))
    scaled = scaling.apply((rows, columns), values)
    cells = Cells(torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(scaled).float())
    limits = [offset_ridge(lines[known], scaled[known]) for lines in (rows, columns)]

    def part(chosen: np.ndarray) -> Cells:
        return cells.take(torch.from_numpy(np.sort(chosen)))

    def fit(model: LowRank, chosen: np.ndarray, ridge: float) -> None:
        model.fit(part(chosen), ridge, (min(limits[0], ridge), min(limits[1], ridge)))

    # From strong ridges to weak ones, each fit starts at the last, which keeps it out of poor local minima.
    model = best = LowRank(shape, rank, part(known), torch.Generator().manual_seed(seed))
    ridge = _collapsing_ridge(part(training), shape)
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
        holdout_rmse = _rmse(_predict(best, scaling, rows[test], columns[test]).clip(*bounds) - values[test])
        mean_rmse = _rmse(values[known].mean() - values[test])
    progress(_RIDGES + 1, _RIDGES + 2)
    fit(best, order, ridge)
    progress(_RIDGES + 2, _RIDGES + 2)
    return Completion(holdout_rmse, mean_rmse, ridge, search, bounds, observed, places, best, scaling)


def _collapsing_ridge(cells: Cells, shape: tuple[int, int]) -> float:
    """The top singular value of the observed cells: a ridge this strong makes every factor zero."""
    matrix = scipy.sparse.csr_array((cells.values.numpy(), (cells.rows.numpy(), cells.columns.numpy())), shape)
    squares, _ = lanczos(
        lambda v: torch.from_numpy(matrix @ (matrix.T @ v.numpy())), torch.linspace(1, 2, shape[0]), 10
    )
    return max(float(squares[-1]), 1.0) ** 0.5


def _predict(model: LowRank, scaling: Scaling, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return scaling.undo((rows, columns), model.predict(torch.from_numpy(rows), torch.from_numpy(columns)).numpy())


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
