"""Asking a provider, which is the user's code, for a direction."""

import copy
from typing import Any

import torch

from curvrl.agents.natural_step.objective import Objective
from curvrl.errors import TrainingError
from curvrl.providers import Direction, Provider
from curvrl.providers.base import UnusableDirection, checked_direction, to_device


class Solver:
    """A provider, with the names of the parameters that its state is about."""

    def __init__(self, provider: Provider) -> None:
        self.provider, self._fresh = provider, copy.deepcopy(provider.state_dict())
        self._names: list[str] | None = None

    def direction(self, objective: Objective) -> Direction:
        if not objective.gradient.isfinite().all():
            raise TrainingError("The policy gradient is not finite. Check the policy's outputs and the rewards' size.")
        if self._names not in (None, objective.actor.layout.names):  # a layer has been frozen or thawed
            self.forget()
        self._names = objective.actor.layout.names
        try:
            return checked_direction(self.provider, objective.gradient.clone(), objective.fisher)
        except UnusableDirection:
            raise
        except Exception as error:  # a provider is the user's code, and may raise anything
            raise UnusableDirection(f"the provider raised {error!r}") from error

    def forget(self) -> None:
        self.provider.load_state_dict(copy.deepcopy(self._fresh))

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.provider.state_dict(), "parameter_names": self._names}

    def load_state_dict(self, saved: dict[str, Any], device: torch.device) -> None:
        self.provider.load_state_dict(to_device(saved["state"], device))
        self._names = saved["parameter_names"]
