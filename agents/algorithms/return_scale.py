"""The size of the on-policy critic's returns, so that the reward's unit does not matter."""

import math

import numpy as np

from curvrl.agents.buffers.samplers import discounted_backward_sum
from curvrl.agents.policy.moments import Moments

_CLIP = 10.0


class ReturnScale:
    """Tracks the spread of the discounted sums of rewards, and clips rewards that are isolated outliers."""

    def __init__(self) -> None:
        self.rewards = Moments(1)
        self.sums = Moments(1)
        self._running_sums = np.zeros(1)

    @property
    def size(self) -> float:
        """The sums' standard deviation, or their magnitude if they are constant. 0 until there has been a reward."""
        spread = math.sqrt(self.sums.var[0])
        mean = abs(float(self.sums.mean[0]))
        return spread if spread > 1e-5 * mean else mean

    def clipped(self, rewards: np.ndarray) -> np.ndarray:
        bound = _CLIP * max(self.size, float(self.rewards.peak[0]))
        return rewards.clip(-bound, bound) if self.rewards.peak[0] else rewards

    def add(self, rewards: np.ndarray, continues: np.ndarray, gamma: float) -> None:
        """Update the statistics with a rollout. Both arrays are `(steps, envs)`."""
        self.rewards.add(rewards.reshape(-1, 1))
        sums = self.clipped(rewards).astype(float)
        sums[0] += self._running_sums if self._running_sums.shape == sums[0].shape else 0
        discounted_backward_sum(sums[::-1], gamma * continues[-2::-1])
        self._running_sums = gamma * continues[-1] * sums[-1]
        self.sums.add(sums.reshape(-1, 1))
