"""Keeps an actor that learns offline near the policy that made the log, since Q knows nothing of other actions."""

import copy
import math

import torch
from torch import Tensor

from curvrl.agents.models.discrete import DiscreteTable, restricted
from curvrl.agents.models.encoders import EncoderInputs
from curvrl.agents.natural_step.objective import Measure
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.constants import OffPolicyConstants
from curvrl.curvature.base import Tensors


class BehaviorBound:
    """The behaviour policy is a clone of the log, with Gaussian noise as large as the clone's errors.

    Continuous actions have a bound on their mean KL from it, which a Lagrange multiplier enforces (Wu et al., Behavior
    Regularized Offline Reinforcement Learning). Discrete actions that it seldom takes are masked (Fujimoto et al.,
    Benchmarking Batch Deep Reinforcement Learning Algorithms).

    The KL is between Gaussians that both have the clone's noise, so it measures only the deterministic actions.

    Args:
        policy: its actor is the clone now. It is copied.
        inputs, actions: a sample of the log, on which the clone's errors are measured.
        kl_bound: for each continuous action.
    """

    def __init__(
        self, policy: Policy, inputs: EncoderInputs, actions: Tensor, kl_bound: float, constants: OffPolicyConstants
    ) -> None:
        self._n_continuous = policy.parts.n_continuous
        self._table = DiscreteTable(policy.parts).to(actions.device)
        self._encoder = copy.deepcopy(policy.state_encoder).requires_grad_(False)
        self._clone = copy.deepcopy(policy.actor).requires_grad_(False)
        self._kl_bound = kl_bound
        self._constants = constants
        self.multiplier = constants.first_behavior_multiplier
        self.stats: dict[str, float] = {}
        if self._n_continuous:
            errors = self._mode(self._clone_outputs(inputs)) - actions[:, : self._n_continuous]
            self._variance = errors.square().mean(0).clamp_min(constants.least_behavior_std**2)

    def restrict(self, inputs: EncoderInputs, legal: Tensor) -> Tensor:
        """`legal`, `(rows, actions, values)`, without the values that the log hardly has in these states."""
        if not self._table.count:
            return legal
        logits = restricted(self._table.logits(self._clone_outputs(inputs)), legal)
        return legal & (logits >= logits.amax(-1, keepdim=True) + math.log(self._constants.least_behavior_share))

    def penalised(self, objective: Measure, inputs: EncoderInputs, outputs: Tensors) -> Measure:
        """Adapt the multiplier to the actor's present `outputs`, and take the weighted KL off its objective."""
        if not self._n_continuous:
            return objective
        clone_action = self._mode(self._clone_outputs(inputs))

        def kl(outputs: Tensors) -> Tensor:
            return (self._mode(outputs[0]) - clone_action).square() / (2 * self._variance)

        mean_kl = float(kl(outputs).mean())
        excess = min(mean_kl / self._kl_bound - 1, 1)
        self.multiplier *= math.exp(self._constants.behavior_multiplier_rate * excess)
        self.multiplier = max(self.multiplier, self._constants.least_behavior_multiplier)
        multiplier = self.multiplier
        self.stats = {"train/behavior_kl": mean_kl, "train/behavior_multiplier": multiplier}
        return lambda outputs: objective(outputs) - multiplier * kl(outputs).sum(1)

    @torch.no_grad()
    def _clone_outputs(self, inputs: EncoderInputs) -> Tensor:
        return self._clone(self._encoder.for_actor(self._encoder.encode(inputs)))

    def _mode(self, network_output: Tensor) -> Tensor:
        """The deterministic continuous actions."""
        return network_output[:, : self._n_continuous].tanh()
