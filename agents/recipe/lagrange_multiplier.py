"""The Lagrange multiplier of the cost constraint, which rises while the deterministic policy costs too much."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.agents.recipe.constants import COST_LIMIT
from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.worlds.batches import number, require_finite
from curvrl.errors import require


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
        cost, length: running means of a deterministic step's cost and of an episode's length, which show a change
            sooner than the sums of finished episodes do. `length` is 0 until an episode has ended.
        earlier_cost: a slower running mean of `cost`, which gives its trend.
        unit: the multiplier at which the first costs would have been as large as the rewards.
        step_cost: the mean size of those first costs that were not 0.
        level: the integral term.
        gain: scales both terms. It falls while the cost swings about the limit (Kesten's rule).
        excess: how far the cost was last over the limit, from -1 to 1.
        episodes: the total costs of the last 100 episodes, exploring or not.
    """

    cost: float = 0.0
    earlier_cost: float = 0.0
    length: float = 0.0
    unit: float = 0.0
    step_cost: float = 0.0
    level: float = 0.0
    gain: float = 1.0
    excess: float = 0.0
    multiplier: float = 0.0
    episodes: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.forget(None)

    def forget(self, time_limit: int | None) -> None:
        """Drop the episodes in progress, since all environments have been reset."""
        self._time_limit = time_limit
        self._sums = np.zeros((1, 2))  # the cost and the length of each environment's episode so far

    @property
    def episode_length(self) -> float:
        """Until an episode has ended, the time limit stands in, or else the longest episode so far."""
        return self.length or self._time_limit or float(self._sums[:, 1].max())

    @property
    def deterministic_cost(self) -> float:
        """The expected cost of an episode of the deterministic policy."""
        return self.cost * self.episode_length

    @property
    def coming_cost(self) -> float:
        """What `deterministic_cost` would soon be, if its trend held."""
        trend = (self.cost - self.earlier_cost) / COST_LIMIT.trend_periods
        return (self.cost + COST_LIMIT.lookahead_periods * trend) * self.episode_length

    @property
    def is_lowest(self) -> bool:
        return not self.unit or self.level <= math.log(COST_LIMIT.multiplier_range[0])

    def count_episodes(self, rollout: Rollout, costs: np.ndarray, is_deterministic: np.ndarray) -> list[float]:
        """Record the episodes that end in a rollout, and return their lengths. The arrays are `(steps, envs)`."""
        lengths = []
        sums = self._sums + np.dstack([costs, ~rollout.idle]).cumsum(0)
        for step, env, info in rollout.endings:
            if STAGGERED not in info:
                cost, length = sums[step, env].tolist()
                self.episodes = [*self.episodes[-99:], cost]
                lengths.append(length)
                if is_deterministic[step, env] or not self.length:
                    self.length += (length - self.length) * (0.1 if self.length else 1)
            sums[step:, env] -= sums[step, env]
        self._sums = sums[-1]
        return lengths

    def steer(self, rollout: Rollout, costs: np.ndarray, is_measured: np.ndarray, limit: float, budget: int) -> None:
        """Update the multiplier from the steps that `is_measured` marks. `budget` is the run's length in samples."""
        if not is_measured.any():
            return
        period = min(COST_LIMIT.period_samples, budget / COST_LIMIT.least_periods)
        periods = min(COST_LIMIT.deterministic_every * np.count_nonzero(is_measured) / period, 2)
        cost_rate = min(periods / 2, 1) if self.unit else 1
        self.cost += (float(costs[is_measured].mean()) - self.cost) * cost_rate
        self.earlier_cost += (self.cost - self.earlier_cost) * (periods / COST_LIMIT.trend_periods if self.unit else 1)
        if not self.unit and costs.any() and rollout.rewards.any():
            step_cost = np.abs(costs[costs != 0]).mean()
            self.step_cost = float(step_cost)
            self.unit = float(np.abs(rollout.rewards).mean() / step_cost)
        if not self.unit:
            return
        total = abs(self.deterministic_cost) + limit
        excess = (self.deterministic_cost - limit) / total if total else 0.0
        has_crossed = excess * self.excess < 0
        self.gain *= COST_LIMIT.gain_cut if has_crossed else COST_LIMIT.gain_growth**periods
        self.gain = min(max(self.gain, COST_LIMIT.least_gain), 1)
        self.excess = excess
        # The KL bound limits the actor's speed. A multiplier that kept rising meanwhile would drive it far too low.
        if (self.coming_cost - limit) * excess > 0:
            level = self.level + self.gain * COST_LIMIT.integral_gain * periods * excess
            lowest, highest = map(math.log, COST_LIMIT.multiplier_range)
            self.level = min(max(level, lowest), highest)
        self.multiplier = self.unit * math.exp(self.level + self.gain * COST_LIMIT.proportional_gain * excess)
