"""The provider inside a saved model."""

import copy
from typing import Any

import torch

from curvrl.providers import Provider
from curvrl.providers.base import to_device

FORMAT_VERSION = 1


class ProviderState:
    """A provider's state, and the parameters that it is about, in the form that SB3 saves and loads."""

    def __init__(self, provider: Provider, device: torch.device) -> None:
        self._provider, self._device = provider, device
        self._fresh = copy.deepcopy(provider.state_dict())
        self._parameter_names: list[str] | None = None

    def follow(self, parameter_names: list[str]) -> None:
        """Start afresh once a layer has been frozen or thawed, since the old vectors no longer fit."""
        if self._parameter_names not in (None, parameter_names):
            self._provider.load_state_dict(copy.deepcopy(self._fresh))
        self._parameter_names = parameter_names

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._provider.state_dict(), "parameter_names": self._parameter_names}

    def load_state_dict(self, saved: dict[str, Any], strict: bool = True) -> None:
        self._provider.load_state_dict(to_device(saved["state"], self._device))
        self._parameter_names = saved["parameter_names"]
