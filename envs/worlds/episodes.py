"""Where an environment's true episodes are counted: beneath the wrappers that change rewards or end episodes early."""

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
    """Keeps the last episode in `finished`, also one that a wrapper above has cut short with a reset."""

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
    """Stable-Baselines3's `Monitor`, which is known by a method since importing it loads torch, or Gymnasium's."""
    is_sb3s = isinstance(layer, gym.Wrapper) and hasattr(type(layer), "get_episode_rewards")
    return is_sb3s or isinstance(layer, gym.wrappers.RecordEpisodeStatistics)


def tally(env: gym.Env) -> Tally | None:
    """The tally beneath the innermost monitor or normaliser of rewards, or else one that is there already."""
    above: list[Any] = [own for own in layers(env) if is_monitor(own) or isinstance(own, gym.wrappers.NormalizeReward)]
    if above and not isinstance(above[-1].env, Tally):
        above[-1].env = Tally(above[-1].env)
    tallies = [layer for layer in layers(env) if isinstance(layer, Tally)]
    return tallies[-1] if tallies else None


def with_time_limit(env: gym.Env, steps: int) -> gym.Env:
    """Limit the true episodes: above a monitor, a limit might end only a life."""
    monitors: list[Any] = [layer for layer in layers(env) if is_monitor(layer)]
    if not monitors:
        return gym.wrappers.TimeLimit(env, steps)
    monitors[-1].env = gym.wrappers.TimeLimit(monitors[-1].env, steps)
    return env


def time_limit(layer: Any, beneath: list[int | None]) -> int | None:
    """For `fold`. The most steps of an episode of single environments, by the first of them."""
    own: Any = None
    if isinstance(layer, ActionRepeat):
        return beneath[0] and math.ceil(beneath[0] / layer.repeat)
    if isinstance(layer, gym.wrappers.TimeLimit):
        # It tells its limit only in a copy of the spec beneath it, and an environment need not have one.
        asked: Any = copy.copy(layer)
        asked.env = SimpleNamespace(spec=EnvSpec("Limited"))
        own = asked.spec.max_episode_steps
    elif isinstance(layer, gym.Env) and not isinstance(layer, gym.Wrapper | VectorEnv):
        own = getattr(layer, "max_episode_steps", None)
    return min((limit for limit in (own, *beneath[:1]) if isinstance(limit, int) and limit > 0), default=None)
