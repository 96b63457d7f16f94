"""The derivatives that a Gauss-Newton product needs, taken from the graph of one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.curvature.convolution import lean_convolutions, noting_convolutions
from curvrl.curvature.graph import graph_nodes
from curvrl.errors import require


def vector_jacobian(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], keep_graph: bool = False
) -> Tensors:
    """`Jᵀ weights`, with zeros wherever an output does not depend on an input."""
    live = [(output, weight) for output, weight in zip(outputs, weights, strict=True) if output.requires_grad]
    if not live:
        return tuple(torch.zeros_like(tensor) for tensor in inputs)
    parts = torch.autograd.grad(
        [output for output, _ in live],
        inputs,
        [weight for _, weight in live],
        retain_graph=True,
        create_graph=keep_graph,
        allow_unused=True,
    )
    return tuple(torch.zeros_like(tensor) if part is None else part for part, tensor in zip(parts, inputs, strict=True))


@torch.enable_grad()
def jacobian_vector(outputs: Tensors, inputs: Sequence[Tensor]) -> Callable[[Tensors], Tensors]:
    """The map `v -> J v`. `Jᵀu` is linear in `u`, so its own backward pass gives `J v` with no new forward."""
    probes = tuple(torch.zeros_like(output, requires_grad=True) for output in outputs)
    with lean_convolutions(outputs):
        pulled_back = vector_jacobian(outputs, inputs, probes, keep_graph=True)
    return lambda tangents: vector_jacobian(pulled_back, probes, tangents)


def has_second_derivative(outputs: Tensors, inputs: Sequence[Tensor]) -> bool:
    """Whether `jacobian_vector` is right for this graph, judged by `uᵀ(J v) = (Jᵀu)ᵀv`.

    A kernel with no second derivative may raise, but one marked `once_differentiable` just drops out.
    """
    generator = torch.Generator().manual_seed(0)
    u, v = (
        tuple(torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tensors)
        for tensors in (outputs, inputs)
    )
    try:
        pushed = jacobian_vector(outputs, inputs)(v)
    except RuntimeError:
        return False
    types: set[torch.dtype] = set()
    with ExitStack() as stack:
        for node in graph_nodes(outputs):
            hook = node.register_prehook(lambda slopes: types.update(own.dtype for own in slopes if own is not None))
            stack.enter_context(hook)
        pulled = vector_jacobian(outputs, inputs, u)
    forward = sum(float((a * b).sum()) for a, b in zip(u, pushed, strict=True))
    backward = sum(float((a.to_dense() * b).sum()) for a, b in zip(pulled, v, strict=True))
    tolerance = max([3e-3, *(8 * torch.finfo(own).eps for own in types if own.is_floating_point)])  # for autocast
    return abs(forward - backward) <= tolerance * sum(float(part.norm()) for part in pushed)


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Record a graph, with attention and recurrent kernels that have a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(noting_convolutions(model))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def loss_hessian(loss: Tensor, outputs: Tensors) -> OutputHessian:
    """The Hessian of `loss` with respect to `outputs`, each taken as an independent variable."""
    with torch.enable_grad(), _graph_cut_at(outputs):
        slopes = torch.autograd.grad(loss, outputs, create_graph=True, allow_unused=True)
    require(
        any(slope is not None for slope in slopes),
        "The loss does not depend on the outputs that the closure returns. "
        "Return the very tensors that went into the loss, not copies or views made afterwards.",
    )
    known = [
        torch.zeros_like(output) if slope is None else slope for slope, output in zip(slopes, outputs, strict=True)
    ]

    def multiply(tangents: Tensors) -> Tensors:
        with _graph_cut_at(outputs):
            return vector_jacobian(known, outputs, tangents)

    return multiply


@contextmanager
def _graph_cut_at(outputs: Tensors) -> Iterator[None]:
    """Stop gradients at each output, so that one computed from another does not count twice."""

    def blocker(slot: int) -> Callable[[Tensors], tuple[Tensor | None, ...]]:
        return lambda incoming: (*incoming[:slot], None, *incoming[slot + 1 :])

    with ExitStack() as stack:
        for output in outputs:
            if output.grad_fn is not None and len(outputs) > 1:
                stack.enter_context(output.grad_fn.register_prehook(blocker(output.output_nr)))
        yield
