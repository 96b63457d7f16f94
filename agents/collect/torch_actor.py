"""Actors for the policies that cannot be copied to NumPy."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from curvrl.agents.policy.policy import Policy
from curvrl.common.devices import PrivateRandomState
from curvrl.curvature.base import Tensors
from curvrl.dense.mlp import eager
from curvrl.envs.pool.actor import Actor


class EncodingActor(Actor):
    """The off-policy learner's actor. Its networks run in torch, and it samples as the workers' actor does."""

    def __init__(self, policy: Policy) -> None:
        log_std = None if policy.network.squash_output else np.zeros(0)
        super().__init__(policy.encoder, (0, 1, np.inf), (), policy.parts, log_std)
        self._policy = policy

    @torch.no_grad()
    def network_outputs(self, observations: Any, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        policy = self._policy
        features = policy.state_encoder.actor_features(policy.encoder_inputs(observations, state))
        if policy.state_size:
            state = features[:, -policy.state_size :].numpy(force=True)
        with eager():  # the kernels would first copy the weights, which costs more than so few rows do
            return policy.actor(features).numpy(force=True), state


class TorchActor:
    """Acts through the policy's torch modules, with a private random state that no other draws can disturb."""

    def __init__(self, policy: Policy, sde_sample_freq: int, seed: int) -> None:
        self.parts = policy.parts
        self._policy = policy
        self._sde_sample_freq = sde_sample_freq
        self._steps = 0
        self._random_state = PrivateRandomState(policy.network.device, seed)

    @torch.no_grad()
    def act(self, observations: Any, state: np.ndarray, noise: np.ndarray, masks: Any) -> tuple[Any, ...]:
        """As `Actor.act`, with the log-probabilities in the place of the outputs."""
        policy = self._policy
        inputs = policy.tensors(observations)
        with self._random_state.installed(), policy.from_hidden_state(state) as states:
            sampled, log_probs = self._sample(inputs, noise, masks)
        if (is_deterministic := ~noise.any(1)).any():
            chosen = torch.as_tensor(is_deterministic, device=sampled.device)
            with policy.from_hidden_state(state):
                sampled[chosen] = self._mode(inputs, masks).to(sampled).view_as(sampled)[chosen]
        self._steps += 1
        rows = sampled.numpy(force=True).reshape(len(noise), -1).astype(np.float32)
        actions = self.parts.actions(self.parts.unsquashed(rows) if policy.network.squash_output else rows)
        return log_probs.numpy(force=True), rows, actions, torch.as_tensor(states[-1]).numpy(force=True)

    def log_probs(self, outputs: np.ndarray, *_: np.ndarray) -> np.ndarray:
        """Return `outputs`, since `act` has already computed the log-probabilities."""
        return outputs

    def _mode(self, inputs: Any, masks: Any) -> torch.Tensor:
        network = self._policy.network
        if masks is None:
            return network(inputs, deterministic=True)[0]
        return self._policy.head.choose(self._masked_outputs(inputs, masks), True)

    def _masked_outputs(self, inputs: Any, masks: Any) -> Tensors:
        network = self._policy.network
        outputs = self._policy.head.outputs(network.get_distribution(inputs))
        return self._policy.head.masked(outputs, torch.as_tensor(masks, device=network.device))

    def _sample(self, inputs: Any, noise: np.ndarray, masks: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The sampled actions and their log-probabilities."""
        network = self._policy.network
        head = self._policy.head
        steps_since_draw = self._steps % self._sde_sample_freq if self._sde_sample_freq > 0 else self._steps
        if network.use_sde and steps_since_draw == 0:
            network.reset_noise(len(noise))
        if masks is not None:
            outputs = self._masked_outputs(inputs, masks)
            sampled = head.choose(outputs, False)
            return sampled, head.log_prob(outputs, sampled)
        if (
            type(network).forward is not ActorCriticPolicy.forward
            or type(network.action_dist) is not DiagGaussianDistribution
        ):
            return network(inputs)[::2]  # without the values
        mean, log_std = outputs = head.outputs(network.get_distribution(inputs))
        # The collector's noise may be correlated in time.
        sampled = mean + log_std.exp() * torch.as_tensor(noise).to(mean)
        return sampled, head.log_prob(outputs, sampled)
