"""Where an environment's true episodes are counted: beneath the wrappers that change rewards or end episodes early."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from curvrl.envs.worlds.base import Info, Start
from curvrl.envs.worlds.batches import number


class Tally(gym.Wrapper):
    """Keeps the last episode in `finished`, also one that a wrapper above has cut short with a reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.finished: Info | None = None
        self._total, self._length = 0.0, 0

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
        self._total, self._length = 0.0, 0


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The wrappers from the outside in, and then the environment."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def innermost_monitor(env: gym.Env) -> Any:
    """Stable-Baselines3's `Monitor`, which is known by a method since importing it loads torch, or Gymnasium's."""
    monitors = [
        layer
        for layer in layers(env)
        if isinstance(layer, gym.Wrapper)
        and (hasattr(type(layer), "get_episode_rewards") or isinstance(layer, gym.wrappers.RecordEpisodeStatistics))
    ]
    return monitors[-1] if monitors else None


def with_time_limit(env: gym.Env, steps: int) -> gym.Env:
    """Limit the true episodes: above a monitor, a limit might end only a life."""
    monitor = innermost_monitor(env)
    if monitor is None:
        return gym.wrappers.TimeLimit(env, steps)
    monitor.env = gym.wrappers.TimeLimit(monitor.env, steps)
    return env


def time_limit(env: gym.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    if isinstance(own := getattr(env.unwrapped, "max_episode_steps", None), int) and own > 0:
        limits.append(own)
    return min(limits, default=None)
