"""Safety-Gymnasium's `step`, which returns (observation, reward, cost, terminated, truncated, info)."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from curvrl.envs.worlds.episodes import Tally, layers
from curvrl.envs.worlds.isolation import is_known
from curvrl.errors import UserError, require


def with_cost_in_info(result: Any) -> Any:
    """A step's six values as Gymnasium's five, with the third as `info["cost"]`. Anything else is left as it is."""
    if not (isinstance(result, tuple | list) and len(result) == 6 and isinstance(result[5], dict)):
        return result
    observation, reward, cost, terminated, truncated, info = result
    return observation, reward, terminated, truncated, {**info, "cost": cost}


class CostInInfo(gym.Wrapper):
    """Applies `with_cost_in_info` to each step.

    Attributes:
        has_converted: whether the last step had six values.
    """

    has_converted = False

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        converted = with_cost_in_info(result)
        self.has_converted = converted is not result
        return converted


class _WrapperBase(Tally):
    """What a user's wrapper is applied to. It can hand on as many values as the environment's own `step` returns."""

    converter: CostInInfo | None = None

    def step(self, action: Any) -> Any:
        result = super().step(action)
        if self.converter is None or not self.converter.has_converted:
            return result
        observation, reward, terminated, truncated, info = result
        other_info = {key: value for key, value in info.items() if key != "cost"}
        return observation, reward, info["cost"], terminated, truncated, other_info


class _AboveWrapper(CostInInfo):
    """Converts what a user's wrapper returns, and explains its failure to unpack six values."""

    def __init__(self, env: gym.Env, converter: CostInInfo) -> None:
        super().__init__(env)
        self._converter = converter

    def step(self, action: Any) -> Any:
        try:
            return super().step(action)
        except ValueError as error:
            if self._converter.has_converted and "too many values to unpack" in str(error):
                raise UserError(
                    "The environment's step returns six values, but a wrapper expects five. Apply a converter first, "
                    "such as safety_gymnasium.wrappers:SafetyGymnasium2Gymnasium."
                ) from error
            raise


def accepting_costs(env: gym.Env, make_converter: Callable[[gym.Env], CostInInfo] = CostInInfo) -> gym.Env:
    """Put a converter on the outermost layer that is neither Gymnasium's nor ours, unless it has one already."""
    above: Any = None
    for layer in layers(env):
        if isinstance(layer, CostInInfo):
            break
        if not is_known(layer):
            if above is None:
                return make_converter(layer)
            above.env = make_converter(layer)
            break
        above = layer
    return env


def wrapped(env: gym.Env, wrapper: Callable[[gym.Env], gym.Env]) -> gym.Env:
    """Apply the user's `wrapper`. As in Stable-Baselines3, episode statistics are taken beneath it.

    If the environment returns six values, so does what the wrapper gets, unless its `step` is Gymnasium's or ours.
    """
    converter = next((layer for layer in layers(env) if isinstance(layer, CostInInfo)), None)
    base = _WrapperBase(env)
    result = wrapper(base)
    require(isinstance(result, gym.Env), f"A wrapper must return a gymnasium.Env, not {result!r:.80}.")
    if converter is None:
        return accepting_costs(result)
    innermost = [layer for layer in layers(result) if isinstance(layer, gym.Wrapper) and layer.env is base]
    if innermost and not is_known(type(innermost[0]).step):
        base.converter = converter
    return accepting_costs(result, lambda layer: _AboveWrapper(layer, converter))
