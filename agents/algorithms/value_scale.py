"""The offset and the scale of the off-policy critic's values, so that neither of the reward's matters.

A Q network learns `(Q - offset) / scale`. That is a change of variables, which leaves the task as it is.
"""

import math
from dataclasses import replace

import numpy as np

from curvrl.agents.algorithms.replay_sampler import ReplaySampler, lagrangian_rewards
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.recipe.constants import OffPolicyConstants


class ValueScale:
    """Estimated from the replay buffer alone, so it needs no saving.

    Attributes:
        mean_reward, termination_rate: running means over replayed transitions.
        scale: the root mean square of the returns about the offset. It is 0 while all of them are the same.
        reward_bounds: beyond which a stored reward is an outlier.
    """

    def __init__(self, constants: OffPolicyConstants) -> None:
        self._constants = constants
        self._estimated_at: int | None = None
        self._mean_square = 0.0
        self.mean_reward = 0.0
        self.termination_rate = 0.0
        self.scale = 0.0
        self.reward_bounds = -math.inf, math.inf

    def offset(self, gamma: float) -> float:
        """The constant value with no mean TD error (Naik et al., Reward Centering), allowing for terminations."""
        return self.mean_reward / max(1 - gamma * (1 - self.termination_rate), 1e-4)

    def normalise(self, rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
        """The rewards whose values are `(Q - offset) / scale`."""
        return self._centred(rewards, terminated, gamma) / (self.scale or math.inf)

    def update(self, sampler: ReplaySampler) -> None:
        """Estimate everything again, if the replay buffer has grown enough."""
        constants = self._constants
        buffer = sampler.buffer
        gamma = sampler.schedule.gamma
        share, most_rows = constants.statistics_interval
        if self._estimated_at and 0 <= buffer.total - self._estimated_at < min(share * len(buffer), most_rows):
            return
        rate = constants.statistics_rate if self._estimated_at else 1.0
        self._estimated_at = buffer.total

        lowest, highest = self._clipped_range(buffer)
        self.reward_bounds = lowest, highest
        horizon = min(round(1 / max(1 - gamma, 1e-4)), constants.longest_statistics_horizon)
        count = min(constants.statistics_samples, 4 * len(buffer))
        rewards, terminated, is_valid = replace(sampler, reward_bounds=self.reward_bounds).rewards(count, horizon)
        self.mean_reward += rate * (float(rewards[is_valid].mean(dtype=float)) - self.mean_reward)
        self.termination_rate += rate * (float(terminated[is_valid].mean()) - self.termination_rate)

        returns = gamma ** np.arange(len(rewards)) @ (self._centred(rewards, terminated, gamma) * is_valid)
        self._mean_square += rate * (float(np.square(returns).mean()) - self._mean_square)
        # A rare reward may be missing from the sample, and must not make a huge target when it is drawn.
        extremes = lagrangian_rewards(sampler.policy, np.array([lowest, highest]), None, sampler.schedule)
        scale = max(math.sqrt(self._mean_square), float(np.ptp(extremes)) / constants.largest_scaled_reward)
        is_only_rounding = scale <= 1e-9 * abs(self.offset(gamma))
        self.scale = 0.0 if is_only_rounding else scale

    def _centred(self, rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
        return rewards - self.offset(gamma) * (1 - gamma * ~terminated)

    def _clipped_range(self, buffer: ReplayBuffer) -> tuple[float, float]:
        """The lowest and the highest stored reward, but for outliers. A rare reward counts in full once it recurs."""
        constants = self._constants
        rows = np.arange(buffer.first, buffer.total)
        rewards = buffer.read("rewards", rows[buffer.after(rows) > rows])
        periods = np.array_split(rewards, min(constants.outlier_periods, len(rewards)))
        lows = sorted(float(period.min()) for period in periods)
        highs = sorted((float(period.max()) for period in periods), reverse=True)
        rank = min(constants.outlier_recurrences, len(periods)) - 1
        margin = constants.outlier_margin * (highs[rank] - lows[rank])
        if margin <= 0:  # all other rewards are the same, so these are all there is to learn from
            return lows[0], highs[0]
        return max(lows[0], lows[rank] - margin), min(highs[0], highs[rank] + margin)
