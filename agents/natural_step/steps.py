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
    """`refusal` says why no step was taken. `stats` are logged under their keys."""

    gain: float = 0.0
    kl: float = 0.0
    cuts: int = 0
    refusal: str | None = None
    stats: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FullStep:
    """`√(2δ / νᵀ(F + dI)ν) ν`: the step whose damped second-order KL is the bound `δ`, or a share of Newton's."""

    bound: float
    recipe: Recipe

    def take(self, direction: Direction, objective: Objective) -> Outcome:
        if not (self.bound and direction.vector.any()):
            return Outcome()
        unit = direction.vector / direction.vector.abs().amax()
        undamped = float(unit.dot(objective.fisher(unit)))
        bend = undamped + direction.damping * float(unit.dot(unit))
        if not 0 < bend < math.inf:
            raise UnusableDirection("the Fisher matrix gives the direction no length")
        length = math.sqrt(2 * self.bound / bend)
        if objective.newton_share and undamped > 0:
            length = min(length, objective.newton_share * abs(float(objective.gradient.dot(unit))) / undamped)
        step = length * unit + objective.decay
        candidate, cuts = self._choose(step, direction, objective)
        if candidate is None:
            return Outcome(cuts=cuts, refusal="no candidate of the line search kept the KL bound and gained")
        objective.actor.layout.write(candidate.params)
        return Outcome(candidate.gain, candidate.kl, cuts)

    def _choose(self, step: Tensor, direction: Direction, objective: Objective) -> tuple[Candidate | None, int]:
        candidate = objective.try_step(step)
        if not math.isfinite(candidate.kl):
            raise UnusableDirection("the step leads to a policy that is not finite")
        return candidate, 0


class LineSearch(FullStep):
    """Cuts that step until its measured KL is within the bound and it does not lose."""

    def _choose(self, step: Tensor, direction: Direction, objective: Objective) -> tuple[Candidate | None, int]:
        # Momentum may rightly point against this batch's gradient, and then no share of it can gain.
        is_uphill = objective.gradient.dot(step) > 0
        has_momentum = direction.decrement is not None
        for cuts in range(self.recipe.line_search_max_iter):
            candidate = objective.try_step(self.recipe.line_search_shrinking_factor**cuts * step, self.bound)
            gains = candidate.gain >= -objective.rounding or (has_momentum and not is_uphill)
            if candidate.kl <= self.bound and gains:
                return candidate, cuts
        if not (is_uphill or has_momentum):
            raise UnusableDirection("the direction points downhill, so no candidate of the line search gained")
        return None, self.recipe.line_search_max_iter
