"""A Q function fitted from replay, through which the gradient reaches the actor: `∇ Q(s, tanh(μ + σε))`."""

import copy
import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.agents.critic import Critic, with_smaller_fisher
from curvrl.agents.experience import Experience
from curvrl.agents.fisher import linearise
from curvrl.agents.heads import SquashedGaussian
from curvrl.agents.networks import features
from curvrl.agents.objective import Objective, Terms
from curvrl.agents.policy import ACTIVATIONS, Policy
from curvrl.agents.recipe import Recipe
from curvrl.agents.replay import Replay
from curvrl.providers.base import to_device

_FIRST_UPDATES = 20  # only fill the replay
_SPAN = 3  # steps of reward in a target
_TARGET_RATE = 0.05
_REWARD_SIZE = 0.1  # the root mean square that the first rewards are scaled to
_FIRST_ENTROPY_WEIGHT, _ENTROPY_RATE = 0.01, 0.05


class TwinQ(nn.Module):
    """Two networks with LayerNorm, computed as one batch."""

    def __init__(self, inputs: int, layers: tuple[int, ...], activation: type[nn.Module]) -> None:
        super().__init__()
        shapes = list(itertools.pairwise((inputs, *layers, 1)))
        self.weights = nn.ParameterList(torch.empty(2, a, b).uniform_(-(a**-0.5), a**-0.5) for a, b in shapes)
        self.biases = nn.ParameterList(torch.empty(2, 1, b).uniform_(-(a**-0.5), a**-0.5) for a, b in shapes)
        self.activation = activation()

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        values = torch.cat([observations, actions], -1).expand(2, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                values = self.activation(nn.functional.layer_norm(values, values.shape[-1:]))
            values = torch.baddbmm(bias, values, weight)
        return values[..., 0]


class QCritic(Critic):
    def __init__(self, policy: Policy, recipe: Recipe) -> None:
        observed, self._actions = (
            math.prod(space.shape or ()) for space in (policy.observation_space, policy.action_space)
        )
        self.replay = Replay(observed, self._actions, recipe.replay_size)
        activation = ACTIVATIONS[recipe.critic_activation or "relu"]
        self.q = TwinQ(observed + self._actions, recipe.critic_layers or (), activation).to(policy.network.device)
        self._target = copy.deepcopy(self.q).requires_grad_(False)
        self._optimizer = torch.optim.AdamW(self.q.parameters(), weight_decay=recipe.critic_weight_decay, fused=True)
        self._reward_scale: float | None = None
        self._entropy_weight, self._loss = _FIRST_ENTROPY_WEIGHT, 0.0

    def take_in(self, experience: Experience, terms: Terms) -> bool:
        rollout, _ = experience.kept[-1]
        self.replay.add(rollout, experience.buffer.gamma, _SPAN)
        if len(self.replay) < min(_FIRST_UPDATES * rollout.rewards.size, terms.recipe.replay_size // 2, 10_000):
            return False
        if self._reward_scale is None:
            rewards = self.replay.sample(len(self.replay), terms.random).rewards / _SPAN
            self._reward_scale = _REWARD_SIZE / (float(np.sqrt(np.mean(rewards**2))) or _REWARD_SIZE)
        return True

    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective:
        inputs = _inputs(policy, self.replay.sample(2 * terms.recipe.batch_size, terms.random).observations)
        actor = with_smaller_fisher(linearise(policy, inputs), policy, inputs, None, len(inputs), terms)
        seen = features(policy.network, inputs)
        noise = self._noise(seen, terms.random)
        # The weight rises while the policy has less entropy than it should.
        entropy = -float(SquashedGaussian.sample(actor.outputs, noise)[1].mean()) / self._actions
        self._entropy_weight *= math.exp(_ENTROPY_RATE * np.clip(terms.recipe.target_entropy - entropy, -1, 1))

        def soft_value(outputs: tuple[Tensor, ...]) -> Tensor:
            actions, log_probs = SquashedGaussian.sample(outputs, noise)
            return self.q(seen, actions).mean(0) - self._entropy_weight * log_probs

        return Objective(policy, actor, soft_value, terms.bonus)

    def fit(self, policy: Policy, terms: Terms) -> None:
        self._optimizer.param_groups[0]["lr"] = policy.network.optimizer.param_groups[0]["lr"]
        self._unfinished = partial(self._fit, policy, terms)

    def stats(self, experience: Experience) -> dict[str, float]:
        return {"train/value_loss": self._loss, "train/entropy_weight": self._entropy_weight}

    def state_dict(self) -> dict[str, Any]:
        networks = {name: own.state_dict() for name, own in self._parts().items()}
        return {**networks, "numbers": [self._reward_scale, self._entropy_weight], "replayed": self.replay.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self._parts().items():
            own.load_state_dict(to_device(state[name], self.q.weights[0].device))
        self._reward_scale, self._entropy_weight = state["numbers"]
        self.replay.skip_to(state["replayed"])

    def _parts(self) -> dict[str, Any]:
        return {"q": self.q, "target": self._target, "optimizer": self._optimizer}

    def _fit(self, policy: Policy, terms: Terms) -> None:
        network = policy.network
        assert self._reward_scale is not None
        for _ in range(terms.recipe.n_critic_updates):
            batch = self.replay.sample(terms.recipe.batch_size, terms.random)
            actions, rewards, discounts = (torch.tensor(column, device=network.device) for column in batch[1:4])
            with torch.no_grad():
                seen, following = (
                    features(network, _inputs(policy, own)) for own in (batch.observations, batch.following)
                )
                outputs = (network.action_net(network.mlp_extractor.forward_actor(following)),)
                next_actions, log_probs = SquashedGaussian.sample(outputs, self._noise(following, terms.random))
                future = self._target(following, next_actions).amin(0) - self._entropy_weight * log_probs
            loss = (self.q(seen, actions) - (self._reward_scale * rewards + discounts * future)).square().mean()
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            with torch.no_grad():
                for lagging, own in zip(self._target.parameters(), self.q.parameters(), strict=True):
                    lagging.lerp_(own, _TARGET_RATE)
            self._loss = float(loss.detach())

    def _noise(self, seen: Tensor, random: np.random.Generator) -> Tensor:
        return torch.as_tensor(random.standard_normal((len(seen), self._actions), np.float32), device=seen.device)


def _inputs(policy: Policy, rows: np.ndarray) -> Any:
    return policy.inputs(policy.seen(rows.reshape(-1, *policy.observation_space.shape or ())))
