"""Adam's direction (Kingma and Ba, Adam: A Method for Stochastic Optimization), as a baseline with no curvature."""

from dataclasses import dataclass

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require
from curvrl.providers.base import Direction, StatefulProvider

# The moments of a dead unit would decay into subnormal numbers, with which many processors compute very slowly.
_NEGLIGIBLE = 1e-30
_FLUSH_EVERY = 64


@dataclass(kw_only=True, eq=False)
class Adam(StatefulProvider):
    """Gives `m̂ / (√v̂ + ε)`, from running means `m` of the gradient and `v` of its square.

    Attributes:
        beta1, beta2: the decay rates of those two means.
        damping: `ε` as a share of the mean of `√v̂`, so that the scale of the loss does not matter.
    """

    beta1: float = 0.9
    beta2: float = 0.99
    damping: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("beta1", "beta2"):
            require(0 <= getattr(self, name) < 1, f"{name} must be at least 0 and below 1.")
        require(self.damping > 0, f"damping must be positive, but is {self.damping}.")
        self._state = {}

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        state = self._state
        if "mean" not in state:
            state["mean"] = torch.zeros_like(gradient)
            state["squares"] = torch.zeros_like(gradient)
        step = state["step"] = state.get("step", 0) + 1
        mean = state["mean"].lerp_(gradient, 1 - self.beta1)
        squares = state["squares"].mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        if step % _FLUSH_EVERY == 0:
            for moment in (mean, squares):
                moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0)

        mean_correction = 1 - self.beta1**step
        root_correction = (1 - self.beta2**step) ** 0.5
        roots = squares.sqrt()
        # Both stay tensors, so that the host need not wait for a GPU.
        epsilon = roots.mean().mul_(self.damping).add_(_NEGLIGIBLE**0.5)
        vector = torch.div(mean, roots.add_(epsilon), out=roots).mul_(root_correction / mean_correction)
        decrement = mean.dot(vector) / mean_correction if self.beta1 else None
        return Direction(vector, decrement=decrement, is_normalised=True)
