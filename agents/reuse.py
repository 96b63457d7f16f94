"""Learning again from earlier rollouts, corrected for how far the policy has moved since."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from curvrl.agents.networks import select

_MAX_WEIGHT = 2.0  # bounds the variance that a few unlikely actions can add


class Samples(NamedTuple):
    observations: PyTorchObs
    actions: Tensor
    advantages: Tensor
    weights: Tensor  # the present policy's probability of each action over that of the policy that took it

    def every(self, stride: int) -> "Samples":
        rows = slice(None, None, stride)
        return Samples(select(self.observations, rows), self.actions[rows], self.advantages[rows], self.weights[rows])

    def weighted_advantages(self, standardise: bool) -> Tensor:
        weights, advantages = self.weights / self.weights.mean(), self.advantages
        if standardise:
            advantages = (advantages - (weights * advantages).mean()) / (advantages.std() + 1e-8)
        return weights * advantages


def join(parts: Sequence[Samples]) -> Samples:
    observations, *others = zip(*parts, strict=True)
    return Samples(_stacked(observations), *map(torch.cat, others))


@dataclass(frozen=True)
class KeptRollout:
    """Tensors have a row for each sample, step after step. Arrays have steps and worlds as their axes."""

    observations: PyTorchObs
    following: PyTorchObs  # the observations after the last step
    actions: Tensor
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray

    @staticmethod
    def copy(buffer: RolloutBuffer, following: np.ndarray | dict[str, np.ndarray], dones: np.ndarray) -> "KeptRollout":
        """From a buffer that is full and has not been read, since reading reorders it."""

        def rows(array: np.ndarray) -> Tensor:
            return buffer.to_torch(array).flatten(0, 1)

        if isinstance(following, dict):
            seen: PyTorchObs = {key: rows(buffer.observations[key]) for key in following}
            last: PyTorchObs = {key: buffer.to_torch(part) for key, part in following.items()}
        else:
            seen, last = rows(buffer.observations), buffer.to_torch(following)
        ends = np.vstack([buffer.episode_starts[1:], dones]).astype(bool)
        return KeptRollout(
            seen, last, rows(buffer.actions).float(), buffer.log_probs.copy(), buffer.rewards.copy(), ends
        )

    @torch.no_grad()
    def samples(self, policy: ActorCriticPolicy, gamma: float, gae_lambda: float) -> Samples:
        """Advantages by the present critic, with V-trace's cut wherever an action has become less likely."""
        shape = self.rewards.shape
        actions = self.actions.flatten() if isinstance(policy.action_space, spaces.Discrete) else self.actions
        predicted, log_probs, _ = policy.evaluate_actions(self.observations, actions)
        values = torch.cat([predicted, policy.predict_values(self.following)]).numpy(force=True).reshape(-1, shape[1])
        log_ratios = log_probs.numpy(force=True).reshape(shape) - self.log_probs
        weights = np.exp(np.minimum(log_ratios, np.log(_MAX_WEIGHT)), dtype=np.float32)
        discounts = np.float32(gamma) * ~self.dones
        advantages = self.rewards + discounts * values[1:] - values[:-1]
        traces = gae_lambda * discounts[:-1] * np.minimum(weights[1:], 1)
        for step in reversed(range(len(traces))):
            advantages[step] += traces[step] * advantages[step + 1]
        columns = (torch.as_tensor(array.ravel()).to(predicted) for array in (advantages, weights))
        return Samples(self.observations, self.actions, *columns)


def _stacked(parts: Sequence[PyTorchObs]) -> PyTorchObs:
    if isinstance(parts[0], dict):
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}  # type: ignore[index]
    return torch.cat(parts)  # type: ignore[arg-type]
