"""What a run measures of its task: the horizon that it needs, and what its action noise costs."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.pool.spaces import ActionParts

LONG = {"gamma": 0.999, "gae_lambda": 0.98, "noise_correlation": 0.8}
_OPENINGS = 16  # in one window
_LATE = 4  # horizons into an episode
_SHORT_EPISODES = 64  # with so many before a first window is full, the horizon covers most of an episode
_CARRIED_OVER = 0.25
_WINDOWS = 2  # in a row
_FEWEST_STEPS = 200


@dataclass
class Horizon:
    """It watches for a policy that spends what it starts with, and so needs a longer horizon than the schedule's.

    The sign is that learning raises the rewards of an episode's first horizon, and not the later ones. It has to
    last as long as its windows take with whole episodes, since a young runner also starts well and then trips.

    Attributes:
        first_window: the first openings' mean reward, that mean's variance, and the mean reward of later steps.
        is_long: whether the sign has been seen.
    """

    first_window: list[float] = field(default_factory=list)
    is_long: bool = False
    is_watching: bool = True

    def __post_init__(self) -> None:
        self._in_a_row = self._lasted = self._longest = self._ended = self._late_count = 0
        self._late_sum, self._openings = 0.0, list[float]()
        self.forget()

    def forget(self) -> None:
        """All worlds start an episode."""
        self._ages = np.zeros(1, int)
        self._sums = np.zeros(1)

    def watch(self, rollout: Rollout, gamma: float) -> bool:
        """Whether this is the rollout that makes it `is_long`. `gamma` is the run's first."""
        if not self.is_watching or gamma >= LONG["gamma"]:
            return False
        span = round(1 / (1 - gamma))
        self._sort_by_age(rollout, span)
        if len(self._openings) >= _OPENINGS and self._late_count >= _OPENINGS * span:
            self._judge()
            self._late_sum = 0.0
            self._late_count = 0
            self._openings = []
        elif not self.first_window and self._ended >= _SHORT_EPISODES:
            self.is_watching = False
        return self.is_long

    def _sort_by_age(self, rollout: Rollout, span: int) -> None:
        for rewards, dones, counts in zip(rollout.rewards, rollout.dones, ~rollout.idle, strict=True):
            ages = self._ages + counts
            sums = self._sums + rewards
            self._openings += (sums[ages == span] / span).tolist()
            late = rewards[ages > _LATE * span]
            self._late_sum, self._late_count = self._late_sum + float(late.sum()), self._late_count + len(late)
            self._ages = ages * ~dones
            self._sums = sums * ~dones
            self._lasted, self._longest = self._lasted + int(counts.sum()), max(self._longest, int(ages.max()))
        self._ended += sum(STAGGERED not in info for _, _, info in rollout.endings)

    def _judge(self) -> None:
        opening = float(np.mean(self._openings))
        late = self._late_sum / self._late_count
        variance = float(np.var(self._openings, ddof=1)) / len(self._openings)
        first_opening, first_variance, first_late = self.first_window = self.first_window or [opening, variance, late]
        gain = opening - first_opening
        is_spending = gain > 2 * math.sqrt(variance + first_variance) and late - first_late < _CARRIED_OVER * gain
        self._in_a_row, self._lasted = (self._in_a_row + 1, self._lasted) if is_spending else (0, 0)
        if self._in_a_row >= _WINDOWS and self._lasted >= _WINDOWS * _OPENINGS * self._longest:
            self.is_long = True
            self.is_watching = False


def excess_noise(rollout: Rollout, parts: ActionParts) -> float:
    """How much too high the log std is, where the cost of large actions makes an episode's early end its best.

    The rest of the noise costs half of what a step without any would earn.
    """
    usable = ~(rollout.dones | rollout.idle)
    low = parts.low
    high = parts.high
    can_end = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings)
    rewards = rollout.rewards[usable].astype(float)
    if not (parts.n_continuous and can_end and len(rewards) >= _FEWEST_STEPS and rewards.mean() < 0):
        return 0.0
    half = np.where(high > low, high / 2 - low / 2, 1)
    actions = (rollout.actions[usable][:, : len(low)] - (low / 2 + high / 2)) / half
    efforts = np.square(actions.clip(-1, 1)).sum(axis=1, dtype=float)
    if not efforts.std():
        return 0.0
    (slope, at_rest), covariance = np.polyfit(efforts, rewards, 1, cov=True)
    if at_rest < max(3 * math.sqrt(covariance[1, 1]), -rewards.mean() / 3):  # idling earns little, or nothing for sure
        return 0.0
    return max(math.log(-slope * actions.var(axis=0).sum() / (at_rest / 2)) / 2, 0.0)
