"""The Kronecker factors of any network, recorded by hooks on its linear and convolutional layers."""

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
_Calls = dict[_Layer, list[tuple[Tensor, Tensor]]]  # the (input, output) of each call of a layer


def traced_factors(
    layout: Layout,
    forward: Callable[[], tuple[Tensors, OutputHessian]],
    probe_count: int,
    max_rows: int,
    generator: torch.Generator,
) -> Factors:
    """Estimate the factors from one call of `forward`. Parameters outside factorable layers get a diagonal.

    A convolution has a row for each patch. At most `max_rows` rows are kept from each pass through a layer.
    """
    with _recording(layout) as calls:
        outputs, hessian = forward()
    places = {id(parameter): place for parameter, place in zip(layout.parameters, layout.places, strict=True)}
    factored_ids = {id(parameter) for layer in calls for parameter in (layer.weight, layer.bias)}
    unfactored = [parameter for parameter in layout.parameters if id(parameter) not in factored_ids]
    layer_outputs = [(layer, layer_output) for layer, layer_calls in calls.items() for _, layer_output in layer_calls]
    like = layout.parameters[0]

    gradient_rows = defaultdict(list)
    squares = [torch.zeros_like(parameter) for parameter in unfactored]
    for probe in probes(hessian, outputs, max(probe_count, DIAGONAL_PROBES if unfactored else 1), generator):
        gradients = vector_jacobian(outputs, [*unfactored, *(layer_output for _, layer_output in layer_outputs)], probe)
        for total, part in zip(squares, gradients, strict=False):
            total += part.to_dense().square()
        for (layer, _), gradient in zip(layer_outputs, gradients[len(unfactored) :], strict=True):
            channel_dim = -1 if isinstance(layer, nn.Linear) else -1 - len(layer.kernel_size)
            rows = _sample_rows(gradient.movedim(channel_dim, -1), 1, max_rows, generator).to(like)
            gradient_rows[layer].append(rows * math.sqrt(gradient.numel() / rows.numel()))

    layers = []
    for layer, layer_calls in calls.items():
        row_dims = layer.weight.dim() - 1
        input_rows = [
            _sample_rows(_patches(layer, layer_input), row_dims, max_rows, generator) for layer_input, _ in layer_calls
        ]
        inputs = torch.cat(input_rows)
        weight = places[id(layer.weight)]
        bias = places.get(id(layer.bias))
        layers.append(LayerFactors.of_rows(weight, bias, inputs.to(like), torch.cat(gradient_rows[layer])))
    diagonals = [(places[id(parameter)], total.flatten()) for parameter, total in zip(unfactored, squares, strict=True)]
    return Factors(layers, diagonals)


@contextmanager
def _recording(layout: Layout) -> Iterator[_Calls]:
    """Record the input and output of every call of a factorable layer."""
    calls: _Calls = defaultdict(list)

    def record(layer: _Layer, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
        if inputs and output.requires_grad and output.numel():
            calls[layer].append((inputs[0].detach(), output))
        return output.clone()  # an activation may work in place

    with ExitStack() as stack:
        for layer in _factorable_layers(layout):
            stack.enter_context(layer.register_forward_hook(record, prepend=True))
        yield calls


def _factorable_layers(layout: Layout) -> Iterator[_Layer]:
    """The standard linear and ungrouped convolutional layers whose weight is trained, with no tied parameter."""
    modules = list(layout.model.modules())
    uses = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    trained = {id(parameter) for parameter in layout.parameters}
    standard_forwards = [layer_class.forward for layer_class in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
    for module in modules:
        if (
            isinstance(module, _Layer)
            and type(module).forward in standard_forwards
            and getattr(module, "groups", 1) == 1
        ):
            parameter_ids = {name: id(parameter) for name, parameter in module.named_parameters(recurse=False)}
            if parameter_ids.get("weight") in trained and all(uses[key] == 1 for key in parameter_ids.values()):
                yield module


def _patches(layer: _Layer, inputs: Tensor) -> Tensor:
    """The input patches of a layer, as a view whose last dimensions match one row of its weight."""
    if isinstance(layer, nn.Linear):
        return inputs
    dims = len(layer.kernel_size)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    reaches = [dilation * (size - 1) for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    if isinstance(layer.padding, str):  # "same" or "valid"
        total_paddings = [reach if layer.padding == "same" else 0 for reach in reaches]
    else:
        total_paddings = [2 * padding for padding in layer.padding]
    # As in torch's "same" padding, an odd total puts the extra element at the end.
    pad_widths = [width for total in total_paddings[::-1] for width in (total // 2, (total + 1) // 2)]
    patches = nn.functional.pad(inputs, pad_widths, mode)
    for reach, stride, dilation in zip(reaches, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(-dims, reach + 1, stride)[..., ::dilation]
    return patches.movedim(-2 * dims - 1, -dims - 1)


def _sample_rows(tensor: Tensor, row_dims: int, max_rows: int, generator: torch.Generator) -> Tensor:
    """Flatten the last `row_dims` dimensions into rows, and sample `max_rows` of them if there are more."""
    leading = tensor.shape[:-row_dims]
    if leading.numel() <= max_rows:
        return tensor.reshape(leading.numel(), -1)
    chosen = tuple(torch.randint(size, (max_rows,), generator=generator).to(tensor.device) for size in leading)
    return tensor[chosen].flatten(1)
