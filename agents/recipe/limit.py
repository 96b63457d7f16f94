"""The Lagrange multiplier of the cost constraint, which rises while episodes cost more than their limit."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.worlds.batches import number, require_finite
from curvrl.errors import require

# What the largest excess cost adds to the multiplier's logarithm: in each period, and at once.
_INTEGRAL_GAIN = 0.15
_PROPORTIONAL_GAIN = 0.75
_PERIOD_SAMPLES = 2048
_MIN_PERIODS = 100  # a run that would have fewer periods gets shorter ones
_MIN_LEVEL = math.log(0.01)
_MAX_LEVEL = math.log(1e4)


def costs_of(rollout: Rollout) -> np.ndarray:
    """Each step's `info["cost"]`, as `(steps, envs)`."""
    assert rollout.infos is not None
    costs = np.zeros(rollout.rewards.shape, np.float32)
    for index, info in np.ndenumerate(rollout.infos):
        if "cost" in info:
            costs[index] = number(info["cost"], 'info["cost"]')
        else:
            require(rollout.idle[index], 'With a cost_limit, every step must give info["cost"], also where it is 0.')
    require_finite("cost", costs)
    return costs


@dataclass
class LagrangeMultiplier:
    """A proportional-integral controller on the multiplier's logarithm, so that no unit of reward or cost matters.

    Attributes:
        cost, length: running means of a step's cost and of an episode's length, which show a change sooner than
            the sums of finished episodes do.
        unit: the multiplier at which the first costs would have been as large as the rewards.
        level: the integral term.
        episodes: the total costs of the last 100 episodes.
    """

    cost: float = 0.0
    length: float = 0.0
    unit: float = 0.0
    level: float = 0.0
    multiplier: float = 0.0
    episodes: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop the episodes in progress, since all environments have been reset."""
        self._sums = np.zeros((1, 2))  # the cost and the length of each environment's episode so far

    @property
    def episode_cost(self) -> float:
        return float(np.mean(self.episodes))

    def watch(self, rollout: Rollout, costs: np.ndarray, limit: float, budget: int) -> None:
        """Update the multiplier from a rollout's `(steps, envs)` costs. `budget` is the run's length in samples."""
        periods = min(costs.size / min(_PERIOD_SAMPLES, budget / _MIN_PERIODS), 2)
        cost_rate = min(periods / 2, 1) if self.unit else 1
        self.cost += (float(costs[~rollout.idle].mean()) - self.cost) * cost_rate
        sums = self._sums + np.dstack([costs, ~rollout.idle]).cumsum(0)
        for step, env, info in rollout.endings:
            if STAGGERED not in info:
                cost, length = sums[step, env].tolist()
                self.episodes = [*self.episodes[-99:], cost]
                self.length += (length - self.length) * (0.05 if self.length else 1)
            sums[step:, env] -= sums[step, env]
        self._sums = sums[-1]
        if not self.unit and costs.any() and rollout.rewards.any():
            self.unit = float(np.abs(rollout.rewards).mean() / np.abs(costs[costs != 0]).mean())
        if self.length and (total := abs(self.cost) * self.length + limit):
            excess = (self.cost * self.length - limit) / total
            level_change = _INTEGRAL_GAIN * periods * excess if self.unit else 0.0
            self.level = min(max(self.level + level_change, _MIN_LEVEL), _MAX_LEVEL)
            self.multiplier = self.unit * math.exp(self.level + _PROPORTIONAL_GAIN * excess)
