"""A copy of an MLP policy that acts with numpy alone, so that a worker needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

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


@dataclass(frozen=True)
class Actor:
    """
    Attributes:
        layers: each a weight of shape (inputs, outputs) with its bias, or an activation with its arguments.
        mean, std, clip: the normalisation of flattened observations.
        space: the environment's actions.
        sizes: the number of logits of each choice, where the actions are choices.
        is_squashed: whether the last layer also gives a log std, for the noise, and actions go through tanh.
    """

    layers: Sequence[tuple[Any, Any]]
    mean: np.ndarray | float
    std: np.ndarray | float
    clip: float
    space: Any
    sizes: Sequence[int]
    is_squashed: bool = False

    def act(
        self, observations: np.ndarray, noise: np.ndarray, masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sampled actions, and the same as the environment takes them. `noise` is added to the means or logits."""
        # One product for each row: a matrix product rounds differently with the number of rows,
        # which would make results depend on the number of workers.
        values = (observations.reshape(len(observations), 1, -1) - self.mean) / self.std
        values = np.minimum(np.maximum(values, -self.clip), self.clip).astype(np.float32)
        for first, second in self.layers:
            values = first(values, *second) if callable(first) else values @ first + second
        space = self.space
        if self.is_squashed:
            mean, unbounded = np.split(values[:, 0], 2, axis=1)
            sampled = np.tanh(
                mean + np.exp(LOG_STD_MIDDLE + LOG_STD_REACH * np.tanh(unbounded / LOG_STD_REACH)) * noise
            )
            stretched = space.low + (sampled.reshape(-1, *space.shape) + 1) * (space.high - space.low) / 2
            return sampled, np.minimum(stretched, space.high)
        sampled = values[:, 0] + noise
        if isinstance(space, spaces.Box):
            return sampled, np.minimum(np.maximum(sampled.reshape(-1, *space.shape), space.low), space.high)
        if not self.sizes:
            switches = (sampled > 0).astype(space.dtype)
            return switches, switches
        if masks is not None:
            sampled = np.where(masks, sampled, -np.inf)
        if isinstance(space, spaces.Discrete):
            chosen = sampled.argmax(axis=1)
        else:
            chosen = np.stack([part.argmax(axis=1) for part in np.split(sampled, np.cumsum(self.sizes)[:-1], 1)], 1)
        return chosen, chosen + space.start
