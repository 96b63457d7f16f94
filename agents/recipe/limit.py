"""The price of a unit of cost, which rises while episodes cost more than their limit."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.worlds.batches import number, require_finite
from curvrl.errors import require

_DRIFT, _REFLEX = 0.15, 0.75  # of the price's logarithm: in each period, and at once, for the largest excess
_PERIOD, _PERIODS = 2048, 100  # its samples; fewer in a run that would not have so many periods
_CHEAPEST = math.log(0.01)
_DEAREST = math.log(1e4)


def costs_of(rollout: Rollout) -> np.ndarray:
    assert rollout.infos is not None
    costs = np.zeros(rollout.rewards.shape, np.float32)
    for place, info in np.ndenumerate(rollout.infos):
        if "cost" in info:
            costs[place] = number(info["cost"], 'info["cost"]')
        else:
            require(rollout.idle[place], 'With a cost_limit, every step must give info["cost"], also where it is 0.')
    require_finite("cost", costs)
    return costs


@dataclass
class Limit:
    """A proportional and integral controller on the price's logarithm, so that no unit of reward or cost matters.

    Attributes:
        cost, length: running means of a step's cost and of an episode's length, which show a change sooner than
            the sums of finished episodes do.
        unit: the price at which costs would be as large as rewards, when they were first seen.
        episodes: the costs of the last ones.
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
        """All worlds start an episode."""
        self._sums = np.zeros((1, 2))  # of each world's episode: its cost and its steps

    @property
    def episode_cost(self) -> float:
        return float(np.mean(self.episodes))

    def watch(self, rollout: Rollout, costs: np.ndarray, limit: float, budget: int) -> None:
        periods = min(costs.size / min(_PERIOD, budget / _PERIODS), 2)
        self.cost += (float(costs[~rollout.idle].mean()) - self.cost) * (min(periods / 2, 1) if self.unit else 1)
        sums = self._sums + np.dstack([costs, ~rollout.idle]).cumsum(0)
        for step, world, info in rollout.endings:
            if STAGGERED not in info:
                cost, length = sums[step, world].tolist()
                self.episodes = [*self.episodes[-99:], cost]
                self.length += (length - self.length) * (0.05 if self.length else 1)
            sums[step:, world] -= sums[step, world]
        self._sums = sums[-1]
        if not self.unit and costs.any() and rollout.rewards.any():
            self.unit = float(np.abs(rollout.rewards).mean() / np.abs(costs[costs != 0]).mean())
        if self.length and (total := abs(self.cost) * self.length + limit):
            excess = (self.cost * self.length - limit) / total
            self.level = min(max(self.level + _DRIFT * periods * excess * bool(self.unit), _CHEAPEST), _DEAREST)
            self.multiplier = self.unit * math.exp(self.level + _REFLEX * excess)
