"""A Q function fitted from replay, through which the gradient reaches the actor: `∇ Q(s, tanh(μ + σε))`."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.critic import Critic, with_smaller_fisher
from curvrl.agents.experience import Experience, time_limits
from curvrl.agents.fisher import linearise
from curvrl.agents.heads import SquashedGaussian
from curvrl.agents.networks import features
from curvrl.agents.objective import Objective, Terms
from curvrl.agents.policy import ACTIVATIONS, Policy
from curvrl.agents.recipe import Recipe
from curvrl.agents.replay import Replay
from curvrl.agents.twin_q import TwinQ
from curvrl.providers.base import to_device

_FIRST_UPDATES = 20  # only fill the replay
_SPAN, _SPAN_SHARE = 3, 0.15  # steps of reward in a target, and the share of a run after which it has one fewer
_GAMMA_WITH_ENDINGS = 0.99
_TARGET_RATE = 0.1
_SETTLED_ROWS, _MOST_HASTE = 200_000, 6
_REWARD_SIZE = 0.1  # the root mean square that the first rewards are scaled to
_FIRST_ENTROPY_WEIGHT, _ENTROPY_RATE = 0.01, 0.02


class QCritic(Critic):
    """Once an episode has terminated it is wary, as a fall costs all that would follow.

    It then believes the lower of its two networks and looks further ahead. Elsewhere that only slows learning.
    """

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
        self._is_wary, self._gamma = False, 0.0

    def take_in(self, experience: Experience, terms: Terms) -> bool:
        rollout, _ = experience.kept[-1]
        (cut_steps, _), _ = time_limits(rollout)
        self._is_wary |= int(rollout.dones.sum()) > len(cut_steps)
        least = _GAMMA_WITH_ENDINGS if self._is_wary and terms.recipe.adapt_horizon else 0
        self._gamma = max(experience.buffer.gamma, least)
        span = _SPAN if self._is_wary else max(_SPAN - int(terms.progress / _SPAN_SHARE), 1)
        self.replay.add(rollout, self._gamma, span)
        if len(self.replay) < min(_FIRST_UPDATES * rollout.rewards.size, terms.recipe.replay_size // 2, 10_000):
            return False
        if self._reward_scale is None:
            rewards = self.replay.sample(len(self.replay), terms.random).rewards / span
            self._reward_scale = _REWARD_SIZE / (float(np.sqrt(np.mean(rewards**2))) or _REWARD_SIZE)
        return True

    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective:
        inputs = _inputs(policy, self.replay.sample(2 * terms.recipe.batch_size, terms.random).observations)
        actor = with_smaller_fisher(linearise(policy, inputs), policy, inputs, None, len(inputs), terms)
        seen = features(policy.network, inputs)
        noise = self._noise(seen, terms.random)
        # The weight rises while the policy has less entropy than it should.
        actions, log_probs = SquashedGaussian.sample(actor.outputs, noise)
        entropy, last = -float(log_probs.mean()) / self._actions, terms.recipe.target_entropy
        target = last * terms.progress if terms.recipe.anneal and last < 0 else last
        self._entropy_weight *= math.exp(_ENTROPY_RATE * np.clip(target - entropy, -1, 1))
        # A step moves the actions by a fraction of their noise, so Q's slopes serve the line search too.
        with torch.enable_grad():
            (slopes,) = torch.autograd.grad(self.q(seen, actions.requires_grad_()).mean(0).sum(), actions)

        def soft_value(outputs: tuple[Tensor, ...]) -> Tensor:
            moved, log_probs = SquashedGaussian.sample(outputs, noise)
            return (slopes * moved).sum(-1) - self._entropy_weight * log_probs

        return Objective(policy, actor, soft_value, terms.bonus)

    def fit(self, policy: Policy, terms: Terms) -> None:
        share = 1 if callable(terms.recipe.learning_rate) else math.sqrt(terms.recipe.annealed(1, terms.progress))
        self._optimizer.param_groups[0]["lr"] = share * policy.network.optimizer.param_groups[0]["lr"]
        self._unfinished = partial(self._fit, policy, terms)

    def stats(self, experience: Experience) -> dict[str, float]:
        return {
            "train/value_loss": self._loss,
            "train/entropy_weight": self._entropy_weight,
            "train/gamma": self._gamma,
        }

    def state_dict(self) -> dict[str, Any]:
        networks = {name: own.state_dict() for name, own in self._parts().items()}
        numbers = [self._reward_scale, self._entropy_weight]
        return {**networks, "numbers": numbers, "replayed": self.replay.total, "wary": self._is_wary}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self._parts().items():
            own.load_state_dict(to_device(state[name], self.q.weights[0].device))
        self._reward_scale, self._entropy_weight = state["numbers"]
        self._is_wary = state.get("wary", False)
        self.replay.skip_to(state["replayed"])

    def _parts(self) -> dict[str, Any]:
        return {"q": self.q, "target": self._target, "optimizer": self._optimizer}

    def _fit(self, policy: Policy, terms: Terms) -> None:
        network = policy.network
        assert self._reward_scale is not None
        # The actor's step is as long for a young critic as for a sound one, and would follow it into a dead end.
        haste = np.clip(math.sqrt(_SETTLED_ROWS / self.replay.total), 1, _MOST_HASTE)
        for _ in range(round(haste * terms.recipe.n_critic_updates)):
            batch = self.replay.sample(terms.recipe.batch_size, terms.random)
            actions, rewards, discounts = (torch.tensor(column, device=network.device) for column in batch[1:4])
            with torch.no_grad():
                seen, following = (
                    features(network, _inputs(policy, own)) for own in (batch.observations, batch.following)
                )
                outputs = (network.action_net(network.mlp_extractor.forward_actor(following)),)
                next_actions, log_probs = SquashedGaussian.sample(outputs, self._noise(following, terms.random))
                both = self._target(following, next_actions)
                future = (both.amin(0) if self._is_wary else both.mean(0)) - self._entropy_weight * log_probs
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
