"""A function of an action as a table, or as a scale, a shift and a clip, found by trying it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

Steps = list[dict[str, Any]]
_Function = Callable[[Any], Any]

_MOST_ROWS = 100_000
_CHECKS = 64
_TOLERANCE = 1e-5  # wrappers may compute in single precision
_SIZES = np.outer(10.0 ** np.arange(-4, 7), [1, 3]).ravel()
_ARRAYS = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


def fit_steps(
    function: _Function, restart: Callable[[], Any], outer: Any, inner: Any, guess: Steps | None = None
) -> Steps | None:
    """The steps that do what `function` does to actions of the space `outer`, or None if there are none.

    Args:
        restart: begins an episode, which must not change the function.
        guess: steps to check first, which is quicker than finding them.
    """
    restart()
    sampler = copy.deepcopy(outer)
    sampler.seed(0)
    steps: Steps = []
    more: list[Any] = []
    if isinstance(outer, spaces.Discrete) and inner.shape is not None and outer.n <= _MOST_ROWS:
        steps = _table(function, outer, inner)
    elif isinstance(outer, _ARRAYS) and isinstance(inner, _ARRAYS) and outer.shape == inner.shape:
        if guess and _is_surely(guess, function, restart, outer, inner):
            return guess
        ladder, results = _tried(function, outer, inner)
        steps = _line(ladder, results)
        more = list(np.random.default_rng(0).permuted(ladder, axis=0).astype(outer.dtype))
    elif outer != inner:
        return None
    samples = [sampler.sample() for _ in range(_CHECKS)] + more
    return steps if _fits(steps, function, restart, samples, outer, inner) else None


def _is_surely(guess: Steps, function: _Function, restart: Callable[[], Any], outer: Any, inner: Any) -> bool:
    """Whether a guess holds across both spaces and far outside them."""
    with suppress(AssertionError, LookupError, ValueError):
        actions = [*_across(outer)[::4], *_across(inner)[::4], *(np.full(outer.shape, far) for far in (-1e6, 1e6))]
        return outer.dtype.kind == "f" and _fits(guess, function, restart, actions, outer, inner)
    return False


def _fits(steps: Steps, function: _Function, restart: Callable[[], Any], actions: Any, outer: Any, inner: Any) -> bool:
    for count, action in enumerate(actions):
        if count == len(actions) // 2:
            restart()
        found = function(copy.deepcopy(action))
        if not (_agrees(steps, action, found, inner) if outer.shape is not None else _same(outer, action, found)):
            return False
    return True


def _table(function: _Function, outer: spaces.Discrete, inner: Any) -> Steps:
    actions = np.arange(outer.n) + outer.start
    table = np.array([np.reshape(function(action), inner.shape) for action in actions], inner.dtype)
    if isinstance(inner, spaces.Discrete) and np.array_equal(table, actions):
        return []
    offset: Steps = [{"affine": [np.array(1), np.array(-outer.start)]}] if outer.start else []
    return [*offset, {"table": table}]


def _tried(function: _Function, outer: Any, inner: Any) -> tuple[np.ndarray, np.ndarray]:
    """Actions of all sizes, and what becomes of them."""

    def results(ladder: np.ndarray) -> np.ndarray:
        return np.array([np.reshape(function(np.array(action)), outer.shape) for action in ladder], float)

    inside = _across(outer)
    if outer.dtype.kind != "f":
        inside = inside.round().astype(outer.dtype)
        return inside, results(inside)
    # A wrapper above may hand on what lies outside the space.
    far = np.multiply.outer([*-_SIZES, *_SIZES], np.ones(outer.shape))
    ladder = np.sort(np.concatenate([inside, _across(inner), far]), axis=0)
    try:
        found = results(ladder)
    except (AssertionError, ValueError):  # which it may refuse
        ladder = ladder.clip(outer.low, outer.high)
        found = results(ladder)
    # A narrow clip may leave no rung between its bounds.
    left = np.where(found == found[0], ladder, ladder[0]).max(axis=0)
    right = np.where(found == found[-1], ladder, ladder[-1]).min(axis=0)
    between = np.linspace(left, right, 33)
    return np.concatenate([ladder, between]), np.concatenate([found, results(between)])


def _across(space: Any) -> np.ndarray:
    """Evenly spread actions, from the lowest to the highest."""
    if isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start + space.nvec - 1
    elif isinstance(space, spaces.Box):
        low, high = (np.clip(bound, -_SIZES[-2], _SIZES[-2]) for bound in (space.low * 1.0, space.high * 1.0))
    else:
        low = np.zeros(space.shape)
        high = np.ones(space.shape)
    return np.linspace(np.array(low, float), high, 17)


def _line(ladder: np.ndarray, results: np.ndarray) -> Steps:
    columns = zip(ladder.reshape(len(ladder), -1).T, results.reshape(len(ladder), -1).T, strict=True)
    scale, shift, low, high = np.array([_fit(x, y) for x, y in columns]).T.reshape(4, *ladder.shape[1:])
    steps: Steps = []
    if (scale != 1).any() or shift.any():
        steps.append({"affine": [np.array(scale), np.array(shift)]})
    if np.isfinite([low, high]).any():
        steps.append({"clip": [np.array(low), np.array(high)]})
    return steps


def _fit(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float, float]:
    """The scale, shift and bounds of one number."""
    x, first = np.unique(x.astype(float), return_index=True)
    y = y[first]
    low, high = (bound if (y == bound).sum() > 1 else none for bound, none in ((y.min(), -np.inf), (y.max(), np.inf)))
    free = (low < y) & (y < high)
    if free.sum() < 2:
        return 0.0, y[0], -np.inf, np.inf
    x = x[free]
    y = y[free]
    if np.allclose(x, y, rtol=1e-6, atol=0):
        return 1.0, 0.0, low, high
    scale, shift = np.polyfit(x, y, 1, w=1 / (np.abs(y) + np.median(np.abs(y)) + 1e-30))
    return scale, shift, low, high


def _agrees(steps: Steps, action: Any, found: Any, inner: Any) -> bool:
    expected = np.asarray(action)
    size = np.abs(action * 1.0)
    for step in steps:
        if "table" in step:
            expected = step["table"][expected]
            size = np.abs(expected * 1.0)
        elif "affine" in step:
            scale, shift = step["affine"]
            expected = expected * scale + shift
            size = size * np.abs(scale) + np.abs(shift)
        else:
            expected = np.clip(expected, *step["clip"])
    error = np.abs(np.reshape(np.asarray(found, float), inner.shape) - expected)
    return bool((error <= _TOLERANCE * size + 1e-9).all())


def _same(space: Any, action: Any, found: Any) -> bool:
    flat: list[Any] = [spaces.flatten(space, value) for value in (action, found)]
    return np.allclose(flat[0], flat[1], rtol=_TOLERANCE)
