"""DeepMind Control through envpool, with flat observations: --env control_suite:Control --env-options task=NAME"""

import envpool
import gymnasium as gym
import numpy as np

from curvrl.envs import Step, Worlds


class Control(Worlds):
    def __init__(self, count, task):
        self.count = count
        self.task = task
        self._make(0)
        self.max_episode_steps = self._pool.config["max_episode_steps"]
        self.action_space = self._pool.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._flat(self._pool.reset()[0]).shape[1:])

    def reset(self, index, seed=None, options=None):
        return self._flat(self._pool.reset(np.array([index]))[0])[0], {}

    def reset_all(self, seeds, options):
        if seeds[0] is not None:
            self._make(seeds[0] % 2**30)
        return [(row, {}) for row in self._flat(self._pool.reset()[0])]

    def step(self, actions):
        observations, rewards, terminated, truncated, _ = self._pool.step(actions)
        return Step(self._flat(observations), rewards, terminated, truncated)

    def _make(self, seed):
        self._pool = envpool.make_gymnasium(f"{self.task}-v1", num_envs=self.count, num_threads=1, seed=seed)

    @staticmethod
    def _flat(observations):
        return np.hstack([np.reshape(part, (len(part), -1)) for part in observations.values()])
