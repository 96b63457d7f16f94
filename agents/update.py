"""The update that NPG and TRPO share, and the two rules for its step."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from curvrl.agents.critic import Critic
from curvrl.agents.experience import Experience
from curvrl.agents.objective import Candidate, Objective, Terms
from curvrl.agents.policy import Policy
from curvrl.agents.recipe import Recipe
from curvrl.errors import TrainingError
from curvrl.providers import Direction, Provider
from curvrl.providers.base import UnusableDirection, checked_direction, to_device


@dataclass
class Outcome:
    """`refusal` says why no step was taken. `stats` are logged under their keys."""

    gain: float = 0.0
    kl: float = 0.0
    cuts: int = 0
    refusal: str | None = None
    stats: dict[str, float] = field(default_factory=dict)


def update(
    policy: Policy, critic: Critic, experience: Experience, solver: "Solver", step_rule: "FullStep", terms: Terms
) -> Outcome:
    """Raises `UnusableDirection`, with every weight as it was, where the provider fails."""
    if not critic.take_in(experience, terms):
        return Outcome()
    objective = critic.objective(policy, experience, terms)
    direction = solver.direction(objective)
    outcome = step_rule.take(direction, objective)
    critic.fit(policy, terms)  # also after a refused step

    outcome.stats["train/entropy"] = float(policy.head.entropy(objective.actor.outputs).mean())
    outcome.stats |= {f"provider/{key}": float(value) for key, value in direction.stats.items()}
    return outcome


class Solver:
    """A provider, with the names of the parameters that its state is about."""

    def __init__(self, provider: Provider) -> None:
        self.provider, self._fresh = provider, copy.deepcopy(provider.state_dict())
        self._names: list[str] | None = None

    def direction(self, objective: Objective) -> Direction:
        if not objective.gradient.isfinite().all():
            raise TrainingError("The policy gradient is not finite. Check the policy's outputs and the rewards' size.")
        if self._names not in (None, objective.actor.layout.names):  # a layer has been frozen or thawed
            self.provider.load_state_dict(copy.deepcopy(self._fresh))
        self._names = objective.actor.layout.names
        try:
            return checked_direction(self.provider, objective.gradient.clone(), objective.fisher)
        except UnusableDirection:
            raise
        except Exception as error:  # a provider is the user's code, and may raise anything
            raise UnusableDirection(f"the provider raised {error!r}") from error

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.provider.state_dict(), "parameter_names": self._names}

    def load_state_dict(self, saved: dict[str, Any], device: torch.device) -> None:
        self.provider.load_state_dict(to_device(saved["state"], device))
        self._names = saved["parameter_names"]


@dataclass(frozen=True)
class FullStep:
    """`√(2δ / νᵀ(F + dI)ν) ν`: the step whose damped second-order KL is the bound `δ`."""

    bound: float
    recipe: Recipe

    def take(self, direction: Direction, objective: Objective) -> Outcome:
        if not (self.bound and direction.vector.any()):
            return Outcome()
        unit = direction.vector / direction.vector.abs().amax()
        bend = float(unit.dot(objective.fisher(unit) + direction.damping * unit))
        if not 0 < bend < math.inf:
            raise UnusableDirection("the Fisher matrix gives the direction no length")
        candidate, cuts = self._choose(math.sqrt(2 * self.bound / bend) * unit, direction, objective)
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
        is_uphill, has_momentum = objective.gradient.dot(step) > 0, direction.decrement is not None
        for cuts in range(self.recipe.line_search_max_iter):
            candidate = objective.try_step(self.recipe.line_search_shrinking_factor**cuts * step)
            gains = candidate.gain >= -objective.rounding or (has_momentum and not is_uphill)
            if candidate.kl <= self.bound and gains:
                return candidate, cuts
        if not (is_uphill or has_momentum):
            raise UnusableDirection("the direction points downhill, so no candidate of the line search gained")
        return None, self.recipe.line_search_max_iter
