"""What wrappers do to an action on its way to the environment, as plain data that an export can apply."""

import copy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers import vector

from curvrl.envs.worlds.action_steps import Steps, checked_steps
from curvrl.envs.worlds.chains import fold, is_sb3
from curvrl.envs.worlds.wrapper_copy import WrapperCopy, copied

#: In these packages only an `ActionWrapper` changes actions, and SB3's `StickyActionEnv`.
_KNOWN_PACKAGES = ("gymnasium", "stable_baselines3", "sb3_contrib", "curvrl")
_ACTION_WRAPPERS = (gym.ActionWrapper, VectorActionWrapper)


class _Map(NamedTuple):
    """The action transform from one layer down to the innermost action `space`."""

    space: Any
    steps: Steps
    wrapper: str = ""  # the one that has the `problem`, or else the outermost one that changes actions
    problem: str = ""  # "refused" or "unchecked"


def action_map(env: Any, may_call_step: bool = False) -> dict[str, Any] | None:
    """Describe how the wrappers of `env` transform an action on its way in. The environment is not changed.

    `ClipAction` and `RescaleAction` are recognised by type. Any other wrapper that can change actions is checked
    numerically, on a copy.

    Args:
        env: a vector environment of Stable-Baselines3 or Gymnasium, or a single environment.
        may_call_step: whether to check wrappers with a custom `step` too. It may log or count outside its copy, so
            only an export asks for this.

    Returns:
        None if no wrapper changes actions. Otherwise the innermost action `"space"` and the `"steps"`, outermost first.
        Or `{"refused": name}`, for a wrapper that steps cannot express, or that differs between environments.
        Or `{"unchecked": name}`, for a wrapper that needs `may_call_step`.
    """
    mapping = fold(env, partial(_map, may_call_step))
    if mapping.problem:
        return {mapping.problem: mapping.wrapper}
    return {"space": mapping.space, "steps": mapping.steps} if mapping.steps else None


def _map(may_call_step: bool, layer: Any, beneath: list[_Map]) -> _Map:
    """For `fold`: the action transform from `layer` inwards."""
    if not beneath:
        return _Map(_action_space(layer), [])
    for mapping in beneath:
        if mapping.problem:
            return mapping
    inner = beneath[0]
    for sibling in beneath[1:]:
        if not data_equivalence(sibling.steps, inner.steps, exact=True):
            return _Map(None, [], inner.wrapper or sibling.wrapper, "refused")
    if not _can_change_actions(layer):
        return inner
    name = type(layer).__name__
    if _has_custom_step(layer) and not may_call_step:
        return _Map(None, [], name, "unchecked")
    # The export clips to the innermost space, which covers a clip to the same space with no step beneath it.
    steps = _steps(layer, always_look_outside=bool(inner.steps) or not _has_custom_step(layer))
    if steps is None:
        return _Map(None, [], name, "refused")
    return _Map(inner.space, steps + inner.steps, name) if steps else inner


def _can_change_actions(layer: Any) -> bool:
    if not (isinstance(layer, gym.Wrapper | VectorWrapper) or is_sb3(layer, "VecEnvWrapper")):
        return False
    if not getattr(type(layer), "changes_actions", True):
        return False
    return isinstance(layer, _ACTION_WRAPPERS) or type(layer).__name__ == "StickyActionEnv" or _has_custom_step(layer)


def _has_custom_step(layer: Any) -> bool:
    """Whether a wrapper's `step` or `step_async` is defined outside the known packages."""
    methods = [getattr(type(layer), name) for name in ("step", "step_async") if hasattr(type(layer), name)]
    return any(str(method.__module__).partition(".")[0] not in _KNOWN_PACKAGES for method in methods)


def _action_space(layer: Any) -> Any:
    """The action space of one environment."""
    return getattr(layer, "single_action_space" if isinstance(layer, VectorEnv) else "action_space", None)


def _steps(layer: Any, always_look_outside: bool) -> Steps | None:
    """The steps that one wrapper applies to actions: empty if there are none, None if they cannot be expressed."""
    outer = _action_space(layer)
    inner = _action_space(layer.venv if is_sb3(layer, "VecEnvWrapper") else layer.env)
    if type(layer) in (wrappers.ClipAction, vector.ClipAction):
        return [{"clip": [inner.low.astype(float), inner.high.astype(float)]}]
    if type(layer) in (wrappers.RescaleAction, vector.RescaleAction) and inner.is_bounded():
        scale = (inner.high.astype(float) - inner.low) / (outer.high.astype(float) - outer.low)
        return [{"affine": [np.array(scale), np.array(inner.low - scale * outer.low)]}]
    try:
        with copied(layer) as wrapper_copy:
            random_state = wrapper_copy.random_state()
            transform = _CopyTransform(wrapper_copy, outer, inner)
            steps = checked_steps(transform, outer, inner, always_look_outside)
            is_random = wrapper_copy.random_state() != random_state
    except Exception:  # it needs more than an action, such as the environment's state
        return None
    # A wrapper that passes every action on unchanged may add noise to observations, or need a real step's results.
    if steps == [] and not isinstance(layer, _ACTION_WRAPPERS):
        return []
    return None if is_random or (steps and transform.has_failed) else steps


class _CopyTransform:
    """Steps the copy of a wrapper through an episode of actions, and returns those that it passes inwards.

    Attributes:
        has_failed: whether `reset` raised, or `step` did after it had passed its action on. The copy may then have
            missed an update of its state.
    """

    def __init__(self, wrapper_copy: WrapperCopy, outer: Any, inner: Any) -> None:
        self.has_failed = False
        self._wrapper = wrapper_copy.wrapper
        self._received = wrapper_copy.received
        self._outer = outer
        self._is_vector = not isinstance(self._wrapper, gym.Env)
        self._inner_batch = batch_space(inner, self._wrapper.num_envs) if self._is_vector else inner

    def __call__(self, actions: Any) -> list[Any]:
        try:
            self._wrapper.reset()
        except Exception:
            self.has_failed = True
        return [self._passed_on(copy.deepcopy(action)) for action in actions]

    def _passed_on(self, action: Any) -> Any:
        if self._is_vector:
            count = self._wrapper.num_envs
            empty: Any = create_empty_array(self._outer, count)
            action = concatenate(self._outer, [action] * count, empty)
        self._received.clear()
        try:
            self._wrapper.step(action)
        except Exception:
            if not self._received:
                raise
            self.has_failed = True
        rows = self._received
        if self._is_vector:
            rows = [row for batch in rows for row in iterate(self._inner_batch, batch)]
        if not all(data_equivalence(row, rows[0], exact=True) for row in rows[1:]):
            raise RuntimeError("One action became several.")
        return rows[0]
