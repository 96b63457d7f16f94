"""Checks numerically that a function of actions is a lookup table, or a scale, a shift and a clip of each component."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

#: Operations on an action, in order: `{"affine": [scale, shift]}`, `{"clip": [low, high]}` or `{"table": rows}`.
Steps = list[dict[str, Any]]
#: Gives what a wrapper passes inwards for each of these actions, taken as one episode.
Transform = Callable[[Any], list[Any]]

_MAX_TABLE_ROWS = 100_000
_N_SPREAD_ACTIONS = 65
_TOLERANCE = 1e-5  # wrappers may compute in single precision
_MAGNITUDES = np.outer(10.0 ** np.arange(-4, 7), [1, 3]).ravel()
_ARRAY_SPACES = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


def checked_steps(transform: Transform, outer: Any, inner: Any, always_look_outside: bool) -> Steps | None:
    """The steps that do what `transform` does from the space `outer` to `inner`, or None if no steps do.

    The steps are read from one episode of actions, and must hold for a second one in another order. Actions outside
    `outer` are tried too, unless the transform leaves those inside it unchanged and `always_look_outside` is off.
    """
    if isinstance(outer, spaces.Discrete) and inner.shape is not None and outer.n <= _MAX_TABLE_ROWS:
        return _table_steps(transform, outer, inner)
    if not (isinstance(outer, _ARRAY_SPACES) and isinstance(inner, _ARRAY_SPACES) and outer.shape == inner.shape):
        return [] if outer == inner and _is_identity(transform, outer) else None
    actions = _spread_actions(outer)
    if outer.dtype.kind != "f":
        return _affine_steps(transform, actions.round().astype(outer.dtype))
    box: Any = outer
    extremes = np.multiply.outer([*-_MAGNITUDES, *_MAGNITUDES], np.ones(box.shape))
    actions = np.sort(np.concatenate([actions, extremes]), axis=0).astype(box.dtype)
    steps = _affine_steps(transform, actions.clip(box.low, box.high))
    if steps is None or (steps == [] and outer == inner and not always_look_outside):
        return steps
    try:  # a wrapper above this one may pass on actions outside the space
        return _affine_steps(transform, actions)
    except (AssertionError, ValueError):  # the wrapper rejects them, so they cannot occur
        return steps


def _table_steps(transform: Transform, outer: spaces.Discrete, inner: Any) -> Steps | None:
    actions = np.arange(outer.n) + outer.start
    table = np.array(transform(actions), inner.dtype).reshape(len(actions), *inner.shape)
    order = np.random.default_rng(0).permutation(max(len(actions), _N_SPREAD_ACTIONS)) % len(actions)
    if not np.array_equal(np.array(transform(actions[order]), inner.dtype).ravel(), table[order].ravel()):
        return None
    if isinstance(inner, spaces.Discrete) and np.array_equal(table, actions):
        return []
    offset: Steps = [{"affine": [np.array(1), np.array(-outer.start)]}] if outer.start else []
    return [*offset, {"table": table}]


def _affine_steps(transform: Transform, actions: np.ndarray) -> Steps | None:
    """The scale, shift and clip that give the transform's results for `actions`, which ascend along axis 0."""
    shuffled = np.random.default_rng(0).permuted(actions, axis=0)
    inputs = np.array([actions, shuffled], float)  # (episodes, actions, *shape)
    outputs = np.array([transform(actions), transform(shuffled)], float).reshape(inputs.shape)
    if np.allclose(outputs, inputs, rtol=1e-6, atol=0):
        return []
    scale = np.zeros(actions.shape[1:])
    shift = np.zeros(actions.shape[1:])
    for component in np.ndindex(scale.shape):
        column: Any = (0, slice(None), *component)
        scale[component], shift[component] = _line(inputs[column], outputs[column])
    low = np.array(outputs[0].min(axis=0))
    high = np.array(outputs[0].max(axis=0))
    errors = np.abs(outputs - np.clip(inputs * scale + shift, low, high))
    if not (errors <= _TOLERANCE * (np.abs(inputs * scale) + np.abs(shift)) + 1e-9).all():
        return None
    return [{"affine": [scale, shift]}, {"clip": [low, high]}]


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of the line through the first and the last point that no clip can have moved."""
    is_unclipped = (y.min() < y) & (y < y.max())
    if len(np.unique(x[is_unclipped])) > 1:
        x = x[is_unclipped]
        y = y[is_unclipped]
    slope = (y[-1] - y[0]) / (x[-1] - x[0]) if x[-1] > x[0] else 0.0
    nearest_zero = np.abs(x).argmin()  # where rounding disturbs the intercept least
    return slope, y[nearest_zero] - slope * x[nearest_zero]


def _spread_actions(space: Any) -> np.ndarray:
    """Evenly spread actions, from the lowest to the highest."""
    if isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start + space.nvec - 1
    elif isinstance(space, spaces.Box):
        low = np.maximum(space.low.astype(float), -_MAGNITUDES[-1])
        high = np.minimum(space.high.astype(float), _MAGNITUDES[-1])
    else:
        low = np.zeros(space.shape)
        high = np.ones(space.shape)
    return np.linspace(low, high, _N_SPREAD_ACTIONS)


def _is_identity(transform: Transform, space: Any) -> bool:
    sampler = copy.deepcopy(space)
    sampler.seed(0)
    actions = [sampler.sample() for _ in range(_N_SPREAD_ACTIONS)]
    inputs: Any = [spaces.flatten(space, action) for action in actions]
    outputs: Any = [spaces.flatten(space, action) for action in transform(actions)]
    return np.allclose(outputs, inputs, rtol=_TOLERANCE)
