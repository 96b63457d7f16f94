"""A copy of an MLP policy that acts with numpy alone, so that a worker needs no torch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Actor:
    """
    Attributes:
        layers: each weight, of shape (inputs, outputs), and bias.
        relu: whether the activation is ReLU rather than tanh.
        mean, std, clip: the normalisation of observations.
        bounds: the lowest and highest continuous action; None for a discrete one.
    """

    layers: list[tuple[np.ndarray, np.ndarray]]
    relu: bool
    mean: np.ndarray | float
    std: np.ndarray | float
    clip: float
    bounds: tuple[np.ndarray, np.ndarray] | None

    def normalise(self, observations: np.ndarray) -> np.ndarray:
        return ((observations - self.mean) / self.std).clip(-self.clip, self.clip).astype(np.float32)

    def act(self, observations: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sampled actions, and the same within bounds. `noise` is added to the means or logits."""
        # One product for each row: a matrix product rounds differently with the number of rows,
        # which would make results depend on the number of workers.
        values = self.normalise(observations).reshape(len(observations), 1, -1)
        for depth, (weight, bias) in enumerate(self.layers):
            if depth > 0:
                values = np.maximum(values, 0) if self.relu else np.tanh(values)
            values = values @ weight + bias
        sampled = values[:, 0] + noise
        if self.bounds is None:
            chosen = sampled.argmax(axis=1)
            return chosen, chosen
        low, high = self.bounds
        return sampled, np.minimum(np.maximum(sampled.reshape(-1, *low.shape), low), high)
