"""Any provider as a `torch.optim` optimizer."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from curvrl.curvature.autodiff import has_second_derivative
from curvrl.curvature.gauss_newton import Batch, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.errors import UserError, require
from curvrl.optim.closure import Closure, RecordedClosure
from curvrl.providers import Provider, make_provider
from curvrl.providers.base import UnusableDirection, checked_direction, to_device

_THESIS_CG = {"damping": 1e-4, "warm_start": 0.5}
# Shrinkage's damping fades with the loss, and under the thesis's floor the steps then grow too long.
_ADAGRAD = {"damping": 0.01}
_ADAM = {**_ADAGRAD, "beta1": 0.1, "beta2": 0.1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cg": _THESIS_CG,
    "adacurv-adam": _ADAM,
    "adacurv-amsgrad": _ADAM,
    "adacurv-adagrad": _ADAGRAD,
    "shp": {"damping": 0.01, "steps": 32},
}


class NaturalGradient(torch.optim.Optimizer):
    """Steps by `θ ← θ - √(lr / gᵀν) ν`, where `ν` is a provider's direction on the Gauss-Newton matrix.

    Args:
        model: the module whose trainable parameters are optimised, as one group.
        provider: a name, `module:Class` or an instance.
        lr: the squared length of each step, as the damped curvature measures it.
        provider_options: arguments for a provider given by name.

    Attributes:
        stats: what the provider reported in the last step.
    """

    def __init__(
        self,
        model: nn.Module,
        provider: str | Provider = "adacurv-adam",
        lr: float = 1e-3,
        *,
        provider_options: Mapping[str, Any] | None = None,
    ) -> None:
        require(
            isinstance(model, nn.Module),
            "NaturalGradient takes the model itself, not parameters or parameter groups. "
            "To leave a layer out, call requires_grad_(False) on it.",
        )
        require(lr >= 0, f"lr must not be negative, but is {lr}.")
        super().__init__(list(model.parameters()), {"lr": lr})
        defaults = _DEFAULTS.get(provider, {}) if isinstance(provider, str) else {}
        self.provider = make_provider(provider, {**defaults, **(provider_options or {})})
        self.stats: dict[str, float] = {}
        self._model = model
        self._fresh_state = copy.deepcopy(self.provider.state_dict())
        self._trainable: list[bool] | None = None
        self._exact: bool | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise UserError("NaturalGradient takes one step in all parameters at once, so it has one group.")
        super().add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Take one step and return the loss before it.

        `closure` returns `(loss, outputs)` for one fixed batch, and may be called several times.
        """
        if closure is None:
            raise UserError("NaturalGradient.step needs a closure that returns (loss, outputs).")
        layout = self._current_layout()
        call = RecordedClosure(self._model, closure, layout.parameters[0].device)
        parts = torch.autograd.grad(call.loss, layout.parameters, retain_graph=True, allow_unused=True)
        loss, gradient = call.loss.detach(), layout.join(parts)
        try:
            if not (loss + gradient.sum()).isfinite():
                raise UnusableDirection("the loss or its gradient is not finite")
            direction = checked_direction(self.provider, gradient, self._curvature(layout, call))
        except UnusableDirection as reason:
            call.undo_buffers()
            warnings.warn(f"NaturalGradient skipped a step: {reason}.", RuntimeWarning, stacklevel=3)
            return loss

        self.stats = direction.stats
        decrement = direction.decrement
        if decrement is None:
            decrement = float(gradient.double().dot(direction.vector.double()))
        if decrement > 0:
            length = math.sqrt(self.param_groups[0]["lr"] / decrement)
            with torch.no_grad():
                for own, part, change in zip(layout.parameters, parts, layout.split(direction.vector), strict=True):
                    if part is not None:  # as in torch's optimizers, momentum does not move an unused head
                        own.sub_(change, alpha=length)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "provider": self.provider.state_dict(), "trainable": self._trainable}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require("provider" in state_dict, "This state was not saved by a NaturalGradient optimizer.")
        super().load_state_dict(state_dict)
        device = self.param_groups[0]["params"][0].device
        self.provider.load_state_dict(to_device(state_dict["provider"], device))
        self._trainable = state_dict["trainable"]

    def __getstate__(self) -> dict[str, Any]:
        own = ("provider", "stats", "_model", "_fresh_state", "_trainable", "_exact")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def _current_layout(self) -> Layout:
        parameters = self.param_groups[0]["params"]
        trainable = [parameter.requires_grad for parameter in parameters]
        require(any(trainable), "The model has no parameter that requires a gradient.")
        if self._trainable not in (None, trainable):  # a layer was frozen or thawed: old vectors do not fit
            self.provider.load_state_dict(copy.deepcopy(self._fresh_state))
            self._exact = None
        self._trainable = trainable
        return Layout(self._model, [parameter for parameter in parameters if parameter.requires_grad])

    def _curvature(self, layout: Layout, call: RecordedClosure) -> GaussNewton:
        outputs = call.forward.outputs
        if self._exact is None:
            if not any(part.any() for part in call.forward.hessian()(tuple(map(_ramp, outputs)))):
                warnings.warn(
                    "The loss has no curvature in the closure's outputs, so only the damping sets the step. "
                    "For a classifier, return the logits rather than their log-softmax.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            self._exact = has_second_derivative(outputs, layout.parameters)
        n_samples = len(outputs[0]) if outputs[0].dim() else 1
        return GaussNewton(Batch(layout, n_samples, call.replay, self._exact), layout.read(), call.forward)


def _ramp(like: Tensor) -> Tensor:
    return torch.linspace(1, 2, like.numel()).to(like).view(like.shape)
