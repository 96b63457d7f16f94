"""What SB3's policy lacks: a head for actions of several kinds, and a body with a memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from curvrl.agents.policy.heads import Bernoulli, Categorical, Gaussian, Head
from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.envs.pool.spaces import ActionParts


class Product(Head):
    """Independent parts, whose log-probabilities, KLs and Fisher matrices add.

    The outputs are the parts' side by side, and then the log std if there are quantities.
    """

    def __init__(self, parts: ActionParts) -> None:
        heads = Gaussian(squashed=False), Categorical(parts.counts), Bernoulli()
        self._heads = [head for head, size in zip(heads, self._sizes(parts), strict=True) if size]
        self._outputs = [size for size in self._sizes(parts) if size]
        self._actions = [size for size in (parts.n_continuous, len(parts.counts), parts.n_binary) if size]

    def outputs(self, distribution: Distribution) -> Tensors:
        assert isinstance(distribution, MixedDistribution)
        return distribution.outputs

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        return torch.cat([head.choose(own, deterministic).to(outputs[0]) for head, own in self._each(outputs)], -1)

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        parts = zip(self._each(outputs), actions.split(self._actions, -1), strict=True)
        return _added([head.log_prob(own, taken) for (head, own), taken in parts])

    def entropy(self, outputs: Tensors) -> Tensor:
        return _added([head.entropy(own) for head, own in self._each(outputs)])

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        pairs = zip(self._each(old), self._each(new), strict=True)
        return _added([head.kl(before, after) for (head, before), (_, after) in pairs])

    def fisher(self, outputs: Tensors) -> OutputHessian:
        blocks = [head.fisher(own) for head, own in self._each(outputs)]

        def multiply(changes: Tensors) -> Tensors:
            products = [block(own) for block, (_, own) in zip(blocks, self._each(changes), strict=True)]
            return torch.cat([own[0] for own in products], -1), *products[0][1:]

        return multiply

    def _each(self, outputs: Tensors) -> Iterator[tuple[Head, Tensors]]:
        first, *others = outputs[0].split(self._outputs, -1)
        return zip(self._heads, [(first, *outputs[1:]), *((own,) for own in others)], strict=True)

    @staticmethod
    def _sizes(parts: ActionParts) -> tuple[int, int, int]:
        return parts.n_continuous, parts.n_logits, parts.n_binary


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class MixedDistribution(Distribution):
    """A `Product` as SB3's policy uses a distribution."""

    outputs: Tensors

    def __init__(self, parts: ActionParts) -> None:
        super().__init__()
        self.head = Product(parts)
        self._parts = parts

    def proba_distribution_net(self, latent_dim: int, log_std_init: float) -> tuple[nn.Module, Any]:
        log_std = nn.Parameter(torch.full((self._parts.n_continuous,), float(log_std_init)))
        return nn.Linear(latent_dim, self._parts.outputs), log_std if self._parts.n_continuous else None

    def proba_distribution(self, outputs: Tensor, log_std: Tensor | None) -> "MixedDistribution":
        self.outputs = (outputs,) if log_std is None else (outputs, log_std.clone())
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.head.log_prob(self.outputs, actions)

    def entropy(self) -> Tensor:
        return self.head.entropy(self.outputs).expand(len(self.outputs[0]))

    def sample(self) -> Tensor:
        return self.head.choose(self.outputs, False)

    def mode(self) -> Tensor:
        return self.head.choose(self.outputs, True)

    def actions_from_params(self, outputs: Tensor, log_std: Tensor | None, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(outputs, log_std).get_actions(deterministic)

    def log_prob_from_params(self, outputs: Tensor, log_std: Tensor | None) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(outputs, log_std)
        return actions, self.log_prob(actions)


class Remembering(MlpExtractor):
    """The actor's layers see the features and a GRU's state after them. The critic's see the state before them.

    SB3's methods have no place for a state, so `going_on_from` sets it. Without that, each row starts an episode.
    """

    def __init__(self, features: int, size: int, *arguments: Any) -> None:
        super().__init__(features + size, *arguments)
        self.size, self.of_features, self.of_state = size, nn.Linear(features, 3 * size), nn.Linear(size, 3 * size)
        self._given: list[Any] = []

    @contextmanager
    def going_on_from(self, state: Tensor, starts: Tensor | None = None) -> Iterator[list[Any]]:
        """Rows are then the steps of one window after another. The list ends with the state that the actor leaves."""
        self._given = given = [state, starts]
        try:
            yield given
        finally:
            self._given = []

    def forward_actor(self, features: Tensor) -> Tensor:
        state, starts = self._start(features)
        states = []
        sizes = [2 * self.size, self.size]
        inputs = self.of_features(features)
        for step, seen in enumerate([inputs] if starts is None else inputs.view(*starts.shape, -1).unbind(1)):
            state = state if starts is None else state * ~starts[:, step, None]
            (gates, new), (more, recalled) = seen.split(sizes, -1), self.of_state(state).split(sizes, -1)
            forget, keep = (gates + more).sigmoid().chunk(2, -1)
            states.append(state := torch.addcmul(new, forget, recalled).tanh().lerp(state, keep))
        self._given += [state] * bool(self._given)
        return self.policy_net(torch.cat([features, torch.stack(states, 1).flatten(0, 1)], 1))

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.value_net(torch.cat([features, self._start(features)[0]], 1))

    def _start(self, features: Tensor) -> Any:
        return self._given[:2] or (features.new_zeros(features.shape[0], self.size), None)


class StructuredPolicy(ActorCriticPolicy):
    """SB3's, with a head for `mixed` actions, or a memory of `lstm_hidden_size` numbers, or both."""

    def __init__(self, *arguments: Any, mixed: ActionParts | None = None, lstm_hidden_size: int = 0, **options: Any):
        self._own: dict[str, Any] = {"mixed": mixed, "lstm_hidden_size": lstm_hidden_size}
        super().__init__(*arguments, **options)

    def _build_mlp_extractor(self) -> None:
        if not (size := self._own["lstm_hidden_size"]):
            return super()._build_mlp_extractor()
        self.mlp_extractor = Remembering(self.features_dim, size, self.net_arch, self.activation_fn, self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if isinstance(body := self.mlp_extractor, Remembering):
            # Each unit starts with a time scale of its own (Tallec and Ollivier, Can Recurrent Networks Warp Time?).
            nn.init.orthogonal_(body.of_state.weight)
            nn.init.normal_(body.of_features.weight, std=self.features_dim**-0.5)
            body.of_state.bias.data[body.size : 2 * body.size] = torch.linspace(-1, 4, body.size)
        if self._own["mixed"]:
            self.action_dist = mixed = MixedDistribution(self._own["mixed"])
            self.action_net, self.log_std = mixed.proba_distribution_net(body.latent_dim_pi, self.log_std_init)
            self.init_weights(self.action_net, gain=0.01)
            self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        if isinstance(self.action_dist, MixedDistribution):
            return self.action_dist.proba_distribution(self.action_net(latent_pi), self.log_std)
        return super()._get_action_dist_from_latent(latent_pi)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._own
