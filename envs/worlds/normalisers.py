"""Turns Gymnasium's running normalisers into pass-throughs, for an agent whose policy holds the statistics."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorObservationWrapper, VectorRewardWrapper
from gymnasium.wrappers import vector
from gymnasium.wrappers.utils import RunningMeanStd

from curvrl.envs.worlds.chains import fold
from curvrl.envs.worlds.wrapper_copy import copied

_NORMALISERS: dict[str, tuple[Any, str]] = {
    "observations": ((wrappers.NormalizeObservation, vector.NormalizeObservation), "obs_rms"),
    "rewards": ((wrappers.NormalizeReward, vector.NormalizeReward), "return_rms"),
}
#: The wrappers that can clip, with what they change and the method that does it.
_TRANSFORMS = (
    (gym.ObservationWrapper, "observations", "observation"),
    (VectorObservationWrapper, "observations", "observations"),
    (gym.RewardWrapper, "rewards", "reward"),
    (VectorRewardWrapper, "rewards", "rewards"),
)
_MAGNITUDES = np.array([1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 100, 1e4, 1e12, 1e15])
_PROBE_VALUES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])


def bypass_normalisers(env: Any, observations: bool = True, rewards: bool = True) -> set[str]:
    """Make each running `NormalizeObservation` and `NormalizeReward` pass its values on, and so each clip above one.

    One whose `update_running_mean` is off is a fixed transform, and stays. Reset the environment afterwards.

    Args:
        env: a vector environment of Stable-Baselines3 or Gymnasium, or a single environment.

    Returns:
        Those of "observations" and "rewards" that were asked for and are bypassed, by this call or an earlier one.
    """
    wanted = {name for name, is_wanted in (("observations", observations), ("rewards", rewards)) if is_wanted}
    return fold(env, partial(_bypass, wanted))


class _IdentityStatistics(RunningMeanStd):
    """Statistics that stay at mean 0 and variance 1."""

    def update(self, x: Any) -> None:
        return None


def _bypass(wanted: set[str], layer: Any, beneath: list[set[str]]) -> set[str]:
    """For `fold`: bypass `layer` if it is a normaliser or a clip above one. Returns what is bypassed so far."""
    bypassed = set().union(*beneath)
    for name in wanted:
        kinds, attribute = _NORMALISERS[name]
        if isinstance(layer, kinds):
            statistics = getattr(layer, attribute)
            if layer.update_running_mean or isinstance(statistics, _IdentityStatistics):
                setattr(layer, attribute, _IdentityStatistics(shape=np.shape(statistics.mean)))
                layer.epsilon = 0.0
                bypassed.add(name)
    for kind, name, method in _TRANSFORMS:
        if name in bypassed and isinstance(layer, kind):
            _stop_clipping(layer, name, method)
    return bypassed


def _stop_clipping(layer: Any, name: str, method: str) -> None:
    """Replace the wrapper's `method` by a pass-through, if a copy of it behaves as a clip."""
    if name == "rewards":
        shape: Any = (layer.num_envs,) if method == "rewards" else ()
    elif (shape := layer.env.observation_space.shape) is None:
        return
    try:
        with copied(layer) as wrapper_copy:
            clipped = _clipped_shape(getattr(wrapper_copy.wrapper, method), shape)
    except Exception:  # it needs more than a value, so it is no clip
        return
    if clipped is None:
        return
    setattr(layer, method, partial(_pass_through, clipped))
    if isinstance(layer, vector.VectorizeTransformObservation):  # it transforms final observations separately
        layer.wrapper.observation = partial(_pass_through, clipped[1:])  # type: ignore[method-assign]


def _clipped_shape(function: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The output shape of `function` if it is a hard or soft clip, otherwise None.

    In a clip, each output rises with its own input alone, and some outputs level off. A step function such as the
    sign does not count, because it means the same at any scale.
    """
    results = np.array([np.array(function(np.full(shape, value)[()]), float) for value in _PROBE_VALUES])
    table = results.reshape(len(_PROBE_VALUES), -1)
    rises = np.diff(table, axis=0)
    is_flat = np.isclose(table[[0, -1]], table[[1, -2]], rtol=1e-6, atol=0).any(axis=0)
    if table.shape[1] != np.prod(shape) or not (rises >= 0).all() or not (is_flat & ((rises > 0).sum(0) > 2)).any():
        return None
    for picks in np.random.default_rng(0).integers(len(_PROBE_VALUES), size=(8, table.shape[1])):
        outputs = np.ravel(function(_PROBE_VALUES[picks].reshape(shape)[()]))
        if not np.allclose(outputs, table[picks, np.arange(len(picks))]):
            return None
    return results.shape[1:]


def _pass_through(shape: tuple[int, ...], values: Any) -> Any:
    return np.reshape(values, shape) if shape else values
