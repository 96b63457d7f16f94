"""Action noise that is correlated in time, so that exploring moves the body instead of shaking it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

_Sampled = tuple[Tensor, Tensor, Tensor]  # actions, values and log-probabilities


def correlated_normal(random: np.random.Generator, shape: tuple[int, ...], correlation: float) -> np.ndarray:
    """`εₜ = c·εₜ₋₁ + √(1-c²)·ξₜ` along the first axis. Each `εₜ` alone is standard normal, as the policy expects."""
    noise = random.standard_normal(shape)
    for step in range(1, len(noise)):
        noise[step] = correlation * noise[step - 1] + math.sqrt(1 - correlation**2) * noise[step]
    return noise


@contextmanager
def sampling_with(policy: ActorCriticPolicy, noise: np.ndarray) -> Iterator[None]:
    """Have SB3's step-by-step loop act with each row of `noise` in turn. `predict` is not affected."""
    rows = iter(noise)

    def resample(_: object, __: object, sampled: _Sampled) -> _Sampled:
        distribution = policy.action_dist
        assert isinstance(distribution, DiagGaussianDistribution)
        normal = distribution.distribution
        row = next(rows, None) if normal.loc.shape == noise.shape[1:] else None
        if row is None:  # a callback's own call
            return sampled
        actions = normal.loc + normal.scale * torch.as_tensor(row).to(normal.loc)
        return actions.reshape(sampled[0].shape), sampled[1], distribution.log_prob(actions)

    with policy.register_forward_hook(resample):
        yield
