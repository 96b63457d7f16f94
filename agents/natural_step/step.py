"""The actor's optimizer: a provider gives the direction, and a step rule its length."""

import copy
from typing import Any

import torch

from curvrl.agents.natural_step.objective import Objective
from curvrl.agents.natural_step.steps import FullStep, Outcome
from curvrl.agents.recipe.schedule import Schedule
from curvrl.errors import TrainingError
from curvrl.providers import Direction, Provider
from curvrl.providers.base import UnusableDirection, checked_direction, to_device


class NaturalStep:
    """Takes natural gradient steps. It resets the provider's state if the set of trained parameters changes."""

    def __init__(self, provider: Provider, step_rule: type[FullStep]) -> None:
        self._step_rule = step_rule
        self.use(provider)

    def use(self, provider: Provider) -> None:
        """Switch to another provider. Its current state is the one that `reset` returns to."""
        self.provider = provider
        self._fresh_state = copy.deepcopy(provider.state_dict())
        self._names: list[str] | None = None

    def take(self, objective: Objective, schedule: Schedule, is_logged: bool = True) -> Outcome:
        """Move the actor within the KL bound. If the provider fails, raise `UnusableDirection` and move nothing."""
        direction = self.direction(objective)
        outcome = self._step_rule(schedule.kl_bound, schedule.recipe).take(direction, objective)
        if is_logged:
            outcome.stats["train/entropy"] = objective.entropy()
            outcome.stats |= {f"provider/{key}": float(value) for key, value in direction.stats.items()}
        return outcome

    def direction(self, objective: Objective) -> Direction:
        """The provider's direction for the objective's gradient. Raises `UnusableDirection` if the provider fails."""
        if not objective.gradient.isfinite().all():
            raise TrainingError("The policy gradient is not finite. Check the policy's outputs and the rewards' size.")
        if self._names not in (None, objective.actor.layout.names):  # a layer has been frozen or unfrozen
            self.reset()
        self._names = objective.actor.layout.names
        try:
            return checked_direction(self.provider, objective.gradient.clone(), objective.fisher)
        except UnusableDirection:
            raise
        except Exception as error:  # a provider is the user's code, and may raise anything
            raise UnusableDirection(f"the provider raised {error!r}") from error

    @property
    def parameter_names(self) -> list[str]:
        """Those of the policy's parameters that the last step trained."""
        return self._names or []

    def reset(self) -> None:
        self.provider.load_state_dict(copy.deepcopy(self._fresh_state))

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.provider.state_dict(), "parameter_names": self._names}

    def load_state_dict(self, saved: dict[str, Any], device: torch.device) -> None:
        self.provider.load_state_dict(to_device(saved["state"], device))
        self._names = saved["parameter_names"]
