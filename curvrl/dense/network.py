"""A network's memory layout, and its forward pass and Jacobian products at any flat weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from curvrl.dense import jit, kernels, threads
from curvrl.dense.product import LANES

_ACTIVATIONS = {nn.Tanh: kernels.TANH, nn.ReLU: kernels.RELU}
_EMPTY = np.zeros(0, np.float32)


class Scratch(NamedTuple):
    """The arrays that the kernels write to while they work on one part of a batch."""

    activations: np.ndarray
    work: np.ndarray
    gradient: np.ndarray


class Dense:
    """The layout and scratch arrays of a fully connected network. The weights are passed to each call.

    Weights are flat and in torch's order, and all arrays are float32. An instance is not thread-safe.
    """

    def __init__(self, layers: Sequence[tuple[int, int, bool, int]]) -> None:
        """Each layer is `(in_features, out_features, whether a LayerNorm follows, activation)`."""
        rows = []
        flat_offset = 0
        packed_offset = 0
        back_offset = 0
        source = 0
        column = _padded(layers[0][0])
        for inputs, outputs, is_normed, activation in layers:
            normed = is_normed * (column + _padded(outputs))
            rows.append((inputs, outputs, flat_offset, packed_offset, back_offset, source, column, normed, activation))
            flat_offset = flat_offset + (inputs + 1) * outputs
            packed_offset = packed_offset + (inputs + 1) * _padded(outputs)
            back_offset = back_offset + outputs * _padded(inputs)
            source = column
            column += _padded(outputs) + is_normed * _padded(outputs + 1)
        self.plan = np.array(rows)
        self.size = flat_offset
        self.outputs = layers[-1][1]
        # Rows that lie an even number of cache lines apart would crowd into a few of the cache's sets.
        self.width = column + LANES * (column // LANES % 2 == 0)
        self.packed_size = packed_offset
        self.back_size = back_offset + self.width  # the array ends with a row of zeros
        self._packed = _zeros(packed_offset)
        self._scratches = [
            Scratch(_zeros(kernels.BLOCK, self.width), _zeros(kernels.BLOCK, self.width), _zeros(packed_offset))
            for _ in range(2)
        ]

    @staticmethod
    def recognise(modules: Sequence[nn.Module]) -> "Dense | None":
        """The `Dense` form of `modules`, or None if the kernels do not support them or are turned off.

        They must be float32 linear layers on the CPU, with tanh or ReLU between them, after an optional LayerNorm
        without weights.
        """
        if not jit.IS_ENABLED:
            return None
        starts = [index for index, module in enumerate(modules) if type(module) is nn.Linear]
        if not starts or starts[0] or starts[-1] != len(modules) - 1:
            return None
        layers = []
        for start, end in itertools.pairwise([*starts, len(modules)]):
            linear, *rest = modules[start:end]
            assert isinstance(linear, nn.Linear)
            is_normed = bool(rest) and repr(rest[0]) == repr(
                nn.LayerNorm(linear.out_features, elementwise_affine=False)
            )
            activations = [_ACTIVATIONS.get(type(module)) for module in rest[is_normed:]] or [kernels.LINEAR]
            is_supported = linear.bias is not None and linear.weight.is_cpu and linear.weight.dtype == torch.float32
            if not is_supported or len(activations) > 1 or activations[0] is None or len(rest) == is_normed == 1:
                return None
            layers.append((linear.in_features, linear.out_features, is_normed, activations[0]))
        return Dense(layers)

    def __call__(self, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """From `(batch, inputs)` to `(batch, outputs)`, keeping nothing for a backward pass."""
        outputs = np.empty((len(inputs), self.outputs), np.float32)
        inputs = self.checked_inputs(inputs)
        forward = functools.partial(kernels.forward, self.plan, self.pack(weights))
        self.run(len(inputs), lambda rows, scratch: forward(inputs[rows], scratch.activations, outputs[rows]))
        return outputs

    def forward_pass(self, weights: np.ndarray, inputs: np.ndarray) -> "Pass":
        """As a call, but the activations are kept for products with the Jacobian."""
        return Pass(self, weights, inputs)

    def run(self, n_rows: int, kernel: Callable[[slice, Scratch], None]) -> list[Scratch]:
        """Call `kernel` on all rows of a batch, in two parts if it is large. Returns the scratch of each part."""
        parts = [slice(None)]
        if n_rows > 1 and n_rows * self.size >= threads.LEAST_DIVIDED_WORK:
            cut = int(threads.FIRST_SHARE * n_rows)
            parts = [slice(cut), slice(cut, None)]
        scratches = self._scratches[: len(parts)]
        threads.run_parts([functools.partial(kernel, *pair) for pair in zip(parts, scratches, strict=True)])
        return scratches

    def pack(self, flat: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        """Convert flat weights to the kernels' layout, in `into` or else in a scratch array that is reused."""
        if flat.shape != (self.size,):  # compiled loops check no bounds
            raise ValueError(f"The network has {self.size} weights, not {flat.shape}.")
        packed = self._packed if into is None else into
        kernels.convert_weights(self.plan, np.ascontiguousarray(flat, np.float32), packed, False)
        return packed

    def checked_inputs(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.shape[1:] != (self.plan[0, kernels.INPUTS],):
            raise ValueError(f"The network takes {self.plan[0, kernels.INPUTS]} inputs, not {inputs.shape[1:]}.")
        return np.ascontiguousarray(inputs, np.float32)


class Pass:
    """A forward pass that keeps its activations, for products with its Jacobian."""

    def __init__(self, network: Dense, weights: np.ndarray, inputs: np.ndarray) -> None:
        self._network = network
        self._packed = network.pack(weights, _zeros(network.packed_size))
        self._activations = _aligned(len(inputs) * network.width).reshape(len(inputs), -1)
        self.outputs = np.empty((len(inputs), network.outputs), np.float32)
        inputs = network.checked_inputs(inputs)
        forward = functools.partial(kernels.forward, network.plan, self._packed)
        network.run(len(inputs), lambda rows, _: forward(inputs[rows], self._activations[rows], self.outputs[rows]))

    def jvp(self, weight_tangent: np.ndarray) -> np.ndarray:
        """The Jacobian-vector product `J v`, `(batch, outputs)`, for a flat tangent of the weights."""
        network = self._network
        output_tangent = np.empty_like(self.outputs)
        packed_tangent = network.pack(weight_tangent)

        def multiply(rows: slice, scratch: Scratch) -> None:
            kernels.jacobian_vector(
                network.plan, self._packed, packed_tangent, self._activations[rows], scratch.work, output_tangent[rows]
            )

        network.run(len(output_tangent), multiply)
        return output_tangent

    def vjp(
        self, output_gradient: np.ndarray, weight_gradient: np.ndarray | None, input_gradient: np.ndarray | None
    ) -> None:
        """The vector-Jacobian product `Jᵀu`, for an `output_gradient` of `(batch, outputs)`.

        It is written to the flat `weight_gradient` and to the `(batch, inputs)` `input_gradient`. None skips one.
        """
        network = self._network
        output_gradient = np.ascontiguousarray(output_gradient, np.float32).reshape(self.outputs.shape)
        input_gradient = _EMPTY.reshape(0, 0) if input_gradient is None else input_gradient
        back = self._back

        def multiply(rows: slice, scratch: Scratch) -> None:
            packed = _EMPTY if weight_gradient is None else scratch.gradient
            activations = self._activations[rows]
            kernels.vector_jacobian(
                network.plan, back, activations, scratch.work, output_gradient[rows], packed, input_gradient[rows]
            )

        first, *others = network.run(len(output_gradient), multiply)
        if weight_gradient is not None:
            for other in others:
                np.add(first.gradient, other.gradient, out=first.gradient)
            kernels.convert_weights(network.plan, weight_gradient, first.gradient, True)

    @functools.cached_property
    def _back(self) -> np.ndarray:
        back = _zeros(self._network.back_size)
        kernels.transpose_for_backward(self._network.plan, self._packed, back)
        return back


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


def _aligned(size: int) -> np.ndarray:
    """An uninitialised array that starts at a cache line: a vector that straddles two lines costs double."""
    oversized = np.empty(size + LANES, np.float32)
    start = -oversized.ctypes.data // oversized.itemsize % LANES
    return oversized[start : start + size]


def _zeros(*shape: int) -> np.ndarray:
    zeros = _aligned(math.prod(shape))
    zeros.fill(0)
    return zeros.reshape(shape)
