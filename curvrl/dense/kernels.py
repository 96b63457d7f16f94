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
_NEGLIGIBLE = _F(1e-25)


@compiled
def _padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@compiled
def _weights(layer: Any, packed: Any) -> Any:
    rows, width = layer[INPUTS] + 1, _padded(layer[OUTPUTS])
    return packed[layer[PACKED] : layer[PACKED] + rows * width].reshape(rows, width)


@compiled
def _turned(layer: Any, back: Any) -> Any:
    rows, width = layer[OUTPUTS], _padded(layer[INPUTS])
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
        inputs, outputs, ours = layer[INPUTS], layer[OUTPUTS], _weights(layer, packed)
        end = layer[FLAT] + inputs * outputs
        weight, bias = flat[layer[FLAT] : end].reshape(outputs, inputs), flat[end : end + outputs].reshape(outputs, 1)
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
def _activate(layer: Any, kept: Any) -> None:
    size, target, normed = np.uint64(layer[OUTPUTS]), np.uint64(layer[TARGET]), np.uint64(layer[NORMED])
    share, is_tanh = _F(1) / _F(size), layer[ACTIVATION] == TANH
    for row in range(np.uint64(len(kept))):
        if normed:
            total = squares = _F(0)
            for j in range(size):
                total += kept[row, target + j]
            mean = total * share
            for j in range(size):
                squares += (kept[row, target + j] - mean) * (kept[row, target + j] - mean)
            kept[row, normed + size] = gain = _F(1) / np.sqrt(squares * share + _NORM_EPSILON)
            for j in range(size):
                kept[row, normed + j] = kept[row, target + j] = (kept[row, target + j] - mean) * gain
        if is_tanh:
            for j in range(size):
                kept[row, target + j] = _tanh(kept[row, target + j])
        else:
            for j in range(size):
                kept[row, target + j] = _F(0) if kept[row, target + j] < 0 else kept[row, target + j]


@compiled
def _through_activation(layer: Any, kept: Any, work: Any) -> None:
    """Multiply the changes in `work` by the activation's slopes."""
    size, target, is_tanh = np.uint64(layer[OUTPUTS]), np.uint64(layer[TARGET]), layer[ACTIVATION] == TANH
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
    size, target, normed = np.uint64(layer[OUTPUTS]), np.uint64(layer[TARGET]), np.uint64(layer[NORMED])
    share = _F(1) / _F(size)
    for row in range(np.uint64(len(kept) if normed else 0)):
        total = along = _F(0)
        for j in range(size):
            total += work[row, target + j]
            along += work[row, target + j] * kept[row, normed + j]
        mean, slant, gain = total * share, along * share, kept[row, normed + size]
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
def _backward(plan: Any, back: Any, kept: Any, work: Any, gradient: Any) -> None:
    """From the slopes at the outputs in `work`. Adds to `gradient`; if that is empty, goes on to the inputs."""
    for depth in range(len(plan) - 1, -1, -1):
        layer = plan[depth]
        if layer[ACTIVATION] != LINEAR:
            _through_activation(layer, kept, work)
            _through_norm(layer, kept, work)
        slopes = _outputs(layer, work)
        if len(gradient):
            sums, start = _weights(layer, gradient), np.uint64(layer[TARGET])
            of_weight, of_bias = sums[: layer[INPUTS]], sums[layer[INPUTS]]
            multiply(_inputs(layer, kept).T, slopes, of_weight, of_weight)
            for row in range(np.uint64(len(work))):
                for j in range(np.uint64(len(of_bias))):
                    of_bias[j] += work[row, start + j]
        if depth or not len(gradient):
            turned = _turned(layer, back)
            zeros = back[len(back) - turned.shape[1] :].reshape(1, turned.shape[1])
            below = work[:, layer[SOURCE] : layer[SOURCE] + turned.shape[1]]
            multiply(slopes[:, : layer[OUTPUTS]], turned, zeros, below)


@compiled
def forward(plan: Any, packed: Any, inputs: Any, kept: Any, outputs: Any) -> None:
    """With fewer rows in `kept` than there are inputs, it serves each block in turn."""
    first, last = plan[0], plan[-1]
    for start in range(0, len(inputs), BLOCK):
        place = start if len(kept) >= len(inputs) else 0
        rows = kept[place : place + min(BLOCK, len(inputs) - start)]
        _copy(inputs[start:], first[SOURCE], rows, first[SOURCE], first[INPUTS])
        _forward(plan, packed, rows)
        _copy(rows, last[TARGET], outputs[start:], first[SOURCE], last[OUTPUTS])


@compiled
def pull(plan: Any, back: Any, kept: Any, work: Any, slopes: Any, gradient: Any, at_inputs: Any) -> None:
    """`Jᵀu`, for the weights into `gradient` or, if that is empty, for the inputs."""
    first, last = plan[0], plan[-1]
    for start in range(0, len(kept), BLOCK):
        rows = kept[start : start + BLOCK]
        _copy(slopes[start:], first[SOURCE], work, last[TARGET], last[OUTPUTS])
        _backward(plan, back, rows, work[: len(rows)], gradient)
        _copy(work, first[SOURCE], at_inputs[start:], first[SOURCE], first[INPUTS])


@compiled
def push(plan: Any, packed: Any, changes: Any, kept: Any, work: Any, outputs: Any) -> None:
    """`J v`: how the outputs move with packed `changes` of the weights."""
    for start in range(0, len(kept), BLOCK):
        rows = kept[start : start + BLOCK]
        moved = work[: len(rows)]
        for layer in plan:
            own, out = _weights(layer, changes), _outputs(layer, moved)
            multiply(_inputs(layer, rows), own, own[layer[INPUTS] :], out)
            if layer[SOURCE]:
                multiply(_inputs(layer, moved), _weights(layer, packed), out, out)
            if layer[ACTIVATION] != LINEAR:
                _through_norm(layer, rows, moved)
                _through_activation(layer, rows, moved)
        _copy(moved, plan[-1, TARGET], outputs[start:], plan[0, SOURCE], plan[-1, OUTPUTS])


@compiled
def regress(plan: Any, state: Any, back: Any, kept: Any, work: Any, data: Any, count: float, adam: Any) -> float:
    """Adam's steps on squared errors. `state` is the packed weights, their two moments, and room for a gradient.

    `data` is the inputs, their targets, the output that each is for, the order of the rows, and each batch's end in it.
    """
    inputs, targets, chosen, order, ends = data
    rate, beta1, beta2, epsilon, decay, shrinking = adam
    weights, mean, square, gradient = state[0], state[1], state[2], state[3]
    first, last, begin, loss = plan[0], plan[-1], 0, 0.0
    for end in ends:
        turn(plan[1:], weights, back)
        for start in range(begin, end, BLOCK):
            size = min(BLOCK, end - start)
            for row in range(size):
                _copy(inputs[order[start + row] :], first[SOURCE], kept[row : row + 1], first[SOURCE], first[INPUTS])
            _forward(plan, weights, kept[:size])
            for row in range(size):
                sample = order[start + row]
                for j in range(last[OUTPUTS]):
                    work[row, last[TARGET] + j] = 0
                error = kept[row, last[TARGET] + chosen[sample]] - targets[sample]
                work[row, last[TARGET] + chosen[sample]] = 2 * error / (end - begin)
                loss += error * error
            _backward(plan, back, kept[:size], work[:size], gradient)
        begin, count = end, count + 1
        warmth = np.sqrt(1 - beta2**count)
        length = _F(rate * warmth / (1 - beta1**count))
        floor = _F(epsilon * warmth)
        kept_share = _F(1 - rate * shrinking)
        for j in range(len(weights)):
            slope, gradient[j] = gradient[j] + _F(decay) * weights[j], 0
            moved = mean[j] + _F(1 - beta1) * (slope - mean[j])
            spread = _F(beta2) * square[j] + _F(1 - beta2) * slope**2
            # A dead unit's moments would decay into subnormal numbers, which are very slow to compute with.
            mean[j] = _F(0) if abs(moved) < _NEGLIGIBLE else moved
            square[j] = _F(0) if spread < _NEGLIGIBLE else spread
            weights[j] = kept_share * weights[j] - length * moved / (np.sqrt(spread) + floor)
    return loss / max(begin, 1)
