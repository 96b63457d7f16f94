"""Q networks, each with further output heads for auxiliary losses."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from curvrl.dense.mlp import MLP

#: By the head's name: `(batch,)` under "q", and `(batch, size)` under any other.
CriticOutputs = dict[str, Tensor]


class QNetwork(nn.Module, ABC):
    """An MLP with LayerNorm, whose last layer gives all of its heads side by side. Q is in normalised units."""

    def __init__(
        self, inputs: int, hidden_layers: Sequence[int], activation: type[nn.Module], heads: Mapping[str, int]
    ) -> None:
        super().__init__()
        self.heads = dict(heads)
        sizes = [inputs, *hidden_layers]
        self.layers = MLP()
        for before, after in itertools.pairwise(sizes):
            self.layers.extend([nn.Linear(before, after), nn.LayerNorm(after, elementwise_affine=False), activation()])
        output_layer = nn.Linear(sizes[-1], sum(heads.values()))
        with torch.no_grad():  # a new Q is nearly flat, so that the actor has no random gradient to follow
            output_layer.weight.mul_(0.1)
            output_layer.bias.mul_(0.1)
        self.layers.append(output_layer)

    @abstractmethod
    def forward(self, features: Tensor, action: Tensor) -> CriticOutputs:
        """`features` is `(batch, size)`. `action` is `(batch, actions)` from -1 to 1, or `(batch, 1)` of indices."""

    def _run(self, inputs: Tensor) -> CriticOutputs:
        outputs = self.layers(inputs).split_with_sizes(list(self.heads.values()), 1)
        return dict(zip(self.heads, outputs, strict=True))


class ContinuousQNetwork(QNetwork):
    """The action is an input."""

    def __init__(
        self,
        features: int,
        actions: int,
        hidden_layers: Sequence[int],
        activation: type[nn.Module],
        auxiliary_heads: Mapping[str, int],
    ) -> None:
        super().__init__(features + actions, hidden_layers, activation, {"q": 1, **auxiliary_heads})

    def forward(self, features: Tensor, action: Tensor) -> CriticOutputs:
        outputs = self._run(torch.cat([features, action], 1))
        return outputs | {"q": outputs["q"].squeeze(1)}


class DiscreteQNetwork(QNetwork):
    """It has an output for each action. The auxiliary heads see the state alone."""

    def __init__(
        self,
        features: int,
        actions: int,
        hidden_layers: Sequence[int],
        activation: type[nn.Module],
        auxiliary_heads: Mapping[str, int],
    ) -> None:
        super().__init__(features, hidden_layers, activation, {"q": actions, **auxiliary_heads})

    def forward(self, features: Tensor, action: Tensor) -> CriticOutputs:
        outputs = self.for_all_actions(features)
        return outputs | {"q": outputs["q"].gather(1, action.long()).squeeze(1)}

    def for_all_actions(self, features: Tensor) -> CriticOutputs:
        """Here "q" is `(batch, actions)`."""
        return self._run(features)


class Critic(nn.Module):
    """An ensemble of Q networks, of which the first `n_active` are in use."""

    n_active: Tensor

    def __init__(self, networks: Sequence[QNetwork]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.register_buffer("n_active", torch.ones((), dtype=torch.long))

    @property
    def active(self) -> list[QNetwork]:
        return list(self.networks)[: int(self.n_active)]  # type: ignore[return-value]

    @torch.no_grad()
    def activate(self, count: int, noise: float | None, generator: torch.Generator) -> None:
        """Use `count` networks. Unless `noise` is None, each new one starts as a perturbed copy of the first."""
        if noise is not None:
            for network in list(self.networks)[int(self.n_active) : count]:
                for parameter, trained in zip(network.parameters(), self.networks[0].parameters(), strict=True):
                    perturbation = torch.randn(trained.shape, generator=generator).to(trained)
                    parameter.copy_(trained + noise * trained.square().mean().sqrt() * perturbation)
        self.n_active.fill_(count)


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
