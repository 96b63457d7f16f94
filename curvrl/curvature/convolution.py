"""A cheaper `J v` through convolutions.

Torch's double backward of a convolution also computes derivatives for its input and its weight, whether
or not they are wanted, and by slow kernels. A Gauss-Newton product never wants them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvrl.curvature.graph import graph_nodes

_Parts = tuple[Tensor | None, ...]  # for a convolution's input, weight and bias
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


@contextmanager
def lean_convolutions(outputs: Sequence[Tensor]) -> Iterator[None]:
    """A backward pass from `outputs` records a graph that leads back to its incoming slopes alone."""
    with ExitStack() as stack:
        for node in graph_nodes(outputs):
            if node.name() == "ConvolutionBackward0":
                stack.enter_context(node.register_hook(partial(_reroute, node)))
        yield


class _Pullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: Tensor, node: Any, parts: _Parts) -> _Parts:
        ctx.node, ctx.shape = node, slope.shape
        ctx.set_materialize_grads(False)
        return tuple(None if part is None else part.detach() for part in parts)

    @staticmethod
    def backward(ctx: Any, *changes: Tensor | None) -> tuple[Tensor | None, None, None]:
        node, (of_input, of_weight, of_bias) = ctx.node, changes
        geometry = [getattr(node, f"_saved_{name}") for name in _GEOMETRY]
        terms = []
        if of_input is not None:
            terms.append(torch.convolution(of_input, node._saved_weight, None, *geometry))
        if of_weight is not None:
            terms.append(torch.convolution(node._saved_input, of_weight, of_bias, *geometry))
        elif of_bias is not None:
            terms.append(of_bias.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape))
        return sum(terms[1:], terms[0]) if terms else None, None, None


def _reroute(node: Any, parts: _Parts, slopes: _Parts) -> _Parts | None:
    return None if slopes[0] is None else _Pullback.apply(slopes[0], node, parts)
