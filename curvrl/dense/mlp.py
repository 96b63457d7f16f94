"""A torch module whose forward and backward passes run in the compiled kernels, under any loss and optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from curvrl.dense.network import Dense

_is_eager = ContextVar("is_eager", default=False)


@contextmanager
def eager() -> Iterator[None]:
    """Run every `MLP` layer by layer in torch, so that hooks on its layers are called and a tracer can follow it."""
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


def is_eager() -> bool:
    return _is_eager.get()


class MLP(nn.Sequential):
    """An `nn.Sequential` that runs in the compiled kernels on a CPU, if they know its layers.

    Those are float32 linear layers with tanh or ReLU between them, after an optional LayerNorm without weights.
    Other layers, devices and types run in torch.
    """

    _recognised: tuple[tuple[nn.Module, ...], Dense | None, list[nn.Linear]] | None = None

    @property
    def compiled(self) -> Dense | None:
        """These layers as a `Dense`, or None if the kernels do not support them."""
        return self._recognise()[0]

    def forward(self, inputs: Tensor) -> Tensor:
        """From `(batch, inputs)` to `(batch, outputs)`."""
        fits_kernels = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.ndim == 2 and len(inputs) > 0
        if is_eager() or not fits_kernels:
            return super().forward(inputs)
        network, linear_layers = self._recognise()
        if network is None:
            return super().forward(inputs)
        parameters = [parameter for layer in linear_layers for parameter in (layer.weight, layer.bias)]
        if torch.is_grad_enabled():
            return _CompiledPass.apply(self, network, inputs, *parameters)
        return torch.from_numpy(network(_flatten(parameters), inputs.detach().numpy()))

    def __getstate__(self) -> dict[str, Any]:
        """Drop the cached `Dense`: a copy must allocate new scratch arrays, because they have to be aligned."""
        return super().__getstate__() | {"_recognised": None}

    def _recognise(self) -> tuple[Dense | None, list[nn.Linear]]:
        """The `Dense` form, or None, and the linear layers. They are cached until a layer is replaced."""
        layers = tuple(self)
        if self._recognised is None or self._recognised[0] != layers:
            from curvrl.dense.network import Dense  # numba takes a second to load, and acting does not need it

            network = Dense.recognise(layers)
            has_tied_weights = network and network.size != sum(weight.numel() for weight in self.parameters())
            linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
            self._recognised = layers, None if has_tied_weights else network, linear_layers
        return self._recognised[1:]


class _CompiledPass(torch.autograd.Function):
    """Connects the kernels' forward and backward passes to autograd."""

    @staticmethod
    def forward(context: Any, module: MLP, network: Dense, inputs: Tensor, *parameters: Tensor) -> Tensor:
        context.module = module
        context.network = network
        context.forward_pass = network.forward_pass(_flatten(parameters), inputs.detach().numpy())
        context.save_for_backward(inputs, *parameters)
        return torch.from_numpy(context.forward_pass.outputs)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (output_gradient,) = output_gradients
        inputs, *parameters = context.saved_tensors
        is_needed = context.needs_input_grad[2:]
        if torch.is_grad_enabled():  # a second derivative is wanted, which the kernels do not have
            with eager():
                outputs = context.module(inputs)
            sources = [tensor for tensor, needed in zip(context.saved_tensors, is_needed, strict=True) if needed]
            gradients = iter(torch.autograd.grad(outputs, sources, output_gradient, create_graph=True))
            return None, None, *(next(gradients) if needed else None for needed in is_needed)

        input_gradient_array = np.empty(inputs.shape, np.float32) if is_needed[0] else None
        weight_gradient = np.empty(context.network.size, np.float32) if any(is_needed[1:]) else None
        context.forward_pass.vjp(output_gradient.numpy(), weight_gradient, input_gradient_array)
        input_gradient = None if input_gradient_array is None else torch.from_numpy(input_gradient_array)
        if weight_gradient is None:
            return None, None, input_gradient, *[None] * len(parameters)
        return None, None, input_gradient, *_unflatten(weight_gradient, parameters)


def _flatten(parameters: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([parameter.detach().numpy() for parameter in parameters], axis=None)


def _unflatten(flat: np.ndarray, like: Sequence[Tensor]) -> Iterator[Tensor]:
    end = 0
    for parameter in like:
        start = end
        end += parameter.numel()
        yield torch.from_numpy(flat[start:end].reshape(parameter.shape))
