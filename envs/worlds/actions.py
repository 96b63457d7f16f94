"""What wrappers do to an action on its way to the environment, as plain data."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.action_steps import Steps, fit_steps
from curvrl.envs.worlds.chains import fold, is_sb3
from curvrl.envs.worlds.wrapper_copy import Trial, trying

_STEPPING = ("step", "step_async")


class _Map(NamedTuple):
    """The action transform from one layer down to the innermost action `space`."""

    space: Any
    steps: Steps | None  # None if they could not be determined
    wrapper: str  # the outermost wrapper that changes actions, or the one whose steps could not be determined


def action_map(env: Any) -> dict[str, Any] | None:
    """Describe how the wrappers of `env` transform an action on its way in. The environment is not changed.

    Args:
        env: a vector environment of Stable-Baselines3 or Gymnasium, or a single environment.

    Returns:
        None if no wrapper changes actions. Otherwise the innermost action `"space"` and the `"steps"`, outermost first:
        `{"affine": [scale, shift]}`, `{"clip": [low, high]}`, or `{"table": array}`, whose rows an action indexes.
        Or `{"refused": name}`, for a wrapper that these cannot express, or that differs between environments.
    """
    mapping = fold(env, partial(_map, {}))
    if mapping.steps is None:
        return {"refused": mapping.wrapper}
    return {"space": mapping.space, "steps": mapping.steps} if mapping.steps else None


def _map(known: dict[Any, Steps | None], layer: Any, beneath: list[_Map]) -> _Map:
    """For `fold`: the action transform from `layer` inwards.

    `known` caches each wrapper's steps from the previous environment, as a first guess for the next.
    """
    if not beneath:
        return _Map(_space(layer), [], "")
    inner = beneath[0]
    for sibling in beneath[1:]:
        if not data_equivalence(sibling.steps, inner.steps, exact=True):
            return _Map(None, None, inner.wrapper or sibling.wrapper)
    if inner.steps is None or isinstance(layer, ActionRepeat):
        return inner
    place = type(layer), len(inner.steps)
    known[place] = steps = _steps(layer, known.get(place))
    if steps == []:
        return inner
    return _Map(inner.space, None if steps is None else steps + inner.steps, type(layer).__name__)


def _space(layer: Any) -> Any:
    return getattr(layer, "single_action_space" if isinstance(layer, VectorEnv) else "action_space", None)


def _steps(layer: Any, guess: Steps | None) -> Steps | None:
    """The steps that one wrapper applies to actions: empty if there are none, None if they cannot be expressed."""
    kind: type = type(layer)
    if is_sb3(layer, "VecEnvWrapper"):
        return None if _alters_actions(kind) or layer.action_space != _space(layer.venv) else []
    if not isinstance(layer, gym.Wrapper | VectorWrapper):
        return []
    outer = _space(layer)
    inner = _space(layer.env)
    # A `step` may also log or count, so it is probed only if the wrapper may change actions.
    if not (isinstance(layer, gym.ActionWrapper | VectorActionWrapper) or _alters_actions(kind) or outer != inner):
        return []
    try:
        with trying(layer) as trial:
            steps = fit_steps(partial(_passed_on, trial, outer), trial.wrapper.reset, outer, inner, guess)
            return None if trial.has_drawn() else steps
    except Exception:  # it needs more than an action, such as the environment's state
        return None


def _passed_on(trial: Trial, outer: Any, action: Any) -> Any:
    """The action that the trial's copy of the wrapper passes inwards when it is stepped with `action`."""
    wrapper = trial.wrapper
    is_vector = isinstance(wrapper, VectorEnv)
    if is_vector and isinstance(action, np.ndarray):
        action = np.array([action] * wrapper.num_envs)
    elif is_vector:
        empty: Any = create_empty_array(outer, wrapper.num_envs)
        action = concatenate(outer, [action] * wrapper.num_envs, empty)
    trial.actions.clear()
    try:
        wrapper.step(action)
    except Exception:  # harmless after the action is passed on: the wrapper may need a real step's results
        if not trial.actions:
            raise
    rows = trial.actions
    if is_vector:
        rows = [row for batch in rows for row in iterate(wrapper.env.action_space, batch)]
    if not all(data_equivalence(row, rows[0], exact=True) for row in rows[1:]):
        raise ValueError("One action became several.")
    return rows[0]


@cache
def _alters_actions(kind: type) -> bool:
    """Whether the source code of a wrapper's `step` passes on anything but the action that it was given."""
    methods = [vars(parent).get(name) for parent in kind.__mro__ for name in _STEPPING]
    return any(_alters(method) for method in methods if inspect.isfunction(method))


def _alters(method: Callable[..., Any]) -> bool:
    """Whether a method assigns to its action, writes into it, or steps with something else."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
        name = [*function.args.posonlyargs, *function.args.args][1].arg
    except (OSError, SyntaxError, AttributeError, IndexError):  # no source, as in a REPL, so it must be probed
        return True

    def is_action(node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    for node in ast.walk(function):
        if isinstance(getattr(node, "ctx", None), ast.Store) and is_action(getattr(node, "value", node)):
            return True
        if isinstance(node, ast.keyword) and node.arg == "out" and is_action(node.value):
            return True
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _STEPPING:
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            if given and not is_action(given[-1]):
                return True
    return False
