"""Checks for user errors that would make the optimizer fail obscurely, or silently train wrongly."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from curvrl.curvature.graph import graph_leaves
from curvrl.curvature.layout import Layout
from curvrl.errors import require
from curvrl.optim.closure import RecordedClosure


def require_supported(model: nn.Module) -> None:
    """Require real, initialised float32 or float64 parameters, all of one type and on one device."""
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    for name, parameter in trainable:
        first_name, first = trainable[0]
        require(
            not nn.parameter.is_lazy(parameter),
            f"{name} is a lazy parameter, which has no shape yet. Call the model on a batch before the first step.",
        )
        require(
            not parameter.is_complex(),
            f"{name} is complex, and NaturalGradient trains real parameters. "
            "Store the two parts as real numbers, and join them with torch.view_as_complex.",
        )
        require(
            parameter.dtype in (torch.float32, torch.float64),
            f"{name} is {parameter.dtype}, which is too imprecise for the linear solve. Call model.float().",
        )
        require(
            (parameter.dtype, parameter.device) == (first.dtype, first.device),
            f"The parameters are mixed: {first_name} is {first.dtype} on {first.device}, and {name} is "
            f"{parameter.dtype} on {parameter.device}. Give them one type and device with model.to(...).",
        )


def closure_warnings(layout: Layout, call: RecordedClosure) -> Iterator[str]:
    """Yield a warning for each likely mistake in the closure."""
    outputs = call.forward.outputs
    hessian = call.forward.hessian()
    test_product = hessian(tuple(map(_ramp, outputs)))
    if not any(part.any() for part in test_product):
        yield (
            "The loss has no curvature in the closure's outputs, so only the damping sets the step. "
            "For a classifier, return the logits rather than their log-softmax."
        )
    if shapes := sorted(str(tuple(leaf.shape)) for leaf in _untrained_leaves(layout, call)):
        yield (
            "The loss depends on parameters outside the model, which will not be trained "
            f"(shapes: {_abbreviated(shapes)}). "
            "Make them nn.Parameters of the model before building the optimizer, or call requires_grad_(False) on them."
        )
    bypassed = graph_leaves([call.loss], stops=outputs)
    named_parameters = zip(layout.names, layout.parameters, strict=True)
    if names := [name for name, parameter in named_parameters if id(parameter) in bypassed]:
        yield (
            f"The loss reaches {_abbreviated(names)} by a way other than the closure's outputs, and that part of it "
            "gets no curvature. Return everything that the loss is computed from: the residuals of a "
            "physics-informed loss, and any penalised parameters."
        )


def _untrained_leaves(layout: Layout, call: RecordedClosure) -> list[Tensor]:
    """The tensors with gradients that the loss depends on and the optimizer does not train, except data."""
    trained = {id(parameter) for parameter in layout.parameters}
    outside = [leaf for key, leaf in graph_leaves([call.loss]).items() if key not in trained]
    if all(isinstance(leaf, nn.Parameter) for leaf in outside):
        return outside
    # A plain tensor that is fed to a module is data, such as the points at which a derivative is taken.
    module_inputs: list[Tensor] = []

    def record_inputs(_module: nn.Module, args: Sequence[object]) -> None:
        module_inputs.extend(arg for arg in args if isinstance(arg, Tensor))

    with register_module_forward_pre_hook(record_inputs):
        leaves = graph_leaves([call.replayed_loss()])
    data = graph_leaves(module_inputs)
    return [
        leaf
        for key, leaf in leaves.items()
        if key not in trained and (isinstance(leaf, nn.Parameter) or key not in data)
    ]


def _abbreviated(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _ramp(like: Tensor) -> Tensor:
    """A test vector shaped like `like`, whose entries rise from 1 to 2."""
    return torch.linspace(1, 2, like.numel()).to(like).view(like.shape)
