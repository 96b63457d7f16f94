"""Saving and loading an agent with its provider."""

import copy
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from curvrl.agents import defaults
from curvrl.agents.loop import TrainingLoop
from curvrl.errors import require
from curvrl.files import atomic_write
from curvrl.providers import Provider, make_provider
from curvrl.providers.base import to_device
from curvrl.providers.registry import describe

FORMAT_VERSION = 1


def short_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Take sb3-contrib's `cg_damping` and `cg_max_steps` out of `settings`, as options of the provider."""
    options = {name: settings.pop(f"cg_{name}", None) for name in ("damping", "max_steps")}
    return {name: value for name, value in options.items() if value is not None}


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


class SavableAgent(TrainingLoop):
    provider: Provider
    provider_options: dict[str, Any]

    def _setup_provider(self) -> None:
        self._provider_path = self.provider if isinstance(self.provider, str) else None
        by_rule = defaults.provider_options(self.provider, self.action_space)
        # SB3's load leaves its arguments, and the settings in a file of sb3-contrib's, as attributes.
        self.provider_options = by_rule | self.provider_options | short_options(vars(self))
        self.provider = make_provider(self.provider, self.provider_options)
        self._provider_state = ProviderState(self.provider, self.device)

    @classmethod
    def load(
        cls,
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model of ours or of sb3-contrib's TRPO. `kwargs` replace settings; a `provider` starts afresh."""
        require(
            not str(path).endswith(".ckpt"),
            f"{path} is a checkpoint of curvrl train. Open it with curvrl.runs.policy.load_policy.",
        )
        if "gamma" in kwargs:
            kwargs["_first_gamma"] = kwargs["gamma"]
        replacement = {}
        if "provider" in kwargs:
            options = dict(kwargs.pop("provider_options", None) or {}) | short_options(kwargs)
            replacement = {"provider": kwargs.pop("provider"), "provider_options": options}
        agent = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if replacement:
            vars(agent).update(replacement)
            agent._setup_provider()
        return agent

    def set_parameters(
        self, load_path_or_dict: str | dict[str, Any], exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3. The provider's state may be missing, as it is in sb3-contrib's files."""
        given = load_path_or_dict
        parameters = given if isinstance(given, dict) else load_from_zip_file(given, load_data=False, device=device)[1]
        complete: dict[str, Any] = {"_provider_state": self._provider_state.state_dict(), **parameters}
        super().set_parameters(complete, exact_match, device)

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does, with the provider. An existing file is replaced only by a whole new one."""
        self._finish_update()
        saved = copy.copy(self)
        # A provider goes by name where it has one; only the user's own instance is pickled.
        name, options = describe(self.provider) or (self._provider_path or self.provider, self.provider_options)
        vars(saved).update(provider=name, provider_options=options)
        if isinstance(path, io.BufferedIOBase):
            return TrainingLoop.save(saved, path, exclude, include)
        target = Path(path) if Path(path).suffix else Path(f"{path}.zip")
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            assert isinstance(file, io.BufferedIOBase)
            TrainingLoop.save(saved, file, exclude, include)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_provider_state"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_provider_path"]
