"""What the critic's dynamics head predicts. Learning it gives the critic useful features before any reward does."""

import torch
from torch import Tensor, nn


class DynamicsTarget(nn.Module):
    """The change of the observation over one step, and the reward, each divided by its running size."""

    projection: Tensor
    mean_squares: Tensor

    def __init__(self, obs_size: int, most_features: int) -> None:
        super().__init__()
        is_projected = obs_size > most_features
        self.register_buffer("projection", torch.randn(obs_size, most_features) if is_projected else torch.zeros(0))
        self.size = min(obs_size, most_features) + 1
        self.register_buffer("mean_squares", torch.zeros(self.size))

    def forward(self, obs: Tensor, next_obs: Tensor, reward: Tensor, rate: float) -> Tensor:
        """`(batch, size)`. The running sizes first move this `rate` of the way to the batch's."""
        change = next_obs - obs
        if self.projection.numel():
            change = change @ self.projection
        target = torch.cat([change, reward[:, None]], 1)
        squares = target.square().mean(0)
        self.mean_squares.copy_(torch.where(self.mean_squares > 0, self.mean_squares.lerp(squares, rate), squares))
        return target / (self.mean_squares.sqrt() + 1e-3)
