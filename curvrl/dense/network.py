"""A network's shape, and its passes with any flat values of its weights."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from curvrl.dense import kernels
from curvrl.dense.product import LANES

_ACTIVATIONS = {nn.Tanh: kernels.TANH, nn.ReLU: kernels.RELU}
_NOTHING = np.zeros(0, np.float32)


class Dense:
    """Weights are flat and in torch's order, and all arrays are float32. Use one from one thread at a time."""

    def __init__(self, layers: Sequence[tuple[int, int, bool, int]]) -> None:
        """Each layer has its inputs, its outputs, whether a LayerNorm follows, and its activation."""
        rows = []
        flat = 0
        packed = 0
        back = 0
        source = 0
        column = _padded(layers[0][0])
        for inputs, outputs, is_normed, activation in layers:
            normed = is_normed * (column + _padded(outputs))
            rows.append((inputs, outputs, flat, packed, back, source, column, normed, activation))
            flat = flat + (inputs + 1) * outputs
            packed = packed + (inputs + 1) * _padded(outputs)
            back = back + outputs * _padded(inputs)
            source = column
            column += _padded(outputs) + is_normed * _padded(outputs + 1)
        self.plan = np.array(rows)
        self.size = flat
        self.outputs = layers[-1][1]
        # Rows that lie an even number of cache lines apart would crowd into a few of the cache's sets.
        self.width = column + LANES * (column // LANES % 2 == 0)
        self.packed_size = packed
        self.back_size = back + self.width  # which ends with a row of zeros
        self.kept, self.work = _zeros(kernels.BLOCK, self.width), _zeros(kernels.BLOCK, self.width)
        self._packed = _zeros(packed)
        self._gradient = _zeros(packed)

    @staticmethod
    def recognise(modules: Sequence[nn.Module]) -> "Dense | None":
        """None unless they are linear layers on the CPU, with tanh or ReLU between, after any plain LayerNorm."""
        starts = [place for place, module in enumerate(modules) if type(module) is nn.Linear]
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
            is_plain = linear.bias is not None and linear.weight.is_cpu and linear.weight.dtype == torch.float32
            if not is_plain or len(activations) > 1 or activations[0] is None or len(rest) == is_normed == 1:
                return None
            layers.append((linear.in_features, linear.out_features, is_normed, activations[0]))
        return Dense(layers)

    def __call__(self, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(inputs), self.outputs), np.float32)
        kernels.forward(self.plan, self.pack(weights), self.checked(inputs), self.kept, outputs)
        return outputs

    def pack(self, flat: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        if flat.shape != (self.size,):  # compiled loops check no bounds
            raise ValueError(f"The network has {self.size} weights, not {flat.shape}.")
        packed = self._packed if into is None else into
        kernels.exchange(self.plan, np.ascontiguousarray(flat, np.float32), packed, False)
        return packed

    def gradient(self) -> np.ndarray:
        self._gradient.fill(0)
        return self._gradient

    def checked(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.shape[1:] != (self.plan[0, kernels.INPUTS],):
            raise ValueError(f"The network takes {self.plan[0, kernels.INPUTS]} inputs, not {inputs.shape[1:]}.")
        return np.ascontiguousarray(inputs, np.float32)


class Pass:
    """A forward pass that is kept, for products with its Jacobian."""

    def __init__(self, network: Dense, weights: np.ndarray, inputs: np.ndarray) -> None:
        self._network, self._packed = network, network.pack(weights, _zeros(network.packed_size))
        self._kept = _aligned(len(inputs) * network.width).reshape(len(inputs), -1)
        self.outputs = np.empty((len(inputs), network.outputs), np.float32)
        kernels.forward(network.plan, self._packed, network.checked(inputs), self._kept, self.outputs)

    def push(self, changes: np.ndarray) -> np.ndarray:
        """`J v`, for changes of the weights."""
        network = self._network
        moved = np.empty_like(self.outputs)
        kernels.push(network.plan, self._packed, network.pack(changes), self._kept, network.work, moved)
        return moved

    def pull(self, output_gradient: np.ndarray, of_weights: np.ndarray | None, of_inputs: np.ndarray | None) -> None:
        """`Jᵀu`: write the flat gradient of the weights, and that of the inputs, into the arrays that are given."""
        network = self._network
        output_gradient = np.ascontiguousarray(output_gradient, np.float32).reshape(self.outputs.shape)
        packed = _NOTHING if of_weights is None else network.gradient()
        of_inputs = _NOTHING.reshape(0, 0) if of_inputs is None else of_inputs
        kernels.pull(network.plan, self._back, self._kept, network.work, output_gradient, packed, of_inputs)
        if of_weights is not None:
            kernels.exchange(network.plan, of_weights, packed, True)

    @functools.cached_property
    def _back(self) -> np.ndarray:
        back = _zeros(self._network.back_size)
        kernels.turn(self._network.plan, self._packed, back)
        return back


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


def _aligned(size: int) -> np.ndarray:
    """It starts at a cache line, since a vector that straddles two costs double."""
    room = np.empty(size + LANES, np.float32)
    start = -room.ctypes.data // room.itemsize % LANES
    return room[start : start + size]


def _zeros(*shape: int) -> np.ndarray:
    zeros = _aligned(math.prod(shape))
    zeros.fill(0)
    return zeros.reshape(shape)
