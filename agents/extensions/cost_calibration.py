"""The end of a run with a cost limit, which puts the final policy on that limit.

While it learns, a policy's cost swings about the limit. So the last weights are chosen by measuring: a few updates
under a larger Lagrange multiplier give a direction in which the cost falls, and a search along that line follows.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from torch import Tensor, nn

from curvrl.agents.recipe.constants import COST_LIMIT
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.layout import Layout


class CostCalibration:
    """Finds the point on a line through the actor's weights at which the deterministic policy meets the limit.

    Args:
        names: those of the actor's parameters in `network`. Their present values are position 0 on the line.
        steps: the sample counts now and at the run's end.
        probe_steps: how long each environment plays at one position.
    """

    def __init__(self, network: nn.Module, names: list[str], steps: tuple[int, int], probe_steps: int) -> None:
        self.probe_steps = probe_steps
        self.start, self.end = steps
        self.has_ended = False
        self._actor = Layout(network, [network.get_parameter(name) for name in names])
        self._origin = self._actor.read()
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
        kl_bound = schedule.kl_bound
        if recipe.gradient == "score" and isinstance(recipe.target_kl, float):
            kl_bound = recipe.target_kl  # its few steps would otherwise move the actor too little
        return dataclasses.replace(schedule, recipe=recipe, cost_multiplier=multiplier, kl_bound=kl_bound)

    def after_update(self, steps: int) -> None:
        """Start the search, once the updates have had their share of the steps."""
        if steps >= self.start + COST_LIMIT.direction_share * (self.end - self.start):
            self._direction = self._actor.read() - self._origin
            self._move_to(0.0)

    def after_probe(self, episode_cost: float, limit: float, steps: int) -> None:
        """Move to the best estimate of where the limit lies. At the run's end, err on the side that keeps it."""
        self._costs.append(episode_cost)
        costs = np.array(self._costs)
        # Under a limit of 0, a probe without any cost is no reason to move toward a higher cost.
        excesses = (costs - limit) / limit if limit else np.sign(costs)
        self.has_ended = steps >= self.end
        quantile = COST_LIMIT.final_quantile if self.has_ended else 0.5
        positions = np.array(self._positions)
        # An actor that was still on its way up to the limit has gone on rising, despite the larger multiplier.
        sign = -1 if is_rising(positions, costs) else 1
        position = root_quantile(sign * positions, excesses, quantile)
        later = slice(len(costs) // 2, None)
        # Probes right at the limit leave the posterior wide, but nothing is gained by going beyond them.
        if self.has_ended and costs[later].mean() <= COST_LIMIT.tolerance * limit:
            position = min(position, float((sign * positions[later]).max()))
        self._positions.append(sign * position)
        self._move_to(self._positions[-1])

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": self._actor.names,
            "steps": [self.start, self.end],
            "probe_steps": self.probe_steps,
            "origin": self._origin,
            "direction": self._direction,
            "positions": self._positions,
            "costs": self._costs,
        }

    @staticmethod
    def restore(state: dict[str, Any], network: nn.Module) -> "CostCalibration":
        """Go on from a `state_dict`, with the network whose weights were saved beside it."""
        calibration = CostCalibration(network, state["names"], state["steps"], state["probe_steps"])
        calibration._origin = state["origin"].to(calibration._origin)
        if state["direction"] is not None:
            calibration._direction = state["direction"].to(calibration._origin)
        calibration._positions = list(state["positions"])
        calibration._costs = list(state["costs"])
        return calibration

    def _move_to(self, position: float) -> None:
        assert self._direction is not None
        self._actor.write(self._origin + position * self._direction)


def root_quantile(positions: np.ndarray, excesses: np.ndarray, quantile: float) -> float:
    """A quantile of the posterior over where a falling function crosses 0, from noisy values of it.

    A positive value is evidence that the root lies to its right. Probing at the median each time is probabilistic
    bisection, which recovers from a misleading value as plain bisection cannot.
    """
    order = np.argsort(positions)
    evidence = COST_LIMIT.probe_evidence * excesses[order].clip(-2, 2)
    log_densities = np.concatenate([[0], np.cumsum(evidence)])
    edges = np.concatenate([[-COST_LIMIT.search_radius], positions[order], [COST_LIMIT.search_radius]])
    masses = np.diff(edges) * np.exp(log_densities - log_densities.max())
    cumulative = np.concatenate([[0], np.cumsum(masses)])
    return float(np.interp(quantile * cumulative[-1], cumulative, edges))


def is_rising(positions: np.ndarray, costs: np.ndarray) -> bool:
    """Whether the slope of a line through the probes lies clearly above 0, by a t-test."""
    if len(costs) < COST_LIMIT.least_slope_probes or not np.ptp(positions) or not np.ptp(costs):
        return False
    correlation = np.corrcoef(positions, costs)[0, 1]
    t_squared_bound = COST_LIMIT.rising_slope_errors**2 * (1 - correlation**2)
    return bool(correlation > 0 and correlation**2 * (len(costs) - 2) > t_squared_bound)


def probe_length(episode_length: float, n_envs: int, samples: float) -> int | None:
    """The steps of each environment in a probe, or None if enough probes do not fit into so many `samples`.

    If there is room it is an episode, so that the cost can answer to the new weights.
    """
    shortest = math.ceil(COST_LIMIT.least_probe_samples / n_envs)
    longest = int(samples / (COST_LIMIT.least_probes * n_envs))
    if longest < shortest:
        return None
    return max(min(round(episode_length), COST_LIMIT.longest_probe, longest), shortest)
