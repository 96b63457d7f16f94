"""What fits a critic: any provider, or any torch optimizer."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from curvrl.curvature.autodiff import loss_hessian
from curvrl.curvature.base import Tensors
from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.dense.mlp import eager
from curvrl.errors import UserError
from curvrl.providers import Provider
from curvrl.providers.base import UnusableDirection, to_device

#: Gives the loss of one minibatch, and the network outputs that it was computed from.
Closure = Callable[[], tuple[Tensor, Tensors]]


def minimize(optimizer: torch.optim.Optimizer, trained: Layout, minibatches: Iterable[tuple[Closure, int]]) -> None:
    """Take a step for each closure, which comes with the size of its minibatch. Only the `trained` parameters move."""
    if not trained.parameters:
        return
    if isinstance(optimizer, ProviderOptimizer):
        optimizer.minimize(trained, minibatches)
        return
    optimizer.zero_grad()
    for closure, _ in minibatches:
        closure()[0].backward(inputs=trained.parameters)
        optimizer.step()
        for parameter in trained.parameters:
            parameter.grad = None


class Adam(torch.optim.Adam):
    """torch's, without the wrappers that import its compiler. That import takes as long as torch's own."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)
    zero_grad = inspect.unwrap(torch.optim.Adam.zero_grad)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


class ProviderOptimizer(torch.optim.Optimizer):
    """Steps along a provider's direction on the Gauss-Newton matrix of the loss, with decoupled weight decay.

    The step's length is that of `curvrl.optim.NaturalGradient`. Unlike that, it replays no random state and keeps no
    backup of the provider, which would cost more than a small critic's whole step.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def __init__(self, parameters: Iterable[Tensor], lr: float, provider: Provider, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.provider = provider
        self._fresh_state = copy.deepcopy(provider.state_dict())
        self._names: list[str] | None = None

    def minimize(self, trained: Layout, minibatches: Iterable[tuple[Closure, int]]) -> None:
        if self._names not in (None, trained.names):  # a layer was frozen or thawed, or a network has joined
            self.reset()
        self._names = trained.names
        learning_rate = self.param_groups[0]["lr"]
        params = trained.read()
        # Before a LayerNorm, shrinking the bias along with the weights would leave the function as it is.
        weight_factor = math.exp(-learning_rate * self.param_groups[0]["weight_decay"])
        decay = trained.join(
            [torch.full_like(part, weight_factor if part.ndim > 1 else 1) for part in trained.parameters]
        )
        losses = []
        try:
            with trained.substituted(trained.split(params)):  # views, so that one operation moves all parameters
                for closure, batch_size in minibatches:
                    loss = closure()[0]
                    losses.append(loss.detach())
                    step, length = self._step(trained, params, closure, batch_size, loss)
                    params.mul_(decay).sub_(step, alpha=length)
            # Checked only once, since the host must wait for a GPU to read a value.
            if not all(map(math.isfinite, torch.stack(losses).tolist() if losses else ())):
                raise UnusableDirection("the critic's loss is not finite")
            if not math.isfinite(float(params.sum())):
                raise UnusableDirection("the critic's direction is not finite")
        except UnusableDirection:
            self.reset()
            raise
        trained.write(params)

    def step(self, closure: Any = None) -> Any:
        raise UserError("A provider needs the loss's curvature, so this optimizer is stepped only by its agent.")

    def reset(self) -> None:
        self.provider.load_state_dict(copy.deepcopy(self._fresh_state))

    def state_dict(self) -> dict[str, Any]:
        groups = [{name: group[name] for name in self.defaults} for group in self.param_groups]
        return {"param_groups": groups, "provider": self.provider.state_dict(), "parameter_names": self._names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of another kind of optimizer leaves the provider to start afresh."""
        self._names = state_dict.get("parameter_names")
        if "provider" not in state_dict:
            self.reset()
            return
        self.param_groups[0].update(state_dict["param_groups"][0])
        self.provider.load_state_dict(to_device(state_dict["provider"], self.param_groups[0]["params"][0].device))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in ("provider", "_fresh_state", "_names")}

    def _step(
        self, trained: Layout, params: Tensor, closure: Closure, batch_size: int, loss: Tensor
    ) -> tuple[Tensor, float]:
        """The direction for the `loss` that `closure` gave, and the multiple of it to subtract."""

        def forward() -> ForwardPass:
            with eager(), torch.enable_grad():
                loss, outputs = closure()
            return ForwardPass(outputs, lambda: loss_hessian(loss, outputs))

        gradient = trained.join(torch.autograd.grad(loss, trained.parameters, allow_unused=True))
        try:
            direction = self.provider.direction(gradient, GaussNewton(Batch(trained, batch_size, forward), params))
            return direction.vector, direction.step_length(self.param_groups[0]["lr"], gradient)
        except UnusableDirection:
            raise
        except Exception as error:  # a provider is the user's code, and may raise anything
            raise UnusableDirection(f"the critic's provider raised {error!r}") from error
