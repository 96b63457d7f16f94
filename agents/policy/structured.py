"""What SB3's policy lacks: a head for mixed actions, and a recurrent body."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from curvrl.agents.policy.heads import Bernoulli, Categorical, Gaussian, Head, SquashedGaussian
from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.dense.gru import gru_step
from curvrl.envs.pool.spaces import ActionParts


class Product(Head):
    """A product of independent continuous, discrete and binary heads: log-probabilities, KLs and Fisher matrices add.

    The first output is the heads' outputs, concatenated. The log std of continuous actions is a second output, or if
    they are `squashed` follows their means in the first.
    """

    def __init__(self, parts: ActionParts, squashed: bool) -> None:
        self._n_continuous = parts.n_continuous
        self._n_log_stds = parts.n_continuous if squashed else 0
        heads = SquashedGaussian() if squashed else Gaussian(squashed=False), Categorical(parts.counts), Bernoulli()
        sizes = parts.n_continuous + self._n_log_stds, parts.n_logits, parts.n_binary
        self._heads = [head for head, size in zip(heads, sizes, strict=True) if size]
        self._output_sizes = [size for size in sizes if size]
        self._action_sizes = [size for size in (parts.n_continuous, len(parts.counts), parts.n_binary) if size]

    def outputs(self, distribution: Distribution) -> Tensors:
        assert isinstance(distribution, MixedDistribution)
        return distribution.outputs

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        return torch.cat([head.choose(part, deterministic).to(outputs[0]) for head, part in self._split(outputs)], -1)

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        return _added(self._log_probs(outputs, actions))

    def discrete_log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        """Of the discrete and binary actions alone."""
        log_probs = self._log_probs(outputs, actions)
        return _added(log_probs[1:] if self._n_continuous else log_probs)

    def masked(self, outputs: Tensors, masks: Tensor | None) -> Tensors:
        if masks is not None and self._n_log_stds:
            masks = torch.cat([masks[..., : self._n_log_stds], masks], -1)
        return super().masked(outputs, masks)

    def entropy(self, outputs: Tensors) -> Tensor:
        return _added([head.entropy(part) for head, part in self._split(outputs)])

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        pairs = zip(self._split(old), self._split(new), strict=True)
        return _added([head.kl(old_part, new_part) for (head, old_part), (_, new_part) in pairs])

    def fisher(self, outputs: Tensors) -> OutputHessian:
        blocks = [head.fisher(part) for head, part in self._split(outputs)]

        def multiply(changes: Tensors) -> Tensors:
            products = [block(part) for block, (_, part) in zip(blocks, self._split(changes), strict=True)]
            return torch.cat([product[0] for product in products], -1), *products[0][1:]

        return multiply

    def _split(self, outputs: Tensors) -> Iterator[tuple[Head, Tensors]]:
        """Pair each head with its part of the outputs."""
        first, *others = outputs[0].split(self._output_sizes, -1)
        return zip(self._heads, [(first, *outputs[1:]), *((part,) for part in others)], strict=True)

    def _log_probs(self, outputs: Tensors, actions: Tensor) -> list[Tensor]:
        parts = zip(self._split(outputs), actions.split(self._action_sizes, -1), strict=True)
        return [head.log_prob(part, action) for (head, part), action in parts]


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class MixedDistribution(Distribution):
    """Adapts a `Product` to the distribution interface of SB3's policy."""

    outputs: Tensors

    def __init__(self, parts: ActionParts, squashed: bool = False) -> None:
        super().__init__()
        self.head = Product(parts, squashed)
        self._parts = parts
        self._squashed = squashed

    def proba_distribution_net(self, latent_dim: int, log_std_init: float) -> tuple[nn.Module, Any]:
        log_std = nn.Parameter(torch.full((self._parts.n_continuous,), float(log_std_init)))
        return nn.Linear(latent_dim, self._parts.outputs), log_std if self._parts.n_continuous else None

    def proba_distribution(self, outputs: Tensor, log_std: Tensor | None) -> "MixedDistribution":
        self.outputs = (outputs,) if log_std is None else (outputs, log_std.clone())
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        log_probs = self.head.log_prob(self.outputs, actions)
        if not self._squashed:
            return log_probs
        return log_probs - (1 + 1e-6 - actions[:, : self._parts.n_continuous].square()).log().sum(1)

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


class RecurrentBody(MlpExtractor):
    """A recurrent body: a GRU in front of SB3's actor and critic layers.

    The actor's layers get the features and the hidden state after them. The critic's get the state before them.
    SB3's methods have no argument for a state, so `from_hidden_state` sets it. Otherwise each row starts an episode.
    """

    def __init__(self, features: int, size: int, *arguments: Any) -> None:
        super().__init__(features + size, *arguments)
        self.size = size
        self.of_features = nn.Linear(features, 3 * size)
        self.of_state = nn.Linear(size, 3 * size)
        self._context: list[Any] = []

    @contextmanager
    def from_hidden_state(self, state: Tensor, starts: Tensor | None = None) -> Iterator[list[Any]]:
        """A context in which the GRU starts from `state`. It yields a list that ends with the actor's last state.

        With `starts`, `(windows, time)`, the rows of a batch are the steps of one window after another.
        """
        self._context = context = [state, starts]
        try:
            yield context
        finally:
            self._context = []

    def forward_actor(self, features: Tensor) -> Tensor:
        return self.policy_net(self.with_hidden_states(features))

    def with_hidden_states(self, features: Tensor) -> Tensor:
        """Append to each row the hidden state that follows it."""
        state, starts = self._initial_state(features)
        states = []
        inputs = self.of_features(features)
        step_inputs = [inputs] if starts is None else inputs.view(*starts.shape, -1).unbind(1)
        for step, step_input in enumerate(step_inputs):
            state = state if starts is None else state * ~starts[:, step, None]
            state = gru_step(step_input, state, self.of_state)
            states.append(state)
        if self._context:
            self._context.append(state)
        return torch.cat([features, torch.stack(states, 1).flatten(0, 1)], 1)

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.value_net(torch.cat([features, self._initial_state(features)[0]], 1))

    def _initial_state(self, features: Tensor) -> Any:
        """The context's hidden state and episode starts, or zeros and None outside `from_hidden_state`."""
        return self._context[:2] or (features.new_zeros(features.shape[0], self.size), None)


class StructuredPolicy(ActorCriticPolicy):
    """SB3's policy, with a head for `mixed` actions, or a GRU of `lstm_hidden_size` units, or both."""

    def __init__(self, *arguments: Any, mixed: ActionParts | None = None, lstm_hidden_size: int = 0, **options: Any):
        self._extra_arguments: dict[str, Any] = {"mixed": mixed, "lstm_hidden_size": lstm_hidden_size}
        super().__init__(*arguments, **options)

    def _build_mlp_extractor(self) -> None:
        if not (size := self._extra_arguments["lstm_hidden_size"]):
            return super()._build_mlp_extractor()
        self.mlp_extractor = RecurrentBody(self.features_dim, size, self.net_arch, self.activation_fn, self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if isinstance(body := self.mlp_extractor, RecurrentBody):
            # Each unit starts with a time scale of its own (Tallec and Ollivier, Can Recurrent Networks Warp Time?).
            nn.init.orthogonal_(body.of_state.weight)
            nn.init.normal_(body.of_features.weight, std=self.features_dim**-0.5)
            body.of_state.bias.data[body.size : 2 * body.size] = torch.linspace(-1, 4, body.size)
        if self._extra_arguments["mixed"]:
            self.action_dist = mixed = MixedDistribution(self._extra_arguments["mixed"])
            self.action_net, self.log_std = mixed.proba_distribution_net(body.latent_dim_pi, self.log_std_init)
            self.init_weights(self.action_net, gain=0.01)
            self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        if isinstance(self.action_dist, MixedDistribution):
            return self.action_dist.proba_distribution(self.action_net(latent_pi), self.log_std)
        return super()._get_action_dist_from_latent(latent_pi)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._extra_arguments
