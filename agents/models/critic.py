"""Q networks, each with further output heads for auxiliary losses."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from curvrl.agents.models.discrete import DiscreteTable
from curvrl.dense.mlp import MLP
from curvrl.envs.pool.spaces import ActionParts

#: By the head's name: `(batch,)` under "q", and `(batch, size)` under any other.
CriticOutputs = dict[str, Tensor]


class QNetwork(nn.Module):
    """An MLP with LayerNorm, whose last layer gives all of its heads side by side. Q is in normalised units.

    Continuous actions are inputs. Each value of a discrete action has an output, and with several such actions Q is
    the mean of the chosen outputs (Seyde et al., Solving Continuous Control via Q-learning). The auxiliary heads do not
    see discrete actions.
    """

    def __init__(
        self,
        features: int,
        parts: ActionParts,
        hidden_layers: Sequence[int],
        activation: type[nn.Module],
        auxiliary_heads: Mapping[str, int],
    ) -> None:
        super().__init__()
        self.n_continuous = parts.n_continuous
        self.discrete = DiscreteTable(parts)
        self.heads = {"q": self.discrete.size or 1, **auxiliary_heads}
        sizes = [features + parts.n_continuous, *hidden_layers]
        self.layers = MLP()
        for before, after in itertools.pairwise(sizes):
            self.layers.extend([nn.Linear(before, after), nn.LayerNorm(after, elementwise_affine=False), activation()])
        output_layer = nn.Linear(sizes[-1], sum(self.heads.values()))
        with torch.no_grad():  # a new Q is nearly flat, so that the actor has no random gradient to follow
            output_layer.weight.mul_(0.1)
            output_layer.bias.mul_(0.1)
        self.layers.append(output_layer)

    def forward(self, features: Tensor, action: Tensor) -> CriticOutputs:
        """`action` is `(batch, actions)`: the continuous ones from -1 to 1, and then the indices of the others."""
        if not self.discrete.count:
            outputs = self._run(torch.cat([features, action], 1))
            return outputs | {"q": outputs["q"].squeeze(1)}
        outputs = self.for_all_values(features, action[:, : self.n_continuous])
        return outputs | {"q": self.discrete.chosen(outputs["q"], action).mean(1)}

    def for_all_values(self, features: Tensor, continuous_action: Tensor | None = None) -> CriticOutputs:
        """Here "q" is `(batch, discrete actions, values)`."""
        has_action = continuous_action is not None and self.n_continuous
        outputs = self._run(torch.cat([features, continuous_action], 1) if has_action else features)  # type: ignore[list-item]
        return outputs | {"q": self.discrete.q(outputs["q"])}

    def _run(self, inputs: Tensor) -> CriticOutputs:
        outputs = self.layers(inputs).split_with_sizes(list(self.heads.values()), 1)
        return dict(zip(self.heads, outputs, strict=True))


class Critic(nn.Module):
    """An ensemble of Q networks, of which the first `n_active` are in use."""

    n_active: Tensor

    def __init__(self, networks: Sequence[QNetwork]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.register_buffer("n_active", torch.ones((), dtype=torch.long))
        self._count = 1  # its value on the host, so that reading it does not wait for a GPU
        self.register_load_state_dict_post_hook(_read_count)

    @property
    def active(self) -> list[QNetwork]:
        return list(self.networks)[: self._count]  # type: ignore[return-value]

    @torch.no_grad()
    def activate(self, count: int, noise: float | None, generator: torch.Generator) -> None:
        """Use `count` networks. Unless `noise` is None, each new one starts as a perturbed copy of the first."""
        if noise is not None:
            for network in list(self.networks)[self._count : count]:
                for parameter, trained in zip(network.parameters(), self.networks[0].parameters(), strict=True):
                    perturbation = torch.randn(trained.shape, generator=generator).to(trained)
                    parameter.copy_(trained + noise * trained.square().mean().sqrt() * perturbation)
        self.n_active.fill_(count)
        self._count = count


def _read_count(critic: Critic, _: object) -> None:
    critic._count = int(critic.n_active)


class ValueUnits(nn.Module):
    """The map from a Q network's output to the reward's units: `offset + scale * output`."""

    offset: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, values: Tensor) -> Tensor:
        return self.offset + self.scale * values
