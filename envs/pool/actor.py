"""A copy of an MLP policy that acts with numpy alone, so that a worker needs no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curvrl.envs.pool.spaces import ActionParts, Encoder, standardised

# A state-dependent log std is squashed to within LOG_STD_HALF_RANGE of LOG_STD_MIDDLE.
LOG_STD_MIDDLE = -1.5
LOG_STD_HALF_RANGE = 3.5
_BLOCK_ROWS = 256  # that go through all the layers together, while they are in the cache


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, np.zeros(x.shape[-1], x.dtype))  # NumPy vectorises this, but not the maximum with a number


def _elu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    from scipy.special import ndtr

    return x * (_sigmoid(1.5957691 * (x + 0.044715 * x**3)) if approximate == "tanh" else ndtr(x))


#: For each torch activation module: its numpy function, and the module attributes to pass as extra arguments.
ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "Tanh": (np.tanh, ()),
    "ReLU": (_relu, ()),
    "ReLU6": (lambda x: x.clip(0, 6), ()),
    "LeakyReLU": (lambda x, slope: np.where(x > 0, x, slope * x), ("negative_slope",)),
    "ELU": (_elu, ("alpha",)),
    "CELU": (lambda x, alpha: alpha * _elu(x / alpha, 1), ("alpha",)),
    "SELU": (lambda x: 1.0507010 * _elu(x, 1.6732632), ()),
    "GELU": (_gelu, ("approximate",)),
    "SiLU": (lambda x: x * _sigmoid(x), ()),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), ()),
    "Sigmoid": (_sigmoid, ()),
    "Softplus": (lambda x, beta: np.logaddexp(beta * x, 0) / beta, ("beta",)),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "Hardtanh": (np.clip, ("min_val", "max_val")),
    "Hardswish": (lambda x: x * (x + 3).clip(0, 6) / 6, ()),
    "Identity": (lambda x: x, ()),
}


def log_std_of(unbounded: np.ndarray) -> np.ndarray:
    """Squash a network's raw output into the allowed range of the log std."""
    return LOG_STD_MIDDLE + LOG_STD_HALF_RANGE * np.tanh(unbounded / LOG_STD_HALF_RANGE)


@dataclass(frozen=True)
class Actor:
    """A snapshot of a policy's weights, which samples actions in numpy.

    Attributes:
        statistics: the mean, the gain and the clip of encoded observations.
        layers: each a weight of shape (inputs, outputs) with its bias, or an activation with its arguments.
        log_std: None for a tanh-squashed policy, whose last layer outputs the means, the raw log stds and any logits.
        cell: a GRU's (weight, bias) for the input and for the hidden state, or empty if the policy is not recurrent.
            `layers` then takes the observation and the new hidden state, concatenated.
        multiplies_by_row: whether each row has a product of its own even in a large batch. A matrix product is faster,
            but rounds differently with the number of rows, so a run's results would depend on the number of workers.
    """

    encoder: Encoder
    statistics: tuple[Any, Any, Any]
    layers: Sequence[tuple[Any, Any]]
    parts: ActionParts
    log_std: np.ndarray | None
    cell: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    multiplies_by_row: bool = True

    def act(self, observations: Any, state: Any, noise: np.ndarray | None, masks: Any) -> tuple[Any, ...]:
        """Sample an action for each environment.

        Args:
            state: the hidden states, (envs, hidden).
            noise: (envs, parts.outputs). A normal draw for each continuous action, a Gumbel draw for each logit of a
                discrete action, and a logistic draw for each binary action. None gives the deterministic actions.
            masks: from `ActionParts.masks`, or None.

        Returns:
            The means, logits and any raw log stds, the sampled actions as rows (envs, parts.size), the same actions
            in the environment's format, and the next hidden states.
        """
        parts = self.parts
        n_continuous = parts.n_continuous
        outputs, state = self.network_outputs(observations, state)
        if self.log_std is None and n_continuous < parts.size:  # the log stds go last, so that the masks line up
            means, raw_log_stds, logits = np.split(outputs, [n_continuous, 2 * n_continuous], 1)
            outputs = np.hstack([means, logits, raw_log_stds])
        if masks is not None:
            means_and_logits = outputs[:, : parts.outputs]
            means_and_logits[~masks[:, : parts.outputs]] = -np.inf
            if masks.shape[1] > parts.outputs:  # binary actions that may not be 0
                means_and_logits[:, -parts.n_binary :][~masks[:, parts.outputs :]] = np.inf
        sampled = np.empty((len(outputs), parts.size), np.float32)
        if n_continuous:
            sampled[:, :n_continuous] = self._continuous_actions(outputs, noise)
        if n_continuous < parts.size:  # the largest of logits plus Gumbel noise is a draw from their softmax
            noisy = outputs[:, : parts.outputs] if noise is None else outputs[:, : parts.outputs] + noise
            start = n_continuous
            for column, n_options in enumerate(parts.counts, n_continuous):
                sampled[:, column] = noisy[:, start : start + n_options].argmax(1)
                start += n_options
            if parts.n_binary:
                sampled[:, -parts.n_binary :] = noisy[:, start:] > 0
        return outputs, sampled, parts.actions(parts.unsquashed(sampled) if self.log_std is None else sampled), state

    def network_outputs(self, observations: Any, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last layer's `(envs, outputs)` as a new array, and the next hidden states."""
        values = standardised(self.encoder(observations), *self.statistics)
        if self.cell:
            state = self._gru_step(values, state)
            values = np.hstack([values, state])
        if len(values) <= _BLOCK_ROWS:
            return self._run_layers(values), state
        blocks = [values[start : start + _BLOCK_ROWS] for start in range(0, len(values), _BLOCK_ROWS)]
        return np.vstack([self._run_layers(block) for block in blocks]), state

    def log_probs(self, outputs: np.ndarray, sampled: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The log-probabilities of actions that `act` sampled. The arrays may have any leading axes."""
        parts = self.parts
        log_std = self.log_std
        start = n_continuous = parts.n_continuous
        if log_std is None:
            log_std = log_std_of(outputs[..., parts.outputs :]) + np.log(1 + 1e-6 - sampled[..., :n_continuous] ** 2)
        total = -((noise[..., :n_continuous] ** 2 + math.log(math.tau)) / 2 + log_std).sum(-1)
        for column, n_options in enumerate(parts.counts, n_continuous):
            logits = outputs[..., start : start + n_options]
            start += n_options
            logits = logits - logits.max(-1, keepdims=True)
            chosen = np.take_along_axis(logits, sampled[..., column, None].astype(int), -1)
            total += chosen[..., 0] - np.log(np.exp(logits).sum(-1))
        if parts.n_binary:
            total -= np.logaddexp(
                0, outputs[..., start : parts.outputs] * (1 - 2 * sampled[..., -parts.n_binary :])
            ).sum(-1)
        return total

    def _continuous_actions(self, outputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        count = self.parts.n_continuous
        actions = outputs[:, :count]
        if noise is not None:
            log_std = log_std_of(outputs[:, self.parts.outputs :]) if self.log_std is None else self.log_std
            actions = actions + np.exp(log_std) * noise[:, :count]
        return np.tanh(actions) if self.log_std is None else actions

    def _run_layers(self, values: np.ndarray) -> np.ndarray:
        for first, second in self.layers:  # (activation, arguments) or (weight, bias)
            values = first(values, *second) if callable(first) else self._linear(values, first, second)
        return values

    def _linear(self, values: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        is_by_row = len(values) > 1 and (self.multiplies_by_row or len(values) < _BLOCK_ROWS)
        product = (values[:, None] @ weight)[:, 0] if is_by_row else values @ weight
        product += bias
        return product

    def _gru_step(self, values: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The next hidden state, (envs, hidden). `gates` holds the reset gate and then the update gate."""
        size = state.shape[-1]
        (input_weight, input_bias), (hidden_weight, hidden_bias) = self.cell
        from_input = self._linear(values, input_weight, input_bias)
        from_hidden = self._linear(state, hidden_weight, hidden_bias)
        gates = _sigmoid(from_input[..., : 2 * size] + from_hidden[..., : 2 * size])
        candidate = np.tanh(from_input[..., 2 * size :] + gates[..., :size] * from_hidden[..., 2 * size :])
        return candidate + gates[..., size:] * (state - candidate)
