"""Any provider as a `torch.optim` optimizer."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from curvrl.curvature.autodiff import has_second_derivative
from curvrl.curvature.gauss_newton import Batch, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.errors import UserError, require, require_choice
from curvrl.optim.closure import Closure, RecordedClosure
from curvrl.optim.defaults import PROVIDER_OPTIONS
from curvrl.optim.line_search import LineSearch
from curvrl.optim.mistakes import closure_warnings, require_supported
from curvrl.providers import Direction, Provider, make_provider
from curvrl.providers.base import UnusableDirection, checked_direction, inner, to_device


class NaturalGradient(torch.optim.Optimizer):
    """Steps along a provider's direction `ν` on the Gauss-Newton matrix.

    Args:
        model: the module whose trainable parameters are optimised, as one group.
        provider: a name, `module:Class` or an instance.
        lr: the squared length of each step in the metric of the damped curvature: 0.001 by default.
            With `adam` and `ekfac` it is Adam's learning rate.
        step: "rate" steps by `θ ← θ - √(lr / gᵀν) ν`. "line-search" takes no `lr`: it tries the whole of `ν`,
            backtracks, and sets the provider's `damping` as Levenberg-Marquardt does.
        provider_options: arguments for a provider given by name.

    Attributes:
        stats: what the provider reported in the last step.
    """

    _search: LineSearch | None = None
    _layout: Layout | None = None

    def __init__(
        self,
        model: nn.Module,
        provider: str | Provider = "adacurv-adam",
        lr: float | None = None,
        *,
        step: Literal["rate", "line-search"] = "rate",
        provider_options: Mapping[str, Any] | None = None,
    ) -> None:
        require(
            isinstance(model, nn.Module),
            "NaturalGradient takes the model itself, not parameters or parameter groups. "
            "To leave a layer out, call requires_grad_(False) on it.",
        )
        require_choice("step", step, PROVIDER_OPTIONS)
        require(lr is None or step == "rate", "step='line-search' finds each step's length itself. Leave lr out.")
        if lr is None:
            lr = 1e-3 if step == "rate" else 1.0
        require(lr >= 0, f"lr must not be negative, but is {lr}.")
        super().__init__(list(model.parameters()), {"lr": lr})
        defaults = PROVIDER_OPTIONS[step].get(provider, {}) if isinstance(provider, str) else {}
        self.provider = make_provider(provider, {**defaults, **(provider_options or {})})
        if step == "line-search":
            is_damping_given = "damping" in (provider_options or {})
            self._search = LineSearch(getattr(self.provider, "damping", None) if is_damping_given else None)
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
        gradients = torch.autograd.grad(call.loss, layout.parameters, retain_graph=True, allow_unused=True)
        loss = call.loss.detach()
        gradient = layout.join(gradients)
        try:
            if not (loss + gradient.sum()).isfinite():
                raise UnusableDirection("the loss or its gradient is not finite")
            direction = self._direction(gradient, self._curvature(layout, call))
        except UnusableDirection as reason:
            call.undo_buffers()
            warnings.warn(f"NaturalGradient skipped a step: {reason}.", RuntimeWarning, stacklevel=3)
            return loss

        self.stats = direction.stats
        if length := self._length(layout, call, gradient, direction):
            with torch.no_grad():
                changes = layout.split(direction.vector)
                for parameter, parameter_gradient, change in zip(layout.parameters, gradients, changes, strict=True):
                    # As in torch's optimizers, momentum does not move an unused head.
                    if parameter_gradient is not None:
                        parameter.sub_(change, alpha=length)
        return loss

    def state_dict(self) -> dict[str, Any]:
        search = {} if self._search is None else {"line_search": dataclasses.asdict(self._search)}
        return {**super().state_dict(), "provider": self.provider.state_dict(), "trainable": self._trainable, **search}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require("provider" in state_dict, "This state was not saved by a NaturalGradient optimizer.")
        search = state_dict.get("line_search")
        require(
            (search is None) == (self._search is None),
            f"This state was saved with step={'rate' if search is None else 'line-search'!r}. Pass that here too.",
        )
        super().load_state_dict(state_dict)
        self._search = None if search is None else LineSearch(**search)
        device = self.param_groups[0]["params"][0].device
        self.provider.load_state_dict(to_device(state_dict["provider"], device))
        self._trainable = state_dict["trainable"]
        self._layout = None

    def __getstate__(self) -> dict[str, Any]:
        attributes = ("provider", "stats", "_model", "_fresh_state", "_trainable", "_exact", "_search")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in attributes}}

    def _current_layout(self) -> Layout:
        """The layout of the trainable parameters. If that set has changed, the provider's state is reset."""
        parameters = self.param_groups[0]["params"]
        trainable = [parameter.requires_grad for parameter in parameters]
        require(any(trainable), "The model has no parameter that requires a gradient.")
        if self._trainable not in (None, trainable):  # a layer was frozen or unfrozen: the state's sizes changed
            self.provider.load_state_dict(copy.deepcopy(self._fresh_state))
            self._exact = self._layout = None
        self._trainable = trainable
        if self._layout is None:
            require_supported(self._model)
            self._layout = Layout(self._model, [parameter for parameter in parameters if parameter.requires_grad])
        return self._layout

    def _curvature(self, layout: Layout, call: RecordedClosure) -> GaussNewton:
        """The Gauss-Newton matrix of this call. The first call also checks the closure and its graph."""
        outputs = call.forward.outputs
        if self._exact is None:
            for message in closure_warnings(layout, call):
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            self._exact = has_second_derivative(outputs, layout.parameters)
        n_samples = len(outputs[0]) if outputs[0].dim() else 1
        return GaussNewton(Batch(layout, n_samples, call.replay, self._exact), layout.read(), call.forward)

    def _direction(self, gradient: Tensor, curvature: GaussNewton) -> Direction:
        if self._search is not None:
            self._search.calibrate(gradient, curvature)
            if self._search.damping is not None and hasattr(self.provider, "damping"):
                self.provider.damping = self._search.damping
        direction = checked_direction(self.provider, gradient, curvature)
        if self._search is None or not direction.is_normalised:
            return direction
        # A normalised vector has no natural length, so the search starts at the quadratic model's minimum along it.
        vector = direction.vector
        second_derivative = inner(vector, curvature(vector))
        length = inner(gradient, vector) / second_derivative if second_derivative > 0 else 1.0
        return dataclasses.replace(direction, vector=length * vector)

    def _length(self, layout: Layout, call: RecordedClosure, gradient: Tensor, direction: Direction) -> float:
        """The multiple of the direction to subtract, from the learning rate or the line search."""
        lr = float(self.param_groups[0]["lr"])
        vector = direction.vector
        if self._search is None:
            return direction.step_length(lr, gradient)

        def loss_after(length: float) -> float:
            trial_params = layout.read().sub_(vector, alpha=lr * length)
            with layout.substituted(layout.split(trial_params)):
                return float(call.replayed_loss().detach())

        length = lr * self._search.length(call.loss.detach(), lr * inner(gradient, vector), loss_after)
        self.stats = {**self.stats, "step_length": length}
        return length
