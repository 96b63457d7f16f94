"""A GRU over sequences (Cho et al., Learning Phrase Representations using RNN Encoder-Decoder).

With `x` and `s` the linear maps of the input and of the hidden state `h`, each in three parts, a step is:

    r = σ(x₀ + s₀),  z = σ(x₁ + s₁),  n = tanh(x₂ + r s₂),  h' = n + z (h - n)
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from curvrl.dense.mlp import is_eager


def gru_step(projected_input: Tensor, state: Tensor, state_layer: nn.Linear) -> Tensor:
    """The next hidden state `(batch, size)`, from the input's linear map `(batch, 3 * size)`."""
    sizes = [2 * state.shape[-1], state.shape[-1]]
    input_gates, input_candidate = projected_input.split(sizes, -1)
    state_gates, state_candidate = state_layer(state).split(sizes, -1)
    reset_gate, update_gate = (input_gates + state_gates).sigmoid().chunk(2, -1)
    candidate = torch.addcmul(input_candidate, reset_gate, state_candidate).tanh()
    return candidate.lerp(state, update_gate)


def gru_sequence(projected_inputs: Tensor, state: Tensor, state_layer: nn.Linear) -> Tensor:
    """The hidden state after each step, `(time, batch, size)`.

    On a CPU the passes run in NumPy, since torch's overhead for each operation would be most of their time.
    """
    if projected_inputs.is_cpu and len(projected_inputs) > 1 and not is_eager():
        return _NumpyPass.apply(projected_inputs, state, state_layer.weight, state_layer.bias)
    states = []
    for projected_input in projected_inputs.unbind():
        state = gru_step(projected_input, state, state_layer)
        states.append(state)
    return torch.stack(states)


class _NumpyPass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projected_inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = projected_inputs.detach().numpy()
        time, batch, width = inputs.shape
        size = width // 3
        transposed_weight = np.ascontiguousarray(weight.detach().numpy().T)
        state_bias = bias.detach().numpy()
        states = np.empty((time + 1, batch, size), inputs.dtype)
        states[0] = state.detach().numpy()
        projected_states = np.empty_like(inputs)
        gates = np.empty((time, batch, 2 * size), inputs.dtype)
        candidates = np.empty_like(states[1:])
        for step in range(time):
            projected = np.add(states[step] @ transposed_weight, state_bias, out=projected_states[step])
            gate = np.tanh(0.5 * (inputs[step, :, : 2 * size] + projected[:, : 2 * size]), out=gates[step])
            gate *= 0.5
            gate += 0.5  # σ(x) = (1 + tanh(x / 2)) / 2, which cannot overflow
            candidate = inputs[step, :, 2 * size :] + gate[:, :size] * projected[:, 2 * size :]
            candidate = np.tanh(candidate, out=candidates[step])
            np.add(candidate, gate[:, size:] * (states[step] - candidate), out=states[step + 1])
        context.arrays = states[:-1], gates, candidates, projected_states[..., 2 * size :]
        context.save_for_backward(weight)
        return torch.from_numpy(states[1:].copy())

    @staticmethod
    @once_differentiable
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, ...]:
        states, gates, candidates, state_candidates = context.arrays
        weight = context.saved_tensors[0].detach().numpy()
        time, batch, size = states.shape
        reset_gates, update_gates = np.split(gates, 2, -1)
        # The derivatives of the next state by the three parts of each linear map, as (time, batch, 3, size).
        by_candidate = (1 - update_gates) * (1 - np.square(candidates))
        by_reset = by_candidate * state_candidates * reset_gates * (1 - reset_gates)
        by_update = (states - candidates) * update_gates * (1 - update_gates)
        by_input = np.stack([by_reset, by_update, by_candidate], 2)
        by_state = np.stack([by_reset, by_update, by_candidate * reset_gates], 2)

        gradients = output_gradients[0].numpy().copy()
        carried = np.zeros_like(states[0])
        for step in reversed(range(time)):
            gradients[step] += carried
            by_state[step] *= gradients[step, :, None]
            carried = gradients[step] * update_gates[step] + by_state[step].reshape(batch, -1) @ weight
        input_gradients = (by_input * gradients[:, :, None]).reshape(time, batch, -1)
        projected_gradients = by_state.reshape(time * batch, -1)
        weight_gradient = projected_gradients.T @ states.reshape(time * batch, size)
        return tuple(map(torch.from_numpy, (input_gradients, carried, weight_gradient, projected_gradients.sum(0))))
