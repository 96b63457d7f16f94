"""The pathwise gradient's policy: an actor, and Q networks in the place of a value network."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from curvrl.agents.exploration.novelty import RandomFeatures
from curvrl.agents.models.critic import Critic, QNetwork, ValueUnits
from curvrl.agents.models.dynamics import DynamicsTarget
from curvrl.agents.models.encoders import Extraction, StateEncoder, with_privileged
from curvrl.agents.policy.heads import StateNoise
from curvrl.agents.policy.spaces import is_flattening
from curvrl.agents.policy.structured import MixedDistribution, RecurrentBody, StructuredPolicy
from curvrl.agents.recipe.constants import OFF_POLICY
from curvrl.envs.pool.actor import LOG_STD_HALF_RANGE, LOG_STD_MIDDLE
from curvrl.envs.pool.spaces import ActionParts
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


class QPolicy(StructuredPolicy):
    """An actor with Q networks. Continuous actions have a state-dependent std, and are squashed by tanh.

    Once the critic `is_fitted`, a state's value is Q at the deterministic action, in the reward's units.
    """

    is_fitted: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *arguments: Any,
        critic_shape: CriticShape,
        **options: Any,
    ) -> None:
        self._parts: ActionParts = options.get("mixed") or ActionParts(action_space)
        self._critic_shape = critic_shape
        super().__init__(observation_space, action_space, *arguments, **options)

    @property
    def squash_output(self) -> bool:
        return bool(self._parts.n_continuous)

    def make_encoder(self, is_shown: Tensor | None = None) -> StateEncoder:
        """The features extractors and the GRU as one module. `is_shown` is as for `StateEncoder`."""
        body = self.mlp_extractor
        cell = (body.of_features, body.of_state) if isinstance(body, RecurrentBody) else None
        extraction = None
        privileged: nn.Module | None = nn.Identity()
        if not is_flattening(self.pi_features_extractor, self.observation_space):
            extraction = Extraction(self.pi_features_extractor, self.observation_space, self.normalize_images)
            privileged = Extraction(self.vf_features_extractor, self.observation_space, self.normalize_images)
        return StateEncoder(extraction, cell, privileged if self._has_privileged else None, is_shown, self._actor_size)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self._parts.squashed(action) if self._parts.is_mixed else super().scale_action(action)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        return self._parts.unsquashed(scaled_action) if self._parts.is_mixed else super().unscale_action(scaled_action)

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
        extracted = self.extract_features(obs)
        actor_features, critic_features = (extracted, extracted) if isinstance(extracted, Tensor) else extracted
        if isinstance(body := self.mlp_extractor, RecurrentBody):
            actor_features = body.with_hidden_states(actor_features)
        if self._has_privileged:
            critic_features = with_privileged(actor_features, critic_features)
        elif self.share_features_extractor:
            critic_features = actor_features
        distribution = self._get_action_dist_from_latent(body.policy_net(actor_features))
        action = distribution.mode().view(len(critic_features), -1)
        q = torch.stack([network(critic_features, action)["q"] for network in self.critic.active]).mean(0)
        return self.value_units(q)[:, None]

    @torch.no_grad()
    def set_noise(self, log_std: float) -> None:
        """Set the log std to this value in every state."""
        rows = slice(self._parts.n_continuous, 2 * self._parts.n_continuous)
        self.action_net.weight[rows] = 0
        self.action_net.bias[rows] = LOG_STD_HALF_RANGE * math.atanh((log_std - LOG_STD_MIDDLE) / LOG_STD_HALF_RANGE)

    @property
    def _actor_size(self) -> int:
        """The number of features that the actor's layers read."""
        return self.features_dim + self._extra_arguments["lstm_hidden_size"]

    @property
    def _has_privileged(self) -> bool:
        """Whether the critic has features of its own, beside the learned ones that it shares with the actor."""
        is_flat = is_flattening(self.pi_features_extractor, self.observation_space)
        return not self.share_features_extractor and (not is_flat or isinstance(self.mlp_extractor, RecurrentBody))

    def _range(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The middle and half the width of each action's range, with the dtype and device of `like`."""
        middle = like.new_tensor(self._parts.middle).view(self.action_space.shape or ())
        return middle, like.new_tensor(self._parts.half_range).view_as(middle).clamp_min(1e-30)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if self.squash_output:
            self._add_log_std_outputs()
        self._build_critic()
        trained = [*self.make_encoder().parameters(), *self.critic.parameters()]
        self.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _add_log_std_outputs(self) -> None:
        """Widen the actor's last layer to the means, the log stds and then any logits."""
        require(
            abs(self.log_std_init - LOG_STD_MIDDLE) < LOG_STD_HALF_RANGE,
            f"With the pathwise gradient, log_std_init must be within {LOG_STD_HALF_RANGE} of {LOG_STD_MIDDLE}.",
        )
        count = self._parts.n_continuous
        narrow_layer: Any = self.action_net
        self.action_net: Any = nn.Linear(narrow_layer.in_features, narrow_layer.out_features + count)
        for wide, narrow in zip(self.action_net.parameters(), narrow_layer.parameters(), strict=True):
            wide.data[:count] = narrow.data[:count]
            wide.data[2 * count :] = narrow.data[count:]
        self.action_dist = MixedDistribution(self._parts, squashed=True) if self._parts.is_mixed else StateNoise(count)
        self.log_std = None  # type: ignore[assignment]
        self.set_noise(self.log_std_init)

    def _build_critic(self) -> None:
        shape = self._critic_shape
        summary_size = getattr(self.pi_features_extractor, "summary_size", self.features_dim)
        heads = {}
        self.dynamics_target = self.random_features = None
        if shape.has_dynamics:
            self.dynamics_target = DynamicsTarget(summary_size, OFF_POLICY.dynamics_features)
            heads["dynamics"] = self.dynamics_target.size
        if shape.has_novelty:
            size = heads["novelty"] = OFF_POLICY.novelty_features
            self.random_features = RandomFeatures(summary_size, size, OFF_POLICY.novelty_frequency)
        heads |= shape.other_heads
        n_features = self._actor_size + (self.features_dim + 1 if self._has_privileged else 0)
        networks = [
            QNetwork(n_features, self._parts, shape.layers, shape.activation, heads) for _ in range(shape.count)
        ]
        self.critic = Critic(networks)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.value_units = ValueUnits()
        self.register_buffer("is_fitted", torch.zeros(()))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"critic_shape": self._critic_shape}
