"""A copy of an MLP policy that acts with numpy alone, so that a worker needs no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curvrl.envs.pool.spaces import ActionParts, Encoder, standardised

LOG_STD_MIDDLE, LOG_STD_REACH = -1.5, 3.5  # of a log std that the network gives


def _elu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    from scipy.special import ndtr

    return x * (_sigmoid(1.5957691 * (x + 0.044715 * x**3)) if approximate == "tanh" else ndtr(x))


#: For each of torch's modules: its function, and the module's attributes that are its further arguments.
ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "Tanh": (np.tanh, ()),
    "ReLU": (lambda x: np.maximum(x, 0), ()),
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
    return LOG_STD_MIDDLE + LOG_STD_REACH * np.tanh(unbounded / LOG_STD_REACH)


@dataclass(frozen=True)
class Actor:
    """
    Attributes:
        statistics: the mean, the gain and the clip of encoded observations.
        layers: each a weight of shape (inputs, outputs) with its bias, or an activation with its arguments.
        log_std: None where the last layer gives it too, after the means, and actions go through tanh.
        cell: a GRU's weight and bias for the observation, and those for the state. The layers see both of these.
    """

    encoder: Encoder
    statistics: tuple[Any, Any, Any]
    layers: Sequence[tuple[Any, Any]]
    parts: ActionParts
    log_std: np.ndarray | None
    cell: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    def act(self, observations: Any, state: np.ndarray, noise: np.ndarray, masks: Any) -> tuple[Any, ...]:
        """The network's outputs, the sampled rows, the same as the environment takes them, and the next state.

        `noise` has a normal draw for each quantity, a Gumbel one for each option and a logistic one for each switch.
        """
        # One product for each row: a matrix product rounds differently with the number of rows,
        # which would make results depend on the number of workers.
        values = standardised(self.encoder(observations), *self.statistics)[:, None]
        parts = self.parts
        if self.cell:
            state = self._remember(values, state[:, None])[:, 0]
            values = np.concatenate([values, state[:, None]], 2)
        for first, second in self.layers:
            values = first(values, *second) if callable(first) else values @ first + second
        outputs = values[:, 0] if masks is None else np.where(masks, values[:, 0], -np.inf)
        count = parts.n_continuous
        if self.log_std is None:
            std = np.exp(log_std_of(outputs[:, count:]))
            sampled = np.tanh(outputs[:, :count] + std * noise[:, :count])
            return outputs, sampled, parts.actions(parts.unsquashed(sampled)), state
        sampled = np.empty((len(outputs), parts.size), np.float32)
        if count:
            sampled[:, :count] = outputs[:, :count] + np.exp(self.log_std) * noise[:, :count]
        if count < parts.size:  # the largest of logits plus Gumbel noise is a draw from their softmax
            noisy = outputs + noise
            start = count
            for place, options in enumerate(parts.counts, count):
                sampled[:, place] = noisy[:, start : (start := start + options)].argmax(1)
            if parts.n_binary:
                sampled[:, -parts.n_binary :] = noisy[:, start:] > 0
        return outputs, sampled, parts.actions(sampled), state

    def log_probs(self, outputs: np.ndarray, sampled: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Of what `act` gave, with any leading axes."""
        parts = self.parts
        log_std = self.log_std
        start = count = parts.n_continuous
        if log_std is None:
            log_std = log_std_of(outputs[..., count:]) + np.log(1 + 1e-6 - sampled**2)
        total = -((noise[..., :count] ** 2 + math.log(math.tau)) / 2 + log_std).sum(-1)
        for place, options in enumerate(parts.counts, count):
            logits = outputs[..., start : (start := start + options)]
            logits = logits - logits.max(-1, keepdims=True)
            chosen = np.take_along_axis(logits, sampled[..., place, None].astype(int), -1)
            total += chosen[..., 0] - np.log(np.exp(logits).sum(-1))
        if parts.n_binary:
            total -= np.logaddexp(0, outputs[..., start:] * (1 - 2 * sampled[..., -parts.n_binary :])).sum(-1)
        return total

    def _remember(self, values: np.ndarray, state: np.ndarray) -> np.ndarray:
        size = state.shape[-1]
        seen, kept = (own @ weight + bias for own, (weight, bias) in zip((values, state), self.cell, strict=True))
        gates = _sigmoid(seen[..., : 2 * size] + kept[..., : 2 * size])
        new = np.tanh(seen[..., 2 * size :] + gates[..., :size] * kept[..., 2 * size :])
        return new + gates[..., size:] * (state - new)
