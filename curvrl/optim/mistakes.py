"""What would make the optimizer fail obscurely, or train wrongly in silence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from curvrl.curvature.graph import graph_leaves
from curvrl.curvature.layout import Layout
from curvrl.errors import require
from curvrl.optim.closure import RecordedClosure


def require_supported(model: nn.Module) -> None:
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
            "ReplayBuffer the two parts as real numbers, and join them with torch.view_as_complex.",
        )
        require(
            parameter.dtype in (torch.float32, torch.float64),
            f"{name} is {parameter.dtype}, which is too coarse to solve for a direction in. Call model.float().",
        )
        require(
            (parameter.dtype, parameter.device) == (first.dtype, first.device),
            f"The parameters are mixed: {first_name} is {first.dtype} on {first.device}, and {name} is "
            f"{parameter.dtype} on {parameter.device}. Give them one type and device with model.to(...).",
        )


def closure_warnings(layout: Layout, call: RecordedClosure) -> Iterator[str]:
    outputs = call.forward.outputs
    if not any(part.any() for part in call.forward.hessian()(tuple(map(_ramp, outputs)))):
        yield (
            "The loss has no curvature in the closure's outputs, so only the damping sets the step. "
            "For a classifier, return the logits rather than their log-softmax."
        )
    if shapes := sorted(str(tuple(leaf.shape)) for leaf in _untrained(layout, call)):
        yield (
            f"The loss depends on parameters outside the model, which will not be trained (shapes: {_few(shapes)}). "
            "Make them nn.Parameters of the model before building the optimizer, or call requires_grad_(False) on them."
        )
    bypassed = graph_leaves([call.loss], stops=outputs)
    if names := [name for name, own in zip(layout.names, layout.parameters, strict=True) if id(own) in bypassed]:
        yield (
            f"The loss reaches {_few(names)} by a way other than the closure's outputs, and that part of it gets no "
            "curvature. Return all that the loss is computed from: the residuals of a physics-informed loss, "
            "and any penalised parameters."
        )


def _untrained(layout: Layout, call: RecordedClosure) -> list[Tensor]:
    trained = {id(parameter) for parameter in layout.parameters}
    outside = [leaf for key, leaf in graph_leaves([call.loss]).items() if key not in trained]
    if all(isinstance(leaf, nn.Parameter) for leaf in outside):
        return outside
    # A plain tensor that is fed to a module is data, such as the points at which a derivative is taken.
    fed: list[Tensor] = []
    with register_module_forward_pre_hook(lambda _, given: fed.extend(t for t in given if isinstance(t, Tensor))):
        leaves = graph_leaves([call.replayed_loss()])
    data = graph_leaves(fed)
    return [
        leaf
        for key, leaf in leaves.items()
        if key not in trained and (isinstance(leaf, nn.Parameter) or key not in data)
    ]


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _ramp(like: Tensor) -> Tensor:
    return torch.linspace(1, 2, like.numel()).to(like).view(like.shape)
