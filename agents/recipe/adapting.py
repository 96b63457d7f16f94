"""Measurements that adapt a run to its task: the horizon that it needs, and what its action noise costs."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.pool.spaces import ActionParts

#: The values that a run switches to once it needs a long horizon.
LONG = {"gamma": 0.999, "gae_lambda": 0.98, "noise_correlation": 0.8}
_OPENINGS_PER_WINDOW = 16
_LATE_HORIZONS = 4  # a step is late once it is this many horizons into its episode
_SHORT_EPISODES = 64  # if so many end before the first window is full, the horizon covers most of an episode
_MAX_LATE_GAIN = 0.25  # as a share of the openings' gain; with less, a window counts as short-sighted
_WINDOWS_IN_A_ROW = 2  # short-sighted windows that it takes to lengthen the horizon
_MIN_REGRESSION_STEPS = 200


@dataclass
class Horizon:
    """Detects a short-sighted policy, which uses up what it starts with and needs a longer horizon than scheduled.

    An opening is an episode's first `1 / (1 - gamma)` steps. The sign is that learning raises the openings' rewards,
    and not those of late steps. It must last as long as its windows would take with episodes of full length, since a
    robot that is learning to run also starts well and then trips.

    Attributes:
        first_window: the first openings' mean reward, that mean's variance, and the mean reward of late steps.
        is_long: whether the sign has been detected.
    """

    first_window: list[float] = field(default_factory=list)
    is_long: bool = False
    is_watching: bool = True

    def __post_init__(self) -> None:
        self._streak_windows = 0
        self._streak_steps = 0
        self._longest_episode = 0
        self._n_episodes = 0
        self._late_count = 0
        self._late_sum = 0.0
        self._openings: list[float] = []
        self.forget()

    def forget(self) -> None:
        """Drop the episodes in progress, since all environments have been reset."""
        self._ages = np.zeros(1, int)
        self._episode_returns = np.zeros(1)

    def watch(self, rollout: Rollout, gamma: float) -> bool:
        """Take in a rollout, and return whether it is the one that sets `is_long`. `gamma` is the run's first."""
        if not self.is_watching or gamma >= LONG["gamma"]:
            return False
        horizon_steps = round(1 / (1 - gamma))
        self._accumulate_rewards(rollout, horizon_steps)
        if len(self._openings) >= _OPENINGS_PER_WINDOW and self._late_count >= _OPENINGS_PER_WINDOW * horizon_steps:
            self._evaluate_window()
            self._late_sum = 0.0
            self._late_count = 0
            self._openings = []
        elif not self.first_window and self._n_episodes >= _SHORT_EPISODES:
            self.is_watching = False
        return self.is_long

    def _accumulate_rewards(self, rollout: Rollout, horizon_steps: int) -> None:
        """Add the rollout's openings and late steps to the current window."""
        for rewards, dones, is_sample in zip(rollout.rewards, rollout.dones, ~rollout.idle, strict=True):
            ages = self._ages + is_sample
            returns = self._episode_returns + rewards
            self._openings += (returns[ages == horizon_steps] / horizon_steps).tolist()
            late_rewards = rewards[ages > _LATE_HORIZONS * horizon_steps]
            self._late_sum += float(late_rewards.sum())
            self._late_count += len(late_rewards)
            self._ages = ages * ~dones
            self._episode_returns = returns * ~dones
            self._streak_steps += int(is_sample.sum())
            self._longest_episode = max(self._longest_episode, int(ages.max()))
        self._n_episodes += sum(STAGGERED not in info for _, _, info in rollout.endings)

    def _evaluate_window(self) -> None:
        """Compare the full window with the first one, and set `is_long` once the sign has lasted long enough."""
        opening = float(np.mean(self._openings))
        late = self._late_sum / self._late_count
        variance = float(np.var(self._openings, ddof=1)) / len(self._openings)
        self.first_window = self.first_window or [opening, variance, late]
        first_opening, first_variance, first_late = self.first_window
        gain = opening - first_opening
        is_significant = gain > 2 * math.sqrt(variance + first_variance)
        if is_significant and late - first_late < _MAX_LATE_GAIN * gain:
            self._streak_windows += 1
        else:
            self._streak_windows = 0
            self._streak_steps = 0
        required_steps = _WINDOWS_IN_A_ROW * _OPENINGS_PER_WINDOW * self._longest_episode
        if self._streak_windows >= _WINDOWS_IN_A_ROW and self._streak_steps >= required_steps:
            self.is_long = True
            self.is_watching = False


def excess_noise(rollout: Rollout, parts: ActionParts) -> float:
    """How far to lower the log std, where the cost of large actions makes it best to end an episode early.

    Rewards are regressed on the actions' squared size. The noise that remains costs half of what a step without any
    would earn.
    """
    usable = ~(rollout.dones | rollout.idle)
    low = parts.low
    high = parts.high
    has_terminated = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings)
    rewards = rollout.rewards[usable].astype(float)
    if not (parts.n_continuous and has_terminated and len(rewards) >= _MIN_REGRESSION_STEPS and rewards.mean() < 0):
        return 0.0
    half_range = np.where(high > low, high / 2 - low / 2, 1)
    actions = (rollout.actions[usable][:, : len(low)] - (low / 2 + high / 2)) / half_range
    squared_sizes = np.square(actions.clip(-1, 1)).sum(axis=1, dtype=float)
    if not squared_sizes.std():
        return 0.0
    (slope, reward_at_rest), covariance = np.polyfit(squared_sizes, rewards, 1, cov=True)
    # The zero action earns little, or not significantly more than nothing.
    if reward_at_rest < max(3 * math.sqrt(covariance[1, 1]), -rewards.mean() / 3):
        return 0.0
    noise_cost = -slope * actions.var(axis=0).sum()
    return max(math.log(noise_cost / (reward_at_rest / 2)) / 2, 0.0)
