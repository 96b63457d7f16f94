"""The compiled passes through a network.

`plan` has a row for each layer. `kept` has a row for each sample, with every layer's outputs side by side, and `work`
has the same columns for a block of rows. `packed` has each layer's transposed weight, and its bias as one more row.
"""

from typing import Any

import numpy as np

from curvrl.dense.product import LANES, compiled, multiply

TANH, RELU, LINEAR = range(3)
#: The columns of a plan: sizes; places in the flat and the packed weights; columns of `kept`; and what follows.
INPUTS, OUTPUTS, FLAT, PACKED, BACK, SOURCE, TARGET, NORMED, ACTIVATION = range(9)
BLOCK = 132  # rows that go through all the layers together, while they are in the cache
_F = np.float32
_NORM_EPSILON = _F(1e-5)  # torch's


@compiled
def _padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@compiled
def _weights(layer: Any, packed: Any) -> Any:
    rows = layer[INPUTS] + 1
    width = _padded(layer[OUTPUTS])
    return packed[layer[PACKED] : layer[PACKED] + rows * width].reshape(rows, width)


@compiled
def _turned(layer: Any, back: Any) -> Any:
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
def exchange(plan: Any, flat: Any, packed: Any, unpacks: bool) -> None:
    """Between torch's order of the weights and ours."""
    for layer in plan:
        inputs = layer[INPUTS]
        outputs = layer[OUTPUTS]
        ours = _weights(layer, packed)
        end = layer[FLAT] + inputs * outputs
        weight = flat[layer[FLAT] : end].reshape(outputs, inputs)
        bias = flat[end : end + outputs].reshape(outputs, 1)
        one = len(bias[0])
        if unpacks:
            _transpose(ours, weight, inputs, outputs)
            _transpose(ours[inputs:], bias, one, outputs)
        else:
            _transpose(weight, ours, outputs, inputs)
            _transpose(bias, ours[inputs:], outputs, one)


@compiled
def turn(plan: Any, packed: Any, back: Any) -> None:
    """The weights as the backward pass reads them."""
    for layer in plan:
        _transpose(_weights(layer, packed), _turned(layer, back), layer[INPUTS], layer[OUTPUTS])


@compiled
def _tanh(x: Any) -> Any:
    """From Lambert's continued fraction at half the argument. The C library's does not vectorise."""
    half = _F(0.5) * (_F(9) if x > 9 else _F(-9) if x < -9 else x)
    square = half * half
    above = half * (_F(135135) + square * (_F(17325) + square * (_F(378) + square)))
    below = _F(135135) + square * (_F(62370) + square * (_F(3150) + square * _F(28)))
    return _F(2) * above * below / (above * above + below * below)


@compiled
def _norm_statistics(layer: Any, kept: Any) -> Any:
    """Each row's mean, and the gain that gives it unit variance. All rows come first, so that their roots overlap."""
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    means = np.empty(len(kept), _F)
    gains = np.empty(len(kept), _F)
    for row in range(np.uint64(len(kept))):
        first = kept[row, target]  # the sums are taken about it, so that a large mean does not cancel the variance
        total = squares = _F(0)
        for j in range(size):
            deviation = kept[row, target + j] - first
            total += deviation
            squares += deviation * deviation
        means[row] = first + total / _F(size)
        gains[row] = (squares - total * total / _F(size)) / _F(size)
    for row in range(np.uint64(len(kept))):
        gains[row] = _F(1) / np.sqrt(gains[row] + _NORM_EPSILON)
    return means, gains


@compiled
def _activate(layer: Any, kept: Any) -> None:
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    normed = np.uint64(layer[NORMED])
    is_tanh = layer[ACTIVATION] == TANH
    if normed:
        means, gains = _norm_statistics(layer, kept)
        floor = _F(-np.inf) if is_tanh else _F(0)  # ReLU goes along in the same pass
        for row in range(np.uint64(len(kept))):
            mean = means[row]
            gain = gains[row]
            kept[row, normed + size] = gain
            for j in range(size):
                kept[row, normed + j] = value = (kept[row, target + j] - mean) * gain
                kept[row, target + j] = floor if value < floor else value
    for row in range(np.uint64(len(kept))):
        if is_tanh:
            for j in range(size):
                kept[row, target + j] = _tanh(kept[row, target + j])
        elif not normed:
            for j in range(size):
                kept[row, target + j] = _F(0) if kept[row, target + j] < 0 else kept[row, target + j]


@compiled
def _through_activation(layer: Any, kept: Any, work: Any) -> None:
    """Multiply the changes in `work` by the activation's slopes."""
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    is_tanh = layer[ACTIVATION] == TANH
    for row in range(np.uint64(len(kept))):
        if is_tanh:
            for j in range(size):
                work[row, target + j] *= _F(1) - kept[row, target + j] * kept[row, target + j]
        else:
            for j in range(size):
                work[row, target + j] *= _F(1) if kept[row, target + j] > 0 else _F(0)


@compiled
def _through_norm(layer: Any, kept: Any, work: Any) -> None:
    """LayerNorm's Jacobian is symmetric, so this serves both ways."""
    size = np.uint64(layer[OUTPUTS])
    target = np.uint64(layer[TARGET])
    normed = np.uint64(layer[NORMED])
    share = _F(1) / _F(size)
    for row in range(np.uint64(len(kept) if normed else 0)):
        total = along = _F(0)
        for j in range(size):
            total += work[row, target + j]
            along += work[row, target + j] * kept[row, normed + j]
        mean = total * share
        slant = along * share
        gain = kept[row, normed + size]
        for j in range(size):
            work[row, target + j] = (work[row, target + j] - mean - slant * kept[row, normed + j]) * gain


@compiled
def _inputs(layer: Any, rows: Any) -> Any:
    return rows[:, layer[SOURCE] : layer[SOURCE] + layer[INPUTS]]


@compiled
def _outputs(layer: Any, rows: Any) -> Any:
    return rows[:, layer[TARGET] : layer[TARGET] + _padded(layer[OUTPUTS])]


@compiled
def _copy(source: Any, start: int, target: Any, place: int, size: int) -> None:
    for row in range(np.uint64(min(len(source), len(target)))):
        for j in range(np.uint64(size)):
            target[row, np.uint64(place) + j] = source[row, np.uint64(start) + j]


@compiled
def _forward(plan: Any, packed: Any, kept: Any) -> None:
    for layer in plan:
        weights = _weights(layer, packed)
        multiply(_inputs(layer, kept), weights, weights[layer[INPUTS] :], _outputs(layer, kept))
        if layer[ACTIVATION] != LINEAR:
            _activate(layer, kept)


@compiled
def _backward(plan: Any, back: Any, kept: Any, work: Any, gradient: Any, to_inputs: bool) -> None:
    """Backpropagate the output gradients in `work`, and add to the weights' `gradient` unless that is empty."""
    for depth in range(len(plan) - 1, -1, -1):
        layer = plan[depth]
        if layer[ACTIVATION] != LINEAR:
            _through_activation(layer, kept, work)
            _through_norm(layer, kept, work)
        slopes = _outputs(layer, work)
        if len(gradient):
            sums = _weights(layer, gradient)
            start = np.uint64(layer[TARGET])
            of_weight = sums[: layer[INPUTS]]
            of_bias = sums[layer[INPUTS]]
            multiply(_inputs(layer, kept).T, slopes, of_weight, of_weight)
            for row in range(np.uint64(len(work))):
                for j in range(np.uint64(len(of_bias))):
                    of_bias[j] += work[row, start + j]
        if depth or to_inputs:
            turned = _turned(layer, back)
            zeros = back[len(back) - turned.shape[1] :].reshape(1, turned.shape[1])
            below = work[:, layer[SOURCE] : layer[SOURCE] + turned.shape[1]]
            multiply(slopes[:, : layer[OUTPUTS]], turned, zeros, below)


@compiled
def forward(plan: Any, packed: Any, inputs: Any, kept: Any, outputs: Any) -> None:
    """With fewer rows in `kept` than there are inputs, it serves each block in turn."""
    first = plan[0]
    last = plan[-1]
    for start in range(0, len(inputs), BLOCK):
        place = start if len(kept) >= len(inputs) else 0
        rows = kept[place : place + min(BLOCK, len(inputs) - start)]
        _copy(inputs[start:], first[SOURCE], rows, first[SOURCE], first[INPUTS])
        _forward(plan, packed, rows)
        _copy(rows, last[TARGET], outputs[start:], first[SOURCE], last[OUTPUTS])


@compiled
def pull(plan: Any, back: Any, kept: Any, work: Any, slopes: Any, gradient: Any, at_inputs: Any) -> None:
    """`Jᵀu`, for the weights into `gradient` and for the inputs into `at_inputs`. An empty one is skipped."""
    first = plan[0]
    last = plan[-1]
    for start in range(0, len(kept), BLOCK):
        rows = kept[start : start + BLOCK]
        _copy(slopes[start:], first[SOURCE], work, last[TARGET], last[OUTPUTS])
        _backward(plan, back, rows, work[: len(rows)], gradient, len(at_inputs) > 0)
        _copy(work, first[SOURCE], at_inputs[start:], first[SOURCE], first[INPUTS])


@compiled
def push(plan: Any, packed: Any, changes: Any, kept: Any, work: Any, outputs: Any) -> None:
    """`J v`: how the outputs move with packed `changes` of the weights."""
    for start in range(0, len(kept), BLOCK):
        rows = kept[start : start + BLOCK]
        moved = work[: len(rows)]
        for layer in plan:
            own = _weights(layer, changes)
            out = _outputs(layer, moved)
            multiply(_inputs(layer, rows), own, own[layer[INPUTS] :], out)
            if layer[SOURCE]:
                multiply(_inputs(layer, moved), _weights(layer, packed), out, out)
            if layer[ACTIVATION] != LINEAR:
                _through_norm(layer, rows, moved)
                _through_activation(layer, rows, moved)
        _copy(moved, plan[-1, TARGET], outputs[start:], plan[0, SOURCE], plan[-1, OUTPUTS])
