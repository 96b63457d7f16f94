"""Helpers for batches: an array with a row per environment, or a dict or tuple of such arrays, following the space."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.errors import TrainingError, UserError


def stack(space: spaces.Space, rows: Any, count: int, name: str = "observation") -> Any:
    """Build a new batch from a list of rows or from a batch. Raises a UserError if they do not fit the space."""
    if (shape := space.shape) is not None:
        return column(rows, (count, *shape), space.dtype, name)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        batch = {key: stack(part, _part(rows, key, name), count, f"{name}[{key!r}]") for key, part in parts}
        return batch if isinstance(space, spaces.Dict) else tuple(batch.values())
    return np.fromiter(rows, object, count)


def column(rows: Any, shape: tuple[int, ...], dtype: Any, name: str) -> np.ndarray:
    """Convert one value per environment to a new array of `shape`. `name` is for the error message."""
    try:
        array = np.array(rows, dtype)
        return array if array.shape == shape else array.reshape(shape)
    except (TypeError, ValueError):
        pass
    if not hasattr(rows, "__len__") or len(rows) != shape[0]:
        raise UserError(f"The environment must return one {name} for each of its {shape[0]} copies, not {rows!r:.80}.")
    array = np.empty(shape, dtype)
    for index, value in enumerate(rows):  # rows may differ in form, as 1.0 and [1.0] do
        try:
            array[index] = np.reshape(np.asarray(value, dtype), shape[1:])
        except (TypeError, ValueError):
            actual = f"shape {value.shape}" if isinstance(value, np.ndarray) else f"the value {value!r:.80}"
            expected = f"its space has shape {shape[1:]}" if shape[1:] else "it must be one number"
            raise UserError(f"The environment's {name} has {actual}, but {expected}.") from None
    return array


def number(value: Any, name: str) -> float:
    """Convert a scalar or a one-element array to a float. `name` is for the error message."""
    return float(value if isinstance(value, float | int) else column([value], (1,), float, name)[0])


def map_arrays(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply `function` to the matching arrays of the batches."""
    first = batches[0]
    if isinstance(first, dict):
        return {key: map_arrays(function, *(batch[key] for batch in batches)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*batches, strict=True))
    return function(*batches)


def join(batches: Any, axis: int = 0) -> Any:
    """Concatenate batches along `axis`."""
    return map_arrays(lambda *parts: np.concatenate(parts, axis), *batches)


def row(batch: Any, index: int) -> Any:
    """A copy of one environment's entry of a batch."""
    if isinstance(batch, np.ndarray):
        return batch[index].copy() if batch.ndim > 1 else batch[index]
    return map_arrays(lambda array: row(array, index), batch)


def set_rows(batch: Any, indices: Iterable[int], rows: Any) -> None:
    """Write the batch `rows` into `batch` at `indices`, in place."""
    if isinstance(batch, np.ndarray):
        for place, index in enumerate(indices):
            batch[index] = rows[place]
    else:
        map_arrays(lambda array, new: set_rows(array, indices, new), batch, rows)


def may_hold_true(flags: Any, count: int) -> bool:
    """False only if `flags` is a tuple of `count` false values. This check is faster than building an array."""
    try:
        return type(flags) is not tuple or len(flags) != count or any(flags)
    except ValueError:
        return True


def require_finite(what: str, values: Any) -> None:
    if type(values) is not np.ndarray:
        if isinstance(values, (dict, list, tuple)):
            for part in values.values() if isinstance(values, dict) else values:
                require_finite(what, part)
            return
        values = np.asarray(values)
    if values.dtype.kind == "f" and 0 in np.isfinite(values).tobytes():  # three times as fast as `all`
        kind = "a NaN" if np.isnan(values).any() else "an infinite"
        raise TrainingError(f"The environment returned {kind} {what}. Training stopped before using it.")


def _part(rows: Any, key: Any, name: str) -> Any:
    try:
        return [entry[key] for entry in rows] if isinstance(rows, list) else rows[key]
    except (LookupError, TypeError):
        raise UserError(f"The environment's {name} lacks the part {key!r}, which its space has.") from None
