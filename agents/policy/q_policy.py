"""The pathwise gradient's policy: an actor, and Q networks in the place of a value network."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from curvrl.agents.policy.heads import StateNoise
from curvrl.envs.pool.actor import LOG_STD_MIDDLE, LOG_STD_REACH
from curvrl.errors import require


class QPolicy(ActorCriticPolicy):
    """Quantities have a noise that depends on the state, go through tanh, and are inputs of Q. Options are its outputs.

    Q is in the reward's units. Once it is fitted, a state's value is that of the likeliest action.
    """

    is_fitted: Tensor

    def __init__(
        self,
        *arguments: Any,
        q_layers: Sequence[int],
        q_activation: type[nn.Module],
        q_count: int,
        **options: Any,
    ) -> None:
        self._of_q: dict[str, Any] = {"q_layers": q_layers, "q_activation": q_activation, "q_count": q_count}
        super().__init__(*arguments, **options)

    @property
    def squash_output(self) -> bool:
        return isinstance(self.action_space, spaces.Box)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Here and in `evaluate_actions`, actions are in the environment's units."""
        actions, _, log_probs = super().forward(obs, deterministic)
        if self.squash_output:
            middle, half = self._range(actions)
            actions, log_probs = middle + half * actions, log_probs - half.log().sum()
        return actions, self.predict_values(obs), log_probs

    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.squash_output:
            return self.predict_values(obs), *super().evaluate_actions(obs, actions)[1:]
        middle, half = (own.flatten() for own in self._range(actions))
        log_probs = self.get_distribution(obs).log_prob((actions.flatten(1) - middle) / half)
        return self.predict_values(obs), log_probs - half.log().sum(), None

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        if not self.is_fitted:
            return super().predict_values(obs)
        features = self.extract_features(obs)
        seen, likeliest = features if isinstance(features, Tensor) else features[1], self.get_distribution(obs).mode()
        values = torch.stack([q(torch.cat([seen, likeliest], 1) if self.squash_output else seen) for q in self.q]).mean(
            0
        )
        return values if self.squash_output else values.gather(1, likeliest.view(-1, 1))

    @torch.no_grad()
    def set_noise(self, log_std: float) -> None:
        """The same in every state."""
        count = self.action_net.out_features // 2
        self.action_net.weight[count:] = 0
        self.action_net.bias[count:] = LOG_STD_REACH * math.atanh((log_std - LOG_STD_MIDDLE) / LOG_STD_REACH)

    def _range(self, like: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (like.new_tensor(own) for own in (self.action_space.low, self.action_space.high))  # type: ignore[attr-defined]
        return high / 2 + low / 2, (high / 2 - low / 2).clamp_min(1e-30)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        means, count = self.action_net, self.action_net.out_features
        if self.squash_output:
            require(
                abs(self.log_std_init - LOG_STD_MIDDLE) < LOG_STD_REACH,
                f"With the pathwise gradient, log_std_init must be within {LOG_STD_REACH} of {LOG_STD_MIDDLE}.",
            )
            self.action_net: Any = nn.Linear(means.in_features, 2 * count)
            self.action_net.weight.data[:count], self.action_net.bias.data[:count] = means.weight.data, means.bias.data
            self.action_dist, self.log_std = StateNoise(count), None  # type: ignore[assignment]
            self.set_noise(self.log_std_init)
        inputs, outputs = (self.features_dim + count, 1) if self.squash_output else (self.features_dim, count)
        self.q = nn.ModuleList(self._q_network(inputs, outputs) for _ in range(self._of_q["q_count"]))
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.register_buffer("is_fitted", torch.zeros(()))
        self.optimizer = self.optimizer_class(self.q.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _q_network(self, inputs: int, outputs: int) -> nn.Sequential:
        sizes: list[int] = [inputs, *self._of_q["q_layers"]]
        hidden = [
            (nn.Linear(before, after), nn.LayerNorm(after, elementwise_affine=False), self._of_q["q_activation"]())
            for before, after in itertools.pairwise(sizes)
        ]
        return nn.Sequential(*itertools.chain(*hidden), nn.Linear(sizes[-1], outputs))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._of_q
