"""A cheaper `J v` through convolutions.

Torch's double backward of a convolution also computes derivatives for its input and its weight, whether
or not they are needed, and with slow kernels. A Gauss-Newton product never needs them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curvrl.curvature.graph import graph_nodes

_Parts = tuple[Tensor | None, ...]  # for a convolution's input, weight and bias
_METADATA_KEY = "curvrl.convolution"


@contextmanager
def recording_convolutions(model: nn.Module) -> Iterator[None]:
    """In this context, each standard convolution saves its input, weight and geometry on its autograd node."""

    def record(layer: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        if inputs and output.grad_fn is not None and output.grad_fn.name() == "ConvolutionBackward0":
            geometry = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
            layer_input = inputs[0].detach().to(output)
            weight = layer.weight.detach().to(output)
            output.grad_fn.metadata[_METADATA_KEY] = layer_input, weight, geometry

    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and _has_explicit_zero_padding(layer):
                stack.enter_context(layer.register_forward_hook(record, prepend=True))
        yield


def _has_explicit_zero_padding(layer: Any) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


@contextmanager
def cheap_convolution_jvp(outputs: Sequence[Tensor]) -> Iterator[None]:
    """In this context, a convolution's backward pass is differentiable only in its incoming gradient.

    It applies to the convolutions behind `outputs` that ran under `recording_convolutions`.
    """
    with ExitStack() as stack:
        for node in graph_nodes(outputs):
            if _METADATA_KEY in node.metadata:
                stack.enter_context(node.register_hook(partial(_replace_double_backward, node.metadata[_METADATA_KEY])))
        yield


class _ConvolutionVJP(torch.autograd.Function):
    """Passes a convolution's `Jᵀu` through unchanged. Its backward computes `J v` with forward convolutions."""

    @staticmethod
    def forward(ctx: Any, output_gradient: Tensor, recorded: Any, gradients: _Parts) -> _Parts:
        ctx.recorded = recorded
        ctx.shape = output_gradient.shape
        ctx.set_materialize_grads(False)
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, None, None]:
        inputs, weight, geometry = ctx.recorded
        input_tangent, weight_tangent, bias_tangent = tangents
        terms = []
        if input_tangent is not None:
            terms.append(torch.convolution(input_tangent, weight, None, *geometry))
        if weight_tangent is not None:
            terms.append(torch.convolution(inputs, weight_tangent, bias_tangent, *geometry))
        elif bias_tangent is not None:
            terms.append(bias_tangent.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape))
        output_tangent = sum(terms[1:], terms[0]) if terms else None
        return output_tangent, None, None


def _replace_double_backward(recorded: Any, gradients: _Parts, output_gradients: _Parts) -> _Parts | None:
    return None if output_gradients[0] is None else _ConvolutionVJP.apply(output_gradients[0], recorded, gradients)
