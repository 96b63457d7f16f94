"""A limit on the cost of the deterministic policy: a Lagrange multiplier while it learns, and then a calibration."""

import warnings
from typing import Any

import numpy as np
from torch import nn

from curvrl.agents.extensions.cost_calibration import CostCalibration, probe_length
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.recipe.constants import COST_LIMIT
from curvrl.agents.recipe.lagrange_multiplier import costs_of
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.scheduler import Scheduler
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout


class CostLimit:
    """All that a trainer does about `cost_limit`. The limit itself is in the recipe, where the user may change it.

    Attributes:
        calibration: None except in the last part of a run. It counts samples over all calls of `learn`.
    """

    def __init__(self, scheduler: Scheduler, natural_step: NaturalStep) -> None:
        self.calibration: CostCalibration | None = None
        self._run_end = scheduler.steps[1]
        self._scheduler = scheduler
        self._multiplier = scheduler.limit
        self._natural_step = natural_step

    @property
    def probe_steps(self) -> int | None:
        """The length of the next rollout if it only measures the cost. None while the policy learns."""
        return self.calibration.probe_steps if self.calibration and self.calibration.is_searching else None

    @property
    def deterministic_cost(self) -> float:
        """The estimated cost of an episode of the deterministic policy."""
        measured = self.calibration.episode_cost if self.calibration else None
        return self._multiplier.deterministic_cost if measured is None else measured

    def is_calibrated_to(self, limit: float) -> bool:
        """Whether a calibration has ended, and found that the present weights keep the limit."""
        return bool(self.calibration and self.calibration.has_ended) and self._is_kept(limit)

    def adjust(self, schedule: Schedule) -> Schedule:
        """The schedule as a calibration needs it."""
        return self.calibration.adjust(schedule) if self.calibration else schedule

    def begin(self, steps: int, end: int) -> None:
        """Start a `learn` call from `steps` to `end`. A calibration goes on only if the call continues its run."""
        planned_end = self._scheduler.steps[1]
        self._run_end = max(planned_end, end)
        if self.calibration:
            calibration_end = self.calibration.end - self._scheduler.earlier_steps
            if steps >= calibration_end or calibration_end not in (planned_end, end):
                self.cancel_calibration()

    def cancel_calibration(self) -> None:
        self.calibration = None

    def columns(self, rollout: Rollout, recipe: Recipe, is_deterministic: np.ndarray) -> dict[str, np.ndarray]:
        """What the buffer must store with a rollout's transitions, each as `(steps, envs)`."""
        if recipe.cost_limit is None:
            return {}
        if recipe.gradient == "score":
            return {"costs": costs_of(rollout), "is_deterministic": is_deterministic}
        return {"costs": costs_of(rollout)}

    def observe(
        self, rollout: Rollout, costs: np.ndarray, is_deterministic: np.ndarray, limit: float, steps: int
    ) -> None:
        """Steer the multiplier, or the calibration's search, by a rollout that ended at `steps`."""
        multiplier = self._multiplier
        earlier_steps = self._scheduler.earlier_steps
        is_measured = is_deterministic & ~rollout.idle
        lengths = multiplier.count_episodes(rollout, costs, is_measured)
        if not self.calibration:
            multiplier.steer(rollout, costs, is_measured, limit, earlier_steps + self._scheduler.steps[1])
        elif self.calibration.is_searching and is_measured.any():
            # The running mean of the length covers only some ten episodes, and a probe may hold far more.
            length = float(np.mean(lengths)) if len(lengths) >= costs.shape[1] else multiplier.episode_length
            episode_cost = float(costs[is_measured].mean()) * length
            self.calibration.after_probe(episode_cost, limit, earlier_steps + steps)

    def after_update(self, network: nn.Module, recipe: Recipe, steps: tuple[int, int]) -> None:
        """Start or advance the calibration, after the update from the rollout between two `steps`."""
        if self.calibration:
            self.calibration.after_update(self._scheduler.earlier_steps + steps[1])
        elif recipe.cost_limit is not None:
            self._calibrate_if_due(network, recipe.n_envs, steps)

    def warn_if_missed(self, limit: float) -> None:
        if self._is_kept(limit):
            may_bind = not self._multiplier.is_lowest and not self._is_kept(limit / COST_LIMIT.estimate_error)
            if may_bind and not self.calibration:
                warnings.warn(
                    f"The cost limit of {limit:g} may not be met: this run was too short to measure the final policy. "
                    "Start a longer run.",
                    stacklevel=7,
                )
            return
        if not self._multiplier.unit:
            advice = "No rollout with a cost has had a reward to weigh it against. Reward progress toward the goal."
        elif self._multiplier.coming_cost <= limit:
            advice = "The cost was coming down to the limit when learning ended, so start a longer run."
        else:
            advice = (
                "The cost was not on its way there when learning ended. Check that any policy can meet the limit. "
                "If one can, this run was too short to find it."
            )
        warnings.warn(
            f"The cost limit of {limit:g} was not met: an episode costs {self.deterministic_cost:.4g}. {advice}",
            stacklevel=7,
        )

    def state_dict(self) -> dict[str, Any] | None:
        """The state of a calibration in progress. The scheduler has the multiplier's."""
        return self.calibration.state_dict() if self.calibration and not self.calibration.has_ended else None

    def load_state_dict(self, state: dict[str, Any] | None, network: nn.Module) -> None:
        self.calibration = CostCalibration.restore(state, network) if state else None

    def _is_kept(self, limit: float) -> bool:
        negligible_cost = COST_LIMIT.negligible_cost * self._multiplier.step_cost
        return self.deterministic_cost <= max(COST_LIMIT.tolerance * limit, negligible_cost)

    def _calibrate_if_due(self, network: nn.Module, n_envs: int, steps: tuple[int, int]) -> None:
        """Start a calibration in a run's last steps, if the limit binds and there is time for enough probes."""
        start = self._scheduler.steps[0]
        end = self._run_end
        remaining = end - steps[1]
        names = self._natural_step.parameter_names
        if remaining > COST_LIMIT.calibration_share * (end - start) or self._multiplier.is_lowest or not names:
            return
        direction_samples = max(COST_LIMIT.direction_share * remaining, steps[1] - steps[0])
        probe_steps = probe_length(self._multiplier.episode_length, n_envs, remaining - direction_samples)
        if probe_steps is None:
            return
        self._natural_step.reset()  # a provider's momentum would carry the actor on in its old direction
        earlier_steps = self._scheduler.earlier_steps
        self.calibration = CostCalibration(network, names, (earlier_steps + steps[1], earlier_steps + end), probe_steps)
