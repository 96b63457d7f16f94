"""The noise with which a policy explores. It lasts from step to step, since a robot's inertia averages out the rest."""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from curvrl.agents.heads import Categorical, StateNoise
from curvrl.agents.policy import Policy


class Draws(NamedTuple):
    """Arrays of steps by worlds."""

    added: np.ndarray  # to the actor's means or logits
    log_probs: np.ndarray | None  # of the actions that this will give, where it alone settles them


class Noise:
    """Each step's noise, taken alone, has the policy's distribution."""

    def __init__(self) -> None:
        self._last = np.zeros(0)

    def draw(self, policy: Policy, rows: tuple[int, int], correlation: float, random: np.random.Generator) -> Draws:
        shape = (*rows, cast(int, policy.network.action_net.out_features))
        if not isinstance(policy.action_space, spaces.Box):
            # The largest of logits plus Gumbel noise is a draw from their softmax.
            noise = (random.gumbel if isinstance(policy.head, Categorical) else random.logistic)(size=shape)
            for step in noise if correlation else ():
                if self._last.shape == step.shape:
                    np.copyto(step, self._last, where=random.random((len(step), 1)) < correlation)
                self._last = step
            return Draws(noise.astype(np.float32), None)
        is_squashed = isinstance(policy.network.action_dist, StateNoise)
        unit = random.standard_normal((*rows, shape[2] // 2) if is_squashed else shape)
        unit = np.array([self._follow(step, correlation) for step in unit])
        if is_squashed:
            return Draws(unit.astype(np.float32), None)
        log_std = policy.network.log_std.numpy(force=True)
        log_probs = -((unit**2 + math.log(math.tau)) / 2 + log_std).sum(-1)
        return Draws((unit * np.exp(log_std)).astype(np.float32), log_probs.astype(np.float32))

    def correlate(self, network: Any, sampled: Tensor, log_probs: Tensor, correlation: float) -> tuple[Tensor, Tensor]:
        """What SB3's own `forward` has just drawn from a Gaussian, moved toward the last draw. Any other stays."""
        is_stock = getattr(network.forward, "__func__", None) is ActorCriticPolicy.forward
        if not (correlation and is_stock and type(network.action_dist) is DiagGaussianDistribution):
            return sampled, log_probs
        normal = network.action_dist.distribution
        unit = ((sampled.view_as(normal.loc) - normal.loc) / normal.scale).numpy(force=True)
        moved = normal.loc + normal.scale * torch.as_tensor(self._follow(unit, correlation)).to(sampled)
        return moved.view_as(sampled), network.action_dist.log_prob(moved)

    def _follow(self, unit: np.ndarray, correlation: float) -> np.ndarray:
        has_past = self._last.shape == unit.shape
        self._last = correlation * self._last + math.sqrt(1 - correlation**2) * unit if has_past else unit
        return self._last
