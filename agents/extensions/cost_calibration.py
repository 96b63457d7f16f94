"""The end of a run with a cost limit, which puts the final policy on that limit.

While it learns, a policy's cost swings about the limit. So the last weights are chosen by measuring: a few updates
under a larger Lagrange multiplier give a direction in which the cost falls, and a search along that line follows.
"""

import dataclasses
import math

import numpy as np
from torch import Tensor

from curvrl.agents.recipe.constants import COST_LIMIT
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.layout import Layout


class CostCalibration:
    """
    Args:
        actor: the actor's parameters, whose present values are position 0 on the line.
        steps: the sample counts now and at the run's end.
        probe_steps: how long each environment plays at one position.
    """

    def __init__(self, actor: Layout, steps: tuple[int, int], probe_steps: int) -> None:
        self.probe_steps = probe_steps
        self.end = steps[1]
        self._search_start = steps[0] + COST_LIMIT.direction_share * (steps[1] - steps[0])
        self._actor = actor
        self._origin = actor.read()
        self._direction: Tensor | None = None
        self._positions = [0.0]  # the last is being probed
        self._costs: list[float] = []

    @property
    def is_searching(self) -> bool:
        """Whether learning is over, and all environments act deterministically to measure the cost."""
        return self._direction is not None

    @property
    def episode_cost(self) -> float | None:
        """The mean of the later probes, which lie near the final position. None before the first."""
        return float(np.mean(self._costs[len(self._costs) // 2 :])) if self._costs else None

    def adjust(self, schedule: Schedule) -> Schedule:
        recipe = schedule.recipe.model_copy(update={"overlap": 0.0})  # or a probe would start with earlier weights
        if self.is_searching:
            return dataclasses.replace(schedule, recipe=recipe, deterministic_every=1)
        multiplier = COST_LIMIT.direction_factor * schedule.cost_multiplier
        return dataclasses.replace(schedule, recipe=recipe, cost_multiplier=multiplier)

    def after_update(self, steps: int) -> None:
        """Start the search, once the updates have had their share of the steps."""
        if steps >= self._search_start:
            self._direction = self._actor.read() - self._origin
            self._move_to(0.0)

    def after_probe(self, episode_cost: float, limit: float, steps: int) -> None:
        """Move to the next position to probe. At the run's end, take the nearest one that keeps the limit."""
        self._costs.append(episode_cost)
        over, under = crossing(np.array(self._positions), np.array(self._costs) - limit)
        self._positions.append((over + under) / 2)
        self._move_to(under if steps >= self.end else self._positions[-1])

    def _move_to(self, position: float) -> None:
        assert self._direction is not None
        self._actor.write(self._origin + position * self._direction)


def crossing(positions: np.ndarray, excesses: np.ndarray) -> tuple[float, float]:
    """The two neighbouring positions between which a falling function crosses 0, from noisy values of it.

    This is where their isotonic regression crosses 0. Without noise, probing the middle each time is bisection.
    """
    order = np.argsort(positions, kind="stable")
    sums_before = np.concatenate([[0], np.cumsum(excesses[order])])
    lowest, highest = COST_LIMIT.search_range
    candidates = [lowest, *positions[order].tolist(), highest]
    index = int(sums_before.argmax())
    return candidates[index], candidates[index + 1]


def probe_length(episode_length: float, n_envs: int) -> int:
    """The steps of each environment in a probe: an episode, so that the cost can answer to the new weights."""
    return max(min(round(episode_length), COST_LIMIT.longest_probe), math.ceil(COST_LIMIT.least_probe_samples / n_envs))
