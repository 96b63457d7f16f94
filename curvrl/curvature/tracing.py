"""The Kronecker factors of any network, from what passes through its linear and convolutional layers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from curvrl.curvature.autodiff import vector_jacobian
from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.curvature.factors import DIAGONAL_PROBES, Factors, LayerFactors, probes
from curvrl.curvature.layout import Layout

_Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_Calls = dict[_Layer, list[tuple[Tensor, Tensor]]]  # what went in and came out, each time that a layer ran


def traced_factors(
    layout: Layout,
    forward: Callable[[], tuple[Tensors, OutputHessian]],
    probe_count: int,
    most_rows: int,
    generator: torch.Generator,
) -> Factors:
    """Run `forward` once. A convolution has a row for each patch, and keeps at most `most_rows` from a pass."""
    with _recording(layout) as calls:
        outputs, hessian = forward()
    places = {id(parameter): place for parameter, place in zip(layout.parameters, layout.places, strict=True)}
    factored = {id(own) for layer in calls for own in (layer.weight, layer.bias)}
    others = [parameter for parameter in layout.parameters if id(parameter) not in factored]
    results = [(layer, result) for layer, own in calls.items() for _, result in own]
    like = layout.parameters[0]

    slopes = defaultdict(list)
    squares = [torch.zeros_like(parameter) for parameter in others]
    for probe in probes(hessian, outputs, max(probe_count, DIAGONAL_PROBES if others else 1), generator):
        pulled = vector_jacobian(outputs, [*others, *(result for _, result in results)], probe)
        for total, part in zip(squares, pulled, strict=False):
            total += part.to_dense().square()
        for (layer, _), slope in zip(results, pulled[len(others) :], strict=True):
            channel = -1 if isinstance(layer, nn.Linear) else -1 - len(layer.kernel_size)
            rows = _some_rows(slope.movedim(channel, -1), 1, most_rows, generator).to(like)
            slopes[layer].append(rows * math.sqrt(slope.numel() / rows.numel()))

    layers = []
    for layer, own in calls.items():
        row_dims = layer.weight.dim() - 1
        inputs = torch.cat([_some_rows(_patches(layer, given), row_dims, most_rows, generator) for given, _ in own])
        weight = places[id(layer.weight)]
        bias = places.get(id(layer.bias))
        layers.append(LayerFactors.of_rows(weight, bias, inputs.to(like), torch.cat(slopes[layer])))
    return Factors(layers, [(places[id(own)], total.flatten()) for own, total in zip(others, squares, strict=True)])


@contextmanager
def _recording(layout: Layout) -> Iterator[_Calls]:
    calls: _Calls = defaultdict(list)

    def record(layer: _Layer, given: Sequence[Tensor], result: Tensor) -> Tensor:
        if given and result.requires_grad and result.numel():
            calls[layer].append((given[0].detach(), result))
        return result.clone()  # an activation may work in place

    with ExitStack() as stack:
        for layer in _plain_layers(layout):
            stack.enter_context(layer.register_forward_hook(record, prepend=True))
        yield calls


def _plain_layers(layout: Layout) -> Iterator[_Layer]:
    """The layers that do nothing but multiply by a trained weight of their own."""
    modules = list(layout.model.modules())
    uses = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    trained = {id(parameter) for parameter in layout.parameters}
    forwards = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
    for module in modules:
        if isinstance(module, _Layer) and type(module).forward in forwards and getattr(module, "groups", 1) == 1:
            own = {name: id(parameter) for name, parameter in module.named_parameters(recurse=False)}
            if own.get("weight") in trained and all(uses[key] == 1 for key in own.values()):
                yield module


def _patches(layer: _Layer, inputs: Tensor) -> Tensor:
    """A view whose last dimensions are what one row of the weight multiplies."""
    if isinstance(layer, nn.Linear):
        return inputs
    dims = len(layer.kernel_size)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    reaches = [dilation * (size - 1) for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    if isinstance(layer.padding, str):  # "same" puts an odd one at the end
        totals = [reach * (layer.padding == "same") for reach in reaches]
    else:
        totals = [2 * own for own in layer.padding]
    patches = nn.functional.pad(inputs, [own for total in totals[::-1] for own in (total // 2, (total + 1) // 2)], mode)
    for reach, stride, dilation in zip(reaches, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(-dims, reach + 1, stride)[..., ::dilation]
    return patches.movedim(-2 * dims - 1, -dims - 1)


def _some_rows(tensor: Tensor, row_dims: int, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` rows, each made of the last `row_dims` dimensions."""
    leading = tensor.shape[:-row_dims]
    if leading.numel() <= most:
        return tensor.reshape(leading.numel(), -1)
    chosen = tuple(torch.randint(size, (most,), generator=generator).to(tensor.device) for size in leading)
    return tensor[chosen].flatten(1)
