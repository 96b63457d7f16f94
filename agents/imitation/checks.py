"""Checks of logged arrays against their spaces. An error names the array, and the first row that is wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.policy.spaces import channels_first
from curvrl.envs.pool.spaces import DISCRETE_SPACES, ActionParts, discrete_sizes
from curvrl.errors import UserError, require

#: Takes a message about data that is left out or changed.
Report = Callable[[str], None]
#: Stands for an array that a file holds as a pickle.
PICKLED = object()
# How far an action may lie outside its Box, as a share of the range. A controller's unclipped output lies a little
# outside, and data in other units lies far outside.
_ACTION_TOLERANCE = 0.5
_ROUNDING_TOLERANCE = 1e-5


def as_numbers(label: str, values: Any) -> np.ndarray:
    """Return `values` as a numeric array with at least one axis."""
    require(
        values is not PICKLED,
        f"The array {label!r} is a pickle, and reading one can run any code. "
        "If you trust the file, pass dict(np.load(path, allow_pickle=True)).",
    )
    try:
        array = np.atleast_1d(values)
        if array.dtype.hasobject:
            array = np.array(array.tolist())
    except ValueError:
        raise UserError(f"The rows of the array {label!r} differ in shape.") from None
    require(array.dtype.kind in "biuf", f"The array {label!r} holds {array.dtype}, not numbers.")
    return array


def checked_array(label: str, values: Any, shape: tuple[int, ...], count: int) -> np.ndarray:
    """Return `values` as an array of shape (count, *shape), whose numbers are finite in the networks' float32."""
    array = as_numbers(label, values)
    require(
        len(array) == count and _squeezed(array.shape[1:]) == _squeezed(shape),
        f"The array {label!r} has the shape {array.shape}, but a row for each step needs {(count, *shape)}.",
    )
    array = array.reshape(count, *shape)
    if array.dtype.kind == "f":
        _refuse(label, array, ~(np.abs(array) <= np.finfo(np.float32).max), "is not a finite number in float32")
    return array


def checked_flags(label: str, values: Any, count: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    array = checked_array(label, values, shape, count)
    _refuse(label, array, (array != 0) & (array != 1), "is neither 0 nor 1")
    return array.astype(bool)


def checked_observations(label: str, values: Any, space: Any, count: int) -> np.ndarray:
    """Return one leaf of the observations in its space's dtype. An image may have its channels first or last."""
    array = as_numbers(label, values)
    transposed_space = channels_first(space)
    if array.shape[1:] == transposed_space.shape != space.shape:  # SB3 stores images so
        space = transposed_space
    array = checked_array(label, array, space.shape, count)
    if not isinstance(space, spaces.Box):
        _require_discrete(label, array, space)
    elif space.dtype.kind != "f" and array.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            _refuse(label, array, array.astype(space.dtype) != array, f"the space's {space.dtype} cannot hold")
    return array.astype(space.dtype, copy=False)


def checked_actions(label: str, values: Any, space: Any, count: int, report: Report) -> np.ndarray:
    """Return one leaf of the actions, within its space."""
    array = checked_array(label, values, space.shape, count)
    if not isinstance(space, spaces.Box):
        _require_discrete(label, array, space)
        return array.astype(space.dtype)
    width = space.high.astype(float) - space.low
    clipped = array.astype(float).clip(space.low, space.high)
    excess = np.abs(array - clipped)
    _refuse(label, array, excess > _ACTION_TOLERANCE * width, f"is far outside the space {space}")
    if (excess > _ROUNDING_TOLERANCE * width).any():
        report(f"Some values of {label!r} lie outside the space {space}, and are clipped to it.")
    if space.dtype.kind != "f" and (clipped % 1).any():
        report(f"Some values of {label!r} are fractions, and are rounded to fit the space {space}.")
        clipped = np.rint(clipped)
    return clipped.astype(space.dtype)


def checked_masks(label: str, values: Any, parts: ActionParts, actions: Any, count: int) -> np.ndarray:
    """Return masks of shape (count, entries), each of which allows its row's action."""
    array = as_numbers(label, values)
    masks = checked_flags(label, array.reshape(len(array), -1), count, (sum(parts.mask_sizes),))
    forbidden_rows = np.flatnonzero(~is_legal(parts, masks, parts.rows(actions)))
    if forbidden_rows.size:
        raise UserError(
            f"Row {forbidden_rows[0]} of the array {label!r} forbids the action of that row. "
            "A row's mask must be the one from before its action, with true for what is allowed."
        )
    return masks


def is_legal(parts: ActionParts, masks: np.ndarray, action_rows: np.ndarray) -> np.ndarray:
    """Whether each of the environment's masks, (batch, entries), allows its action, (batch, parts.size)."""
    sizes = parts.mask_sizes
    choices = action_rows[:, parts.n_continuous :][:, : len(sizes)].astype(int)
    return np.asarray(np.take_along_axis(masks, np.cumsum(sizes) - sizes + choices, 1).all(1))


def _require_discrete(label: str, array: np.ndarray, space: Any) -> None:
    sizes = discrete_sizes(space).reshape(space.shape) if isinstance(space, DISCRETE_SPACES) else 2
    index = array.astype(float) - getattr(space, "start", 0)
    _refuse(label, array, index % 1 != 0, f"is not a whole number, as the space {space} needs")
    _refuse(label, array, (index < 0) | (index >= sizes), f"is outside the space {space}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _refuse(label: str, array: np.ndarray, is_wrong: np.ndarray, reason: str) -> None:
    """Raise a UserError that names the first wrong value in `array`, if there is one."""
    if is_wrong.any():
        raise UserError(
            f"Row {np.argwhere(is_wrong)[0][0]} of the array {label!r} holds {array[is_wrong][0]:g}, which {reason}."
        )
