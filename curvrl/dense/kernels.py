"""The compiled forward and backward passes of a network.

The kernels share these arrays:
    plan: one row for each layer, with the columns that are named below.
    activations: one row for each sample, with the inputs and every layer's outputs side by side.
    work: gradients or tangents for one block of samples, in the same columns as `activations`.
    packed: each layer's transposed weight, with its bias as one more row. Rows are padded to a multiple of `LANES`.
    back: each layer's weight as `(outputs, padded inputs)` for the backward pass, and then a row of zeros.
"""

from typing import Any

import numpy as np

from curvrl.dense.jit import compiled, inlined
from curvrl.dense.product import LANES, multiply

TANH, RELU, LINEAR = range(3)
#: The columns of a plan. INPUTS and OUTPUTS are the layer's sizes. FLAT, PACKED and BACK are its offsets in the three
#: layouts of the weights. SOURCE, TARGET and NORMED are the columns of `activations` at which its inputs, outputs and
#: normalised values start (NORMED is 0 without a LayerNorm). ACTIVATION is TANH, RELU or LINEAR.
INPUTS, OUTPUTS, FLAT, PACKED, BACK, SOURCE, TARGET, NORMED, ACTIVATION = range(9)
BLOCK = 144  # rows that go through all the layers together, while they are in the cache
_F = np.float32
_NORM_EPSILON = _F(1e-5)  # torch's default


@compiled
def _padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@compiled
def _weights(layer: Any, packed: Any) -> Any:
    """The layer's view of `packed`, `(inputs + 1, padded outputs)`."""
    rows = layer[INPUTS] + 1
    width = _padded(layer[OUTPUTS])
    return packed[layer[PACKED] : layer[PACKED] + rows * width].reshape(rows, width)


@compiled
def _backward_weights(layer: Any, back: Any) -> Any:
    """The layer's view of `back`, `(outputs, padded inputs)`."""
    rows = layer[OUTPUTS]
    width = _padded(layer[INPUTS])
    return back[layer[BACK] : layer[BACK] + rows * width].reshape(rows, width)


@compiled
def _transpose(source: Any, target: Any, rows: int, columns: int) -> None:
    for first in range(0, rows, LANES):
        for j in range(np.uint64(columns)):
            for i in range(np.uint64(first), np.uint64(min(first + LANES, rows))):
                target[j, i] = source[i, j]


@compiled
def convert_weights(plan: Any, flat: Any, packed: Any, unpacks: bool) -> None:
    """Copy the weights from torch's `flat` layout to the `packed` one, or the other way if `unpacks`."""
    for layer in plan:
        inputs = layer[INPUTS]
        outputs = layer[OUTPUTS]
        packed_layer = _weights(layer, packed)
        end = layer[FLAT] + inputs * outputs
        weight = flat[layer[FLAT] : end].reshape(outputs, inputs)
        bias = flat[end : end + outputs].reshape(outputs, 1)
        bias_columns = len(bias[0])
        if unpacks:
            _transpose(packed_layer, weight, inputs, outputs)
            _transpose(packed_layer[inputs:], bias, bias_columns, outputs)
        else:
            _transpose(weight, packed_layer, outputs, inputs)
            _transpose(bias, packed_layer[inputs:], outputs, bias_columns)


@compiled
def transpose_for_backward(plan: Any, packed: Any, back: Any) -> None:
    """Fill `back` from `packed`."""
    for layer in plan:
        _transpose(_weights(layer, packed), _backward_weights(layer, back), layer[INPUTS], layer[OUTPUTS])


@compiled
def _tanh(x: Any) -> Any:
    """tanh by Lambert's continued fraction at half the argument. The C library's tanh does not vectorise."""
    half = _F(0.5) * (_F(9) if x > 9 else _F(-9) if x < -9 else x)
    square = half * half
    numerator = half * (_F(135135) + square * (_F(17325) + square * (_F(378) + square)))
    denominator = _F(135135) + square * (_F(62370) + square * (_F(3150) + square * _F(28)))
    return _F(2) * numerator * denominator / (numerator * numerator + denominator * denominator)


@inlined
def _norm_statistics(layer: Any, activations: Any) -> Any:
    """Each row's mean, and the gain that gives it unit variance.

    The square roots are taken in a separate loop, so that the processor can overlap them.
    """
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    means = np.empty(len(activations), _F)
    gains = np.empty(len(activations), _F)
    for row in range(np.uint64(len(activations))):
        # The sums are taken relative to the first value, so that a large mean does not cancel the variance.
        first = activations[row, target]
        total = squares = _F(0)
        for j in range(size):
            deviation = activations[row, target + j] - first
            total += deviation
            squares += deviation * deviation
        means[row] = first + total / _F(size)
        gains[row] = (squares - total * total / _F(size)) / _F(size)
    for row in range(np.uint64(len(activations))):
        gains[row] = _F(1) / np.sqrt(gains[row] + _NORM_EPSILON)
    return means, gains


@inlined
def _activate(layer: Any, activations: Any) -> None:
    """Apply the layer's LayerNorm, if any, and its activation in place.

    The normalised values, followed by the row's gain, are saved for the Jacobian products.
    """
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    normed = np.uint64(layer[NORMED])
    is_tanh = layer[ACTIVATION] == TANH
    if normed:
        means, gains = _norm_statistics(layer, activations)
        floor = _F(-np.inf) if is_tanh else _F(0)  # ReLU is applied in the same loop
        for row in range(np.uint64(len(activations))):
            mean = means[row]
            gain = gains[row]
            activations[row, normed + size] = gain
            for j in range(size):
                activations[row, normed + j] = value = (activations[row, target + j] - mean) * gain
                activations[row, target + j] = floor if value < floor else value
    for row in range(np.uint64(len(activations))):
        if is_tanh:
            for j in range(size):
                activations[row, target + j] = _tanh(activations[row, target + j])
        elif not normed:
            for j in range(size):
                activations[row, target + j] = (
                    _F(0) if activations[row, target + j] < 0 else activations[row, target + j]
                )


@inlined
def _apply_activation_jacobian(layer: Any, activations: Any, work: Any) -> None:
    """Multiply the gradients or tangents in `work` by the activation's derivative."""
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    is_tanh = layer[ACTIVATION] == TANH
    for row in range(np.uint64(len(activations))):
        if is_tanh:
            for j in range(size):
                work[row, target + j] *= _F(1) - activations[row, target + j] * activations[row, target + j]
        else:
            for j in range(size):
                work[row, target + j] *= _F(1) if activations[row, target + j] > 0 else _F(0)


@inlined
def _apply_norm_jacobian(layer: Any, activations: Any, work: Any) -> None:
    """Multiply `work` by LayerNorm's Jacobian. It is symmetric, so this serves both `J v` and `Jᵀu`."""
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    normed = np.uint64(layer[NORMED])
    inverse_size = _F(1) / _F(size)
    for row in range(np.uint64(len(activations) if normed else 0)):
        total = dot_with_normed = _F(0)
        for j in range(size):
            total += work[row, target + j]
            dot_with_normed += work[row, target + j] * activations[row, normed + j]
        mean = total * inverse_size
        projection = dot_with_normed * inverse_size
        gain = activations[row, normed + size]
        for j in range(size):
            work[row, target + j] = (work[row, target + j] - mean - projection * activations[row, normed + j]) * gain


@compiled
def _inputs(layer: Any, rows: Any) -> Any:
    return rows[:, layer[SOURCE] : layer[SOURCE] + layer[INPUTS]]


@compiled
def _outputs(layer: Any, rows: Any) -> Any:
    return rows[:, layer[TARGET] : layer[TARGET] + _padded(layer[OUTPUTS])]


@compiled
def _copy_columns(source: Any, source_column: int, target: Any, target_column: int, size: int) -> None:
    for row in range(np.uint64(min(len(source), len(target)))):
        for j in range(np.uint64(size)):
            target[row, np.uint64(target_column) + j] = source[row, np.uint64(source_column) + j]


@inlined
def _forward(plan: Any, packed: Any, activations: Any) -> None:
    for layer in plan:
        weights = _weights(layer, packed)
        multiply(_inputs(layer, activations), weights, weights[layer[INPUTS] :], _outputs(layer, activations))
        if layer[ACTIVATION] != LINEAR:
            _activate(layer, activations)


@inlined
def _backward(plan: Any, back: Any, activations: Any, work: Any, gradient: Any, to_inputs: bool) -> None:
    """Backpropagate the output gradients in `work`, and add to the weights' `gradient` unless that is empty."""
    for depth in range(len(plan) - 1, -1, -1):
        layer = plan[depth]
        if layer[ACTIVATION] != LINEAR:
            _apply_activation_jacobian(layer, activations, work)
            _apply_norm_jacobian(layer, activations, work)
        output_gradients = _outputs(layer, work)
        if len(gradient):
            layer_gradient = _weights(layer, gradient)
            start = np.uint64(layer[TARGET])
            weight_gradient = layer_gradient[: layer[INPUTS]]
            bias_gradient = layer_gradient[layer[INPUTS]]
            multiply(_inputs(layer, activations).T, output_gradients, weight_gradient, weight_gradient)
            for row in range(np.uint64(len(work))):
                for j in range(np.uint64(len(bias_gradient))):
                    bias_gradient[j] += work[row, start + j]
        if depth or to_inputs:
            weights = _backward_weights(layer, back)
            zeros = back[len(back) - weights.shape[1] :].reshape(1, weights.shape[1])
            input_gradients = work[:, layer[SOURCE] : layer[SOURCE] + weights.shape[1]]
            multiply(output_gradients[:, : layer[OUTPUTS]], weights, zeros, input_gradients)


@compiled
def forward(plan: Any, packed: Any, inputs: Any, activations: Any, outputs: Any) -> None:
    """Write the `outputs` for `inputs`. If `activations` has fewer rows than `inputs`, each block reuses them."""
    first = plan[0]
    last = plan[-1]
    for start in range(0, len(inputs), BLOCK):
        first_row = start if len(activations) >= len(inputs) else 0
        rows = activations[first_row : first_row + min(BLOCK, len(inputs) - start)]
        _copy_columns(inputs[start:], first[SOURCE], rows, first[SOURCE], first[INPUTS])
        _forward(plan, packed, rows)
        _copy_columns(rows, last[TARGET], outputs[start:], first[SOURCE], last[OUTPUTS])


@compiled
def vector_jacobian(
    plan: Any, back: Any, activations: Any, work: Any, output_gradient: Any, weight_gradient: Any, input_gradient: Any
) -> None:
    """`Jᵀu`: write the packed `weight_gradient`, and `input_gradient`. An empty array is skipped."""
    weight_gradient[:] = 0
    first = plan[0]
    last = plan[-1]
    for start in range(0, len(activations), BLOCK):
        rows = activations[start : start + BLOCK]
        _copy_columns(output_gradient[start:], first[SOURCE], work, last[TARGET], last[OUTPUTS])
        _backward(plan, back, rows, work[: len(rows)], weight_gradient, len(input_gradient) > 0)
        _copy_columns(work, first[SOURCE], input_gradient[start:], first[SOURCE], first[INPUTS])


@compiled
def jacobian_vector(plan: Any, packed: Any, weight_tangent: Any, activations: Any, work: Any, outputs: Any) -> None:
    """`J v`: write the directional derivative of the outputs along the packed `weight_tangent`."""
    for start in range(0, len(activations), BLOCK):
        rows = activations[start : start + BLOCK]
        tangents = work[: len(rows)]
        for layer in plan:
            layer_tangent = _weights(layer, weight_tangent)
            output_tangents = _outputs(layer, tangents)
            multiply(_inputs(layer, rows), layer_tangent, layer_tangent[layer[INPUTS] :], output_tangents)
            if layer[SOURCE]:
                multiply(_inputs(layer, tangents), _weights(layer, packed), output_tangents, output_tangents)
            if layer[ACTIVATION] != LINEAR:
                _apply_norm_jacobian(layer, rows, tangents)
                _apply_activation_jacobian(layer, rows, tangents)
        _copy_columns(tangents, plan[-1, TARGET], outputs[start:], plan[0, SOURCE], plan[-1, OUTPUTS])
