"""A bonus for states that the critic has seldom seen (Burda et al., Exploration by Random Network Distillation)."""

import torch
from torch import Tensor, nn


class RandomFeatures(nn.Module):
    """`sin(obs @ W)` for a fixed random `W`. The critic learns to predict these, and so errs most on new states.

    They depend on the state alone, so noise in the environment's dynamics does not look new.
    """

    weight: Tensor

    def __init__(self, obs_size: int, size: int, frequency: float) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randn(obs_size, size) * frequency / obs_size**0.5)

    def forward(self, obs: Tensor) -> Tensor:
        return (obs @ self.weight).sin_()


def novelty_bonus(predicted: Tensor, random_features: Tensor, is_counted: Tensor, clip: float) -> Tensor:
    """Each row's prediction error over the mean error of the rows that are counted, less 1.

    Being centred, it pays neither for surviving nor for ending an episode.
    """
    errors = (predicted - random_features).square_().mean(1).sqrt_()
    mean_error = (errors * is_counted).sum() / is_counted.sum().clamp_min(1)
    return (errors / mean_error.clamp_min(1e-12) - 1).clamp_max_(clip)
