"""The derivatives that a Gauss-Newton product needs, taken from the graph of one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.curvature.convolution import cheap_convolution_jvp, recording_convolutions
from curvrl.curvature.graph import graph_nodes
from curvrl.errors import require


def vector_jacobian(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], keep_graph: bool = False
) -> Tensors:
    """The vector-Jacobian product `Jᵀ weights`, with zeros wherever an output does not depend on an input.

    `weights` have the shapes of `outputs`, and the result has the shapes of `inputs`. With `keep_graph` the result
    can be differentiated by the weights, which must then not depend on `inputs`.
    """
    weights = weights if keep_graph else [weight.detach() for weight in weights]
    differentiable = [(output, weight) for output, weight in zip(outputs, weights, strict=True) if output.requires_grad]
    if not differentiable:
        return tuple(torch.zeros_like(tensor) for tensor in inputs)
    # Given the weights as `grad_outputs`, torch would import SymPy to check their shapes, which takes half a second.
    with torch.enable_grad():
        weighted_sums = [(output * weight).sum() for output, weight in differentiable]
    gradients = torch.autograd.grad(
        weighted_sums, inputs, retain_graph=True, create_graph=keep_graph, allow_unused=True
    )
    return tuple(
        torch.zeros_like(tensor) if gradient is None else gradient
        for gradient, tensor in zip(gradients, inputs, strict=True)
    )


@torch.enable_grad()
def jacobian_vector(outputs: Tensors, inputs: Sequence[Tensor]) -> Callable[[Tensors], Tensors]:
    """Return the Jacobian-vector product `v -> J v`, from the shapes of `inputs` to those of `outputs`.

    `Jᵀu` is linear in `u`, so differentiating it with respect to `u` gives `J v` without another forward pass.
    """
    dummy_weights = tuple(torch.zeros_like(output, requires_grad=True) for output in outputs)
    with cheap_convolution_jvp(outputs):
        vjp = vector_jacobian(outputs, inputs, dummy_weights, keep_graph=True)
    return lambda tangents: vector_jacobian(vjp, dummy_weights, tangents)


def has_second_derivative(outputs: Tensors, inputs: Sequence[Tensor]) -> bool:
    """Whether `jacobian_vector` is right for this graph, judged by `uᵀ(J v) = (Jᵀu)ᵀv`.

    A kernel with no second derivative may raise, but one marked `once_differentiable` silently contributes nothing.
    """
    generator = torch.Generator().manual_seed(0)
    u, v = (
        tuple(torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tensors)
        for tensors in (outputs, inputs)
    )
    try:
        jvp = jacobian_vector(outputs, inputs)(v)
    except RuntimeError:
        return False
    dtypes: set[torch.dtype] = set()

    def record_dtypes(gradients: Sequence[Tensor | None]) -> None:
        dtypes.update(gradient.dtype for gradient in gradients if gradient is not None)

    with ExitStack() as stack:
        for node in graph_nodes(outputs):
            stack.enter_context(node.register_prehook(record_dtypes))
        vjp = vector_jacobian(outputs, inputs, u)
    u_dot_jvp = sum(float((a * b).sum()) for a, b in zip(u, jvp, strict=True))
    vjp_dot_v = sum(float((a.to_dense() * b).sum()) for a, b in zip(vjp, v, strict=True))
    # Under autocast, part of the graph runs in lower precision than the inputs and outputs.
    tolerance = max([3e-3, *(8 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])
    return abs(u_dot_jvp - vjp_dot_v) <= tolerance * sum(float(part.norm()) for part in jvp)


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Enable gradients, and select attention and recurrent kernels that have a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(recording_convolutions(model))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def loss_hessian(loss: Tensor, outputs: Tensors) -> OutputHessian:
    """The Hessian of `loss` with respect to `outputs`, each taken as an independent variable."""
    with torch.enable_grad(), _graph_cut_at(outputs):
        gradients = torch.autograd.grad(loss, outputs, create_graph=True, allow_unused=True)
    require(
        any(gradient is not None for gradient in gradients),
        "The loss does not depend on the outputs that the closure returns. "
        "Return the same tensors that went into the loss, not copies or views made afterwards.",
    )
    gradients_or_zeros = [
        torch.zeros_like(output) if gradient is None else gradient
        for gradient, output in zip(gradients, outputs, strict=True)
    ]

    def multiply(tangents: Tensors) -> Tensors:
        with _graph_cut_at(outputs):
            return vector_jacobian(gradients_or_zeros, outputs, tangents)

    return multiply


@contextmanager
def _graph_cut_at(outputs: Tensors) -> Iterator[None]:
    """Stop gradients at each output, so that an output computed from another does not count twice."""

    def blocker(slot: int) -> Callable[[Tensors], tuple[Tensor | None, ...]]:
        return lambda incoming: (*incoming[:slot], None, *incoming[slot + 1 :])

    with ExitStack() as stack:
        for output in outputs:
            if output.grad_fn is not None and len(outputs) > 1:
                stack.enter_context(output.grad_fn.register_prehook(blocker(output.output_nr)))
        yield
