"""DeepMind Control through envpool, with flat observations.

For the command: --env benchmarks.common.control_suite:Control --env-options task=NAME
"""

from collections.abc import Mapping, Sequence
from typing import Any

import envpool
import gymnasium as gym
import numpy as np

from curvrl.envs import Step, Worlds

_Reset = tuple[np.ndarray, dict[str, Any]]


def flatten(observations: Mapping[str, np.ndarray]) -> np.ndarray:
    """Join the parts of a batch of observations into one array of shape (envs, features)."""
    return np.hstack([np.reshape(part, (len(part), -1)) for part in observations.values()])


class Control(Worlds):
    def __init__(self, count: int, task: str) -> None:
        self.count = count
        self.task = task
        self._make_pool(0)
        self.max_episode_steps = self._pool.config["max_episode_steps"]
        self.action_space = self._pool.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, flatten(self._pool.reset()[0]).shape[1:])

    def reset(self, index: int, seed: int | None = None, options: Any = None) -> _Reset:
        return flatten(self._pool.reset(np.array([index]))[0])[0], {}

    def reset_all(self, seeds: Sequence[int | None], options: Any) -> list[_Reset]:
        if seeds[0] is not None:  # envpool takes a seed only when a pool is made
            self._make_pool(seeds[0] % 2**30)
        return [(observation, {}) for observation in flatten(self._pool.reset()[0])]

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, _ = self._pool.step(actions)
        return Step(flatten(observations), rewards, terminated, truncated)

    def _make_pool(self, seed: int) -> None:
        self._pool = envpool.make_gymnasium(f"{self.task}-v1", num_envs=self.count, num_threads=1, seed=seed)
