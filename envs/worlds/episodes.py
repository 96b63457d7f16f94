"""Counts an environment's true episodes, beneath the wrappers that change rewards or end episodes early."""

import copy
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from curvrl.envs.worlds.action_repeat import ActionRepeat
from curvrl.envs.worlds.base import Info, Start
from curvrl.envs.worlds.batches import number


class Tally(gym.Wrapper):
    """Records the last episode's return and length in `finished`, even if an outer wrapper ends it with a reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.finished: Info | None = None
        self._total = 0.0
        self._length = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        self._finish()
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._total += number(reward, "reward")
        self._length += 1
        if terminated or truncated:
            self._finish()
        return result

    def _finish(self) -> None:
        if self._length and self.finished is None:
            self.finished = {"r": self._total, "l": self._length}
        self._total = 0.0
        self._length = 0


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The wrappers from the outside in, and then the environment."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def is_monitor(layer: Any) -> bool:
    """Whether this is SB3's `Monitor` or Gymnasium's equivalent. SB3's is duck-typed: importing it loads torch."""
    is_sb3_monitor = isinstance(layer, gym.Wrapper) and hasattr(type(layer), "get_episode_rewards")
    return is_sb3_monitor or isinstance(layer, gym.wrappers.RecordEpisodeStatistics)


def tally(env: gym.Env) -> Tally | None:
    """Insert a `Tally` beneath the innermost monitor or reward normaliser, if any. Returns the innermost `Tally`."""
    above: list[Any] = [
        layer for layer in layers(env) if is_monitor(layer) or isinstance(layer, gym.wrappers.NormalizeReward)
    ]
    if above and not isinstance(above[-1].env, Tally):
        above[-1].env = Tally(above[-1].env)
    tallies = [layer for layer in layers(env) if isinstance(layer, Tally)]
    return tallies[-1] if tallies else None


def with_time_limit(env: gym.Env, steps: int) -> gym.Env:
    """Add a time limit beneath the innermost monitor. Above it, the limit might end only one life of a game."""
    monitors: list[Any] = [layer for layer in layers(env) if is_monitor(layer)]
    if not monitors:
        return gym.wrappers.TimeLimit(env, steps)
    monitors[-1].env = gym.wrappers.TimeLimit(monitors[-1].env, steps)
    return env


def time_limit(layer: Any, beneath: list[int | None]) -> int | None:
    """For `fold`: the maximum episode length, or None. In a vector environment, the first environment decides."""
    layer_limit: Any = None
    if isinstance(layer, ActionRepeat):
        return beneath[0] and math.ceil(beneath[0] / layer.repeat)
    if isinstance(layer, gym.wrappers.TimeLimit):
        # TimeLimit exposes its limit only through a copy of the inner spec, which an environment need not have.
        probe: Any = copy.copy(layer)
        probe.env = SimpleNamespace(spec=EnvSpec("Limited"))
        layer_limit = probe.spec.max_episode_steps
    elif isinstance(layer, gym.Env) and not isinstance(layer, gym.Wrapper | VectorEnv):
        layer_limit = getattr(layer, "max_episode_steps", None)
    return min((limit for limit in (layer_limit, *beneath[:1]) if isinstance(limit, int) and limit > 0), default=None)
