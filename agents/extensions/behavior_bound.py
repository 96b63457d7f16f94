"""Keeps an actor that learns offline near the policy that made the log, since Q knows nothing of other actions."""

import copy
import math

import torch
from torch import Tensor

from curvrl.agents.natural_step.objective import Measure
from curvrl.agents.policy.heads import SquashedGaussian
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
        features, actions: a sample of the log, on which the clone's errors are measured.
        kl_bound: for each continuous action.
    """

    def __init__(
        self, policy: Policy, features: Tensor, actions: Tensor, kl_bound: float, constants: OffPolicyConstants
    ) -> None:
        self._policy = policy
        self._clone = copy.deepcopy(policy.require_plain().actor).requires_grad_(False)
        self._kl_bound = kl_bound
        self._constants = constants
        self.multiplier = constants.first_behavior_multiplier
        self.stats: dict[str, float] = {}
        if policy.parts.n_continuous:
            errors = _mode(self._clone_outputs(features)) - actions
            self._variance = errors.square().mean(0).clamp_min(constants.least_behavior_std**2)

    def restrict(self, features: Tensor, mask: Tensor | None) -> Tensor | None:
        """`mask`, without the discrete actions that the log hardly has in these states. Any leading axes are kept."""
        if self._policy.parts.n_continuous:
            return mask
        logits = self._clone_outputs(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        if mask is not None:
            logits = logits.masked_fill(~mask, -math.inf)
        is_usual = logits >= logits.amax(-1, keepdim=True) + math.log(self._constants.least_behavior_share)
        return is_usual if mask is None else is_usual & mask

    def penalised(self, objective: Measure, features: Tensor, outputs: Tensors) -> Measure:
        """Adapt the multiplier to the actor's present `outputs`, and take the weighted KL off its objective."""
        if not self._policy.parts.n_continuous:
            return objective
        clone_action = _mode(self._clone_outputs(features))

        def kl(outputs: Tensors) -> Tensor:
            return (_mode(outputs[0]) - clone_action).square() / (2 * self._variance)

        mean_kl = float(kl(outputs).mean())
        excess = min(mean_kl / self._kl_bound - 1, 1)
        self.multiplier *= math.exp(self._constants.behavior_multiplier_rate * excess)
        self.multiplier = max(self.multiplier, self._constants.least_behavior_multiplier)
        multiplier = self.multiplier
        self.stats = {"train/behavior_kl": mean_kl, "train/behavior_multiplier": multiplier}
        return lambda outputs: objective(outputs) - multiplier * kl(outputs).sum(1)

    @torch.no_grad()
    def _clone_outputs(self, features: Tensor) -> Tensor:
        return self._clone(self._policy.for_actor(features))


def _mode(network_output: Tensor) -> Tensor:
    return SquashedGaussian.parts((network_output,))[0].tanh()
