"""The pathwise gradient's policy: an actor, and Q networks in the place of a value network."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from curvrl.agents.exploration.novelty import RandomFeatures
from curvrl.agents.models.critic import ContinuousQNetwork, Critic, DiscreteQNetwork, ValueUnits
from curvrl.agents.models.dynamics import DynamicsTarget
from curvrl.agents.policy.heads import StateNoise
from curvrl.agents.recipe.constants import OFF_POLICY
from curvrl.envs.pool.actor import LOG_STD_HALF_RANGE, LOG_STD_MIDDLE
from curvrl.errors import require


@dataclass(frozen=True)
class CriticShape:
    """The critic's architecture: `count` Q networks, with optional dynamics and novelty heads and `other_heads`."""

    layers: Sequence[int]
    activation: type[nn.Module]
    count: int
    has_dynamics: bool
    has_novelty: bool
    other_heads: Mapping[str, int]


class QPolicy(ActorCriticPolicy):
    """An actor with Q networks. Continuous actions have a state-dependent std, and are squashed by tanh.

    Once the critic `is_fitted`, a state's value is Q at the deterministic action, in the reward's units.
    """

    is_fitted: Tensor

    def __init__(self, *arguments: Any, critic_shape: CriticShape, **options: Any) -> None:
        self._critic_shape = critic_shape
        super().__init__(*arguments, **options)

    @property
    def squash_output(self) -> bool:
        return isinstance(self.action_space, spaces.Box)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """As SB3's `forward`. Here and in `evaluate_actions`, actions are in the environment's units."""
        actions, _, log_probs = super().forward(obs, deterministic)
        if self.squash_output:
            middle, half_range = self._range(actions)
            actions = middle + half_range * actions
            log_probs = log_probs - half_range.log().sum()
        return actions, self.predict_values(obs), log_probs

    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.squash_output:
            return self.predict_values(obs), *super().evaluate_actions(obs, actions)[1:]
        middle, half_range = (values.flatten() for values in self._range(actions))
        log_probs = self.get_distribution(obs).log_prob((actions.flatten(1) - middle) / half_range)
        return self.predict_values(obs), log_probs - half_range.log().sum(), None

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        if not self.is_fitted:
            return super().predict_values(obs)
        features = self.extract_features(obs)
        critic_features = features if isinstance(features, Tensor) else features[1]
        action = self.get_distribution(obs).mode().view(len(critic_features), -1)
        q = torch.stack([network(critic_features, action)["q"] for network in self.critic.active]).mean(0)
        return self.value_units(q)[:, None]

    @torch.no_grad()
    def set_noise(self, log_std: float) -> None:
        """Set the log std to this value in every state."""
        count = self.action_net.out_features // 2
        self.action_net.weight[count:] = 0
        self.action_net.bias[count:] = LOG_STD_HALF_RANGE * math.atanh((log_std - LOG_STD_MIDDLE) / LOG_STD_HALF_RANGE)

    def _range(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The middle and half the width of each action's range, with the dtype and device of `like`."""
        low, high = (like.new_tensor(bound) for bound in (self.action_space.low, self.action_space.high))  # type: ignore[attr-defined]
        return high / 2 + low / 2, (high / 2 - low / 2).clamp_min(1e-30)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        mean_layer = self.action_net
        count = self.action_net.out_features
        if self.squash_output:
            require(
                abs(self.log_std_init - LOG_STD_MIDDLE) < LOG_STD_HALF_RANGE,
                f"With the pathwise gradient, log_std_init must be within {LOG_STD_HALF_RANGE} of {LOG_STD_MIDDLE}.",
            )
            self.action_net: Any = nn.Linear(mean_layer.in_features, 2 * count)
            self.action_net.weight.data[:count] = mean_layer.weight.data
            self.action_net.bias.data[:count] = mean_layer.bias.data
            self.action_dist = StateNoise(count)
            self.log_std = None  # type: ignore[assignment]
            self.set_noise(self.log_std_init)
        self._build_critic(count)
        self.optimizer = self.optimizer_class(self.critic.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _build_critic(self, actions: int) -> None:
        shape = self._critic_shape
        heads = {}
        self.dynamics_target = self.random_features = None
        if shape.has_dynamics:
            self.dynamics_target = DynamicsTarget(self.features_dim, OFF_POLICY.dynamics_features)
            heads["dynamics"] = self.dynamics_target.size
        if shape.has_novelty:
            size = heads["novelty"] = OFF_POLICY.novelty_features
            self.random_features = RandomFeatures(self.features_dim, size, OFF_POLICY.novelty_frequency)
        heads |= shape.other_heads
        kind = ContinuousQNetwork if self.squash_output else DiscreteQNetwork
        networks = [kind(self.features_dim, actions, shape.layers, shape.activation, heads) for _ in range(shape.count)]
        self.critic = Critic(networks)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.value_units = ValueUnits()
        self.register_buffer("is_fitted", torch.zeros(()))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"critic_shape": self._critic_shape}
