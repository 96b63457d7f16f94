"""`Jᵀ H J` for a plain multilayer perceptron, from cached activations and with no autograd graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.curvature.base import Curvature, OutputHessian, SplittableCurvature, Tensors
from curvrl.curvature.factors import Factors, LayerFactors, probes
from curvrl.curvature.layout import Layout

_THIN = 8  # a product with fewer columns is several times as fast when it is transposed


def _tanh_(values: Tensor) -> Tensor:
    """On AMD's processors torch's takes ten times as long as NumPy's."""
    if values.requires_grad or not values.is_cpu or values.dtype != torch.float32:
        return values.tanh_()
    shared = values.numpy()
    np.tanh(shared, out=shared)
    return values


# Each activation in place, and the product of a change with its slope, given the activation's result.
_ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    nn.Tanh: (_tanh_, torch.ops.aten.tanh_backward.default),
    nn.ReLU: (torch.relu_, lambda change, result: torch.ops.aten.threshold_backward.default(change, result, 0)),
}


@dataclass(frozen=True)
class MLP:
    """Linear layers with one kind of activation between them, computing with any values of their weights.

    The values come as a tensor for each parameter of `layout`. The outputs are the last layer's,
    followed by the `free` parameters (a Gaussian policy's log std), which pass through as they are.
    """

    layout: Layout
    activation: type
    layers: Sequence[tuple[int, int]]  # the positions of each weight and bias in the layout
    free: Sequence[int]

    @staticmethod
    def recognise(model: nn.Module, modules: Sequence[nn.Module], free: Iterable[Tensor] = ()) -> "MLP | None":
        """The MLP that `modules` of `model` form, or None where they are anything else or partly frozen."""
        linears = [module for module in modules[::2] if type(module) is nn.Linear]
        kinds: set[type] = {type(module) for module in modules[1::2]} or {nn.Tanh}
        if 2 * len(linears) - 1 != len(modules) or len(kinds) > 1 or not kinds <= _ACTIVATIONS.keys():
            return None
        if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
            return None
        free = list(free)
        parameters = [*free, *(tensor for linear in linears for tensor in (linear.weight, linear.bias))]
        layout = Layout(model, parameters)
        if len(layout.parameters) != len(parameters) or not all(p.requires_grad for p in parameters):
            return None
        layers = [(layout.position(linear.weight), layout.position(linear.bias)) for linear in linears]
        return MLP(layout, kinds.pop(), layers, [layout.position(parameter) for parameter in free])

    def forward(self, values: Sequence[Tensor], inputs: Tensor) -> tuple[list[Tensor], Tensors]:
        """What went into each layer, and the outputs."""
        activate, _ = _ACTIVATIONS[self.activation]
        layer_inputs: list[Tensor] = []
        for weight, bias in self.layers:
            layer_inputs.append(activate(inputs) if layer_inputs else inputs)
            inputs = torch.addmm(values[bias], layer_inputs[-1], values[weight].T)
        return layer_inputs, (inputs, *(values[position] for position in self.free))

    def push(self, values: Sequence[Tensor], layer_inputs: Sequence[Tensor], changes: Tensors) -> Tensors:
        """`J v`: how the outputs move with `changes` of the parameters."""
        _, through_activation = _ACTIVATIONS[self.activation]
        moved = None
        for (weight, bias), inputs in zip(self.layers, layer_inputs, strict=True):
            own = torch.addmm(changes[bias], inputs, changes[weight].T)
            moved = own if moved is None else own.addmm_(through_activation(moved, inputs), values[weight].T)
        assert moved is not None
        return (moved, *(changes[position] for position in self.free))

    def pull(self, values: Sequence[Tensor], layer_inputs: Sequence[Tensor], slopes: Tensors) -> list[Tensor]:
        """`Jᵀu`: the gradient for each parameter, given `slopes` with respect to the outputs."""
        gradients = dict(zip(self.free, slopes[1:], strict=True))
        for depth, slope in self.layer_slopes(values, layer_inputs, slopes[0]):
            weight, bias = self.layers[depth]
            inputs = layer_inputs[depth]
            is_thin = inputs.shape[1] < _THIN <= slope.shape[1]
            gradients[weight] = (inputs.T @ slope).T.contiguous() if is_thin else slope.T @ inputs
            gradients[bias] = slope.sum(0)
        return [gradients[position] for position in range(len(values))]

    def layer_slopes(
        self, values: Sequence[Tensor], layer_inputs: Sequence[Tensor], slope: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """Each layer's depth and the slope at what came out of it, from the last layer's `slope` down."""
        _, through_activation = _ACTIVATIONS[self.activation]
        for depth in reversed(range(len(self.layers))):
            yield depth, slope
            if depth > 0:
                slope = through_activation(slope @ values[self.layers[depth][0]], layer_inputs[depth])


class MLPGaussNewton(SplittableCurvature):
    """The Gauss-Newton matrix of an MLP on `inputs`; `hessian` gives `H` at the MLP's outputs."""

    def __init__(self, mlp: MLP, inputs: Tensor, hessian: Callable[[Tensors], OutputHessian], params: Tensor) -> None:
        super().__init__(params, len(inputs), mlp.layout.blocks)
        self._mlp = mlp
        self._inputs = inputs
        self._hessian_at = hessian
        self._values = mlp.layout.split(params)

    @property
    def outputs(self) -> Tensors:
        return self._forward[1]

    def pull(self, slopes: Tensors) -> Tensor:
        """The flat gradient of a function with these `slopes` with respect to the outputs."""
        gradients = self._mlp.pull(self._values, self._forward[0], slopes)
        return torch.cat([gradient.reshape(-1) for gradient in gradients])

    def __call__(self, vector: Tensor) -> Tensor:
        moved = self._mlp.push(self._values, self._forward[0], self._mlp.layout.split(vector))
        return self.pull(self._hessian(moved))

    def at(self, params: Tensor) -> "MLPGaussNewton":
        return MLPGaussNewton(self._mlp, self._inputs, self._hessian_at, params)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        if samples < self.n_samples:
            return self._of_samples(self._some_samples(samples, generator)).factors(samples, generator)
        mlp, places, inputs = self._mlp, self._mlp.layout.places, self._forward[0]
        drawn = list(probes(self._hessian, self.outputs, samples // self.n_samples, generator))
        slopes = [dict(mlp.layer_slopes(self._values, inputs, probe[0])) for probe in drawn]
        layers = [
            LayerFactors.of_rows(places[weight], places[bias], inputs[depth], torch.cat([own[depth] for own in slopes]))
            for depth, (weight, bias) in enumerate(mlp.layers)
        ]
        diagonals = [
            (places[position], torch.stack([probe[index].flatten() for probe in drawn]).square().sum(0))
            for index, position in enumerate(mlp.free, 1)
        ]
        return Factors(layers, diagonals)

    def _of_samples(self, indices: Tensor) -> Curvature:
        return MLPGaussNewton(self._mlp, self._inputs[indices], self._hessian_at, self.params)

    @cached_property
    def _forward(self) -> tuple[list[Tensor], Tensors]:
        return self._mlp.forward(self._values, self._inputs)

    @cached_property
    def _hessian(self) -> OutputHessian:
        return self._hessian_at(self.outputs)
