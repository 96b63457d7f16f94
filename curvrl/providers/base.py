"""The interface between a provider, which computes a direction, and the optimizer or agent that takes the step."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from curvrl.curvature import Curvature


def inner(a: Tensor, b: Tensor) -> float:
    """`aᵀb`, in double precision where the device has it: tiny gradients underflow in single."""
    return float(a.dot(b) if a.is_mps else a.double().dot(b.double()))


@dataclass
class Direction:
    """The direction that a provider computed, with what is needed to choose a step length.

    Attributes:
        vector: about `C⁻¹ gradient`, flat.
        damping: the multiple of the identity that the solve added. The agents' step length uses it.
        decrement: `right-hand side · vector`, where momentum makes that differ from `gradient · vector`.
        stats: numbers that are logged as `provider/<key>`.
        is_normalised: whether the vector has been divided by the gradient's size, as Adam's is. An optimizer then
            steps by its learning rate times the vector.
    """

    vector: Tensor
    damping: float = 0.0
    decrement: float | Tensor | None = None
    stats: dict[str, float] = field(default_factory=dict)
    is_normalised: bool = False

    def step_length(self, learning_rate: float, gradient: Tensor) -> float:
        """The multiple of the vector that an optimizer subtracts: `√(lr / gᵀν)`, or `lr` if it is normalised."""
        if self.is_normalised:
            return learning_rate
        decrement = inner(gradient, self.vector) if self.decrement is None else float(self.decrement)
        return math.sqrt(learning_rate / decrement) if decrement > 0 else 0.0


class Provider(ABC):
    """Turns a gradient and a curvature operator into a direction, and never writes parameters."""

    @abstractmethod
    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        """Approximate `C⁻¹ gradient` for a flat gradient, without modifying either argument."""

    def state_dict(self) -> dict[str, Any]:
        """What must be saved for a run to continue identically: tensors and plain values only."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore a state that `state_dict` returned."""


class StatefulProvider(Provider):
    """A provider whose whole state is the dictionary `_state`, empty at the start."""

    _state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state)


class UnusableDirection(ArithmeticError):
    """No step can be taken, because a value is not finite or the direction is zero."""


def checked_direction(provider: Provider, gradient: Tensor, curvature: Curvature) -> Direction:
    """Compute and validate a direction. If the provider raises or the result is unusable, restore its state."""
    backup = provider.state_dict()
    if not isinstance(provider, StatefulProvider):  # the user's state may share memory with the provider
        backup = copy.deepcopy(backup)
    try:
        direction = provider.direction(gradient, curvature)
        if not isinstance(direction, Direction) or direction.vector.shape != gradient.shape:
            raise TypeError(f"direction() must return a Direction whose vector has shape {tuple(gradient.shape)}")
        max_entry = float(direction.vector.detach().abs().amax())
        if not math.isfinite(max_entry + float(direction.damping) + float(direction.decrement or 0)):
            raise UnusableDirection("the direction is not finite")
        # A saturated policy's gradient can be so small that any solve rounds it to zero.
        if max_entry == 0 and gradient.abs().amax() > torch.finfo(gradient.dtype).tiny ** 0.5:
            raise UnusableDirection("the direction is zero although the gradient is not")
    except BaseException:  # after Ctrl-C too, since the state is then saved
        provider.load_state_dict(backup)
        raise
    return replace(direction, vector=direction.vector.detach().to(gradient))


def to_device(state: Any, device: torch.device) -> Any:
    """A provider's state with its tensors on `device`."""
    if isinstance(state, dict):
        return {key: to_device(value, device) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(to_device(value, device) for value in state)
    return state.to(device) if isinstance(state, Tensor) else state
