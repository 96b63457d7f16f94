"""Extract the observed cells from an array, a masked array, a data frame or a sparse matrix."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from curvrl.errors import UserError, require
from curvrl.tasks.completion.numbers import Codes
from curvrl.tasks.completion.quantities import is_id_name
from curvrl.tasks.completion.roles import is_key_name


def observed_cells(matrix: Any, missing: float | str | Iterable[float | str] = ()) -> Any:
    """Return the observed cells as a COO matrix, sorted by row so that a fit does not depend on the input's order."""
    code_or_codes = missing if isinstance(missing, str) or not np.iterable(missing) else [*missing]
    codes = Codes(np.array(code_or_codes, object).flat)
    if not scipy.sparse.issparse(matrix):
        dense = _dense(matrix, codes)
        indices = np.nonzero(~np.isnan(dense))
        matrix = scipy.sparse.coo_array((dense[indices], indices), dense.shape)
    require(matrix.ndim == 2, f"The matrix must have two dimensions, but has {matrix.ndim}.")
    require(matrix.dtype.kind != "c", "The matrix must hold real numbers, but holds complex ones.")
    stored = scipy.sparse.coo_array(matrix)
    values = stored.data.astype(float)
    # A code such as -999.9 is another number once it has been stored in single precision.
    float32_codes = [float(np.float32(code)) for code in codes.numbers]
    is_observed = ~np.isnan(values) & ~np.isin(values, [*codes.numbers, *float32_codes])
    observed = scipy.sparse.csr_array(
        (values[is_observed], (stored.row[is_observed], stored.col[is_observed])), stored.shape
    ).tocoo()
    require(observed.nnz == is_observed.sum(), "The sparse matrix holds some cell twice.")
    require(np.isfinite(observed.data).all(), "The observed values must be finite.")
    return observed


def _dense(matrix: Any, codes: Codes) -> np.ndarray:
    """Convert an array-like or a data frame to a 2-D float array, with NaN in the gaps."""
    names = list(matrix.columns) if isinstance(matrix, pd.DataFrame) else []
    for name in filter(lambda name: is_id_name(name) or is_key_name(name), map(str, names)):
        warnings.warn(f"The column {name!r} is taken for values. If it holds ids, make it the index.", stacklevel=4)
    try:
        masked = np.ma.asarray(matrix if isinstance(matrix, np.ndarray | list | tuple) else np.asarray(matrix))
    except ValueError:
        raise UserError("The matrix's rows must be equally long.") from None
    require(masked.ndim == 2, f"The matrix must have two dimensions, but has {masked.ndim}.")
    require(masked.dtype.kind in "biufOU", f"The matrix must hold real numbers, but holds {masked.dtype}.")
    cells = np.asarray(masked.data)
    is_unmasked = ~np.ma.getmaskarray(masked)
    dense = np.full(cells.shape, np.nan)
    if cells.dtype.kind not in "OU":
        np.copyto(dense, cells, where=is_unmasked)
        return dense
    for row, column in zip(*np.nonzero(is_unmasked & ~pd.isna(cells)), strict=True):
        cell = cells[row, column]
        try:
            if not (isinstance(cell, str) and codes.marks_gap(cell)):
                dense[row, column] = float(cell)
        except (TypeError, ValueError):
            raise UserError(
                f"Row {row}, column {names[column] if names else column} holds {str(cell)[:40]!r}, which is not a "
                "number. Leave labels out, or make them the index; name a code for gaps in missing=."
            ) from None
    return dense
