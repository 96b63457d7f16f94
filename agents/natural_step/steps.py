"""The two rules for the length of a step."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from curvrl.agents.natural_step.objective import Candidate, Objective
from curvrl.agents.recipe.settings import Recipe
from curvrl.providers import Direction
from curvrl.providers.base import UnusableDirection


@dataclass
class Outcome:
    """The result of one step of the actor.

    Attributes:
        gain: the increase of the objective.
        backtracks: how often the line search shrank the step.
        refusal: why no step was taken, or None.
        stats: metrics, by log tag.
    """

    gain: float = 0.0
    kl: float = 0.0
    backtracks: int = 0
    refusal: str | None = None
    stats: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FullStep:
    """Takes the step whose damped second-order KL equals the bound `δ`: `√(2δ / νᵀ(F + dI)ν) ν`.

    It is no longer than the objective's `newton_share` of the Newton step, if there is one.
    """

    bound: float
    recipe: Recipe

    def take(self, direction: Direction, objective: Objective) -> Outcome:
        if not (self.bound and direction.vector.any()):
            return Outcome()
        unit = direction.vector / direction.vector.abs().amax()
        curvature = float(unit.dot(objective.fisher(unit)))
        damped_curvature = curvature + direction.damping * float(unit.dot(unit))
        if not 0 < damped_curvature < math.inf:
            raise UnusableDirection("the Fisher matrix gives the direction no length")
        length = math.sqrt(2 * self.bound / damped_curvature)
        if objective.newton_share and curvature > 0:
            length = min(length, objective.newton_share * abs(float(objective.gradient.dot(unit))) / curvature)
        step = length * unit + objective.decay
        candidate, backtracks = self._choose(step, direction, objective)
        if candidate is None:
            return Outcome(
                backtracks=backtracks, refusal="no candidate of the line search kept the KL bound and gained"
            )
        objective.actor.layout.write(candidate.params)
        return Outcome(candidate.gain, candidate.kl, backtracks)

    def _choose(self, step: Tensor, direction: Direction, objective: Objective) -> tuple[Candidate | None, int]:
        """The accepted candidate or None, and how often the step was shrunk."""
        candidate = objective.try_step(step)
        if not math.isfinite(candidate.kl):
            raise UnusableDirection("the step leads to a policy that is not finite")
        return candidate, 0


class LineSearch(FullStep):
    """Shrinks the full step until its measured KL is within the bound and the objective does not fall."""

    def _choose(self, step: Tensor, direction: Direction, objective: Objective) -> tuple[Candidate | None, int]:
        # Momentum may rightly point against this batch's gradient, and then no step size can gain.
        is_uphill = objective.gradient.dot(step) > 0
        has_momentum = direction.decrement is not None
        for backtracks in range(self.recipe.line_search_max_iter):
            candidate = objective.try_step(self.recipe.line_search_shrinking_factor**backtracks * step, self.bound)
            is_gain_acceptable = candidate.gain >= -objective.rounding or (has_momentum and not is_uphill)
            if candidate.kl <= self.bound and is_gain_acceptable:
                return candidate, backtracks
        if not (is_uphill or has_momentum):
            raise UnusableDirection("the direction points downhill, so no candidate of the line search gained")
        return None, self.recipe.line_search_max_iter
