"""A cheaper `J v` through convolutions.

Torch's double backward of a convolution also computes derivatives for its input and its weight, whether
or not they are wanted, and by slow kernels. A Gauss-Newton product never wants them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curvrl.curvature.graph import graph_nodes

_Parts = tuple[Tensor | None, ...]  # for a convolution's input, weight and bias
_NOTE = "curvrl.convolution"


@contextmanager
def noting_convolutions(model: nn.Module) -> Iterator[None]:
    """Meanwhile each of torch's own layers leaves its input, weight and geometry on its node of the graph."""

    def note(layer: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        if inputs and output.grad_fn is not None and output.grad_fn.name() == "ConvolutionBackward0":
            geometry = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
            output.grad_fn.metadata[_NOTE] = *(own.detach().to(output) for own in (inputs[0], layer.weight)), geometry

    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and _is_padded_plainly(layer):
                stack.enter_context(layer.register_forward_hook(note, prepend=True))
        yield


def _is_padded_plainly(layer: Any) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


@contextmanager
def lean_convolutions(outputs: Sequence[Tensor]) -> Iterator[None]:
    """A backward pass from `outputs` records a graph that leads back to its incoming slopes alone."""
    with ExitStack() as stack:
        for node in graph_nodes(outputs):
            if _NOTE in node.metadata:
                stack.enter_context(node.register_hook(partial(_reroute, node.metadata[_NOTE])))
        yield


class _Pullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: Tensor, note: Any, parts: _Parts) -> _Parts:
        ctx.note = note
        ctx.shape = slope.shape
        ctx.set_materialize_grads(False)
        return tuple(None if part is None else part.detach() for part in parts)

    @staticmethod
    def backward(ctx: Any, *changes: Tensor | None) -> tuple[Tensor | None, None, None]:
        (inputs, weight, geometry), (of_input, of_weight, of_bias) = ctx.note, changes
        terms = []
        if of_input is not None:
            terms.append(torch.convolution(of_input, weight, None, *geometry))
        if of_weight is not None:
            terms.append(torch.convolution(inputs, of_weight, of_bias, *geometry))
        elif of_bias is not None:
            terms.append(of_bias.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape))
        return sum(terms[1:], terms[0]) if terms else None, None, None


def _reroute(note: Any, parts: _Parts, slopes: _Parts) -> _Parts | None:
    return None if slopes[0] is None else _Pullback.apply(slopes[0], note, parts)
