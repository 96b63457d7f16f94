"""The value function, whose advantages weight the score gradient."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from curvrl.agents.algorithms.base import Critic
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import Runs, actor_batch
from curvrl.agents.natural_step.fisher import linearise, parameters_behind
from curvrl.agents.natural_step.objective import Objective, smaller_fisher
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.dense.stack import descend
from curvrl.envs.worlds.batches import each

_MAX_WEIGHT = 2.0  # bounds the variance that a few unlikely actions can add


class ValueCritic(Critic):
    """
    Attributes:
        given: the newest rollout's advantages and returns, where the user has set them.
    """

    given: tuple[np.ndarray, np.ndarray] | None = None

    def last_layers(self, policy: Policy) -> Sequence[nn.Linear]:
        """None where a policy may do more with that layer's output than hand it on."""
        network = policy.network
        is_last = (policy.plain and policy.plain.value) or type(
            network
        ).predict_values is ActorCriticPolicy.predict_values
        return [network.value_net] if is_last and isinstance(network.value_net, nn.Linear) else []

    def observe(self, policy: Policy, buffer: ReplayBuffer, goes_on: np.ndarray, schedule: Schedule) -> None:
        self.given = None
        super().observe(policy, buffer, goes_on, schedule)

    def objective(
        self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator
    ) -> Objective:
        # Earlier rollouts would lack the user's edit.
        rollouts = [Runs.of(buffer, rows) for rows in buffer.recent[: -2 if self.given else None : -1]]
        batches = [actor_batch(policy, buffer, runs, schedule.recipe.sub_sampling_factor) for runs in rollouts]
        inputs = Inputs._make(
            None if own[0] is None else each(lambda *all: torch.cat(all), *own)
            for own in zip(*(own for own, _ in batches), strict=True)
        )
        actor, head = linearise(policy, inputs), policy.head
        rows = np.concatenate([runs.rows[places] for runs, (_, places) in zip(rollouts, batches, strict=True)])
        actions = torch.as_tensor(buffer.read("actions", rows)).to(actor.params)
        present = head.log_prob(actor.outputs, actions)
        before = buffer.read("log_probs", rows)
        if policy.network.squash_output:  # SB3 counts the slope of its tanh, and a head does not
            before = before + np.log(1 + 1e-6 - np.square(actions.numpy(force=True))).sum(1)
        ratios = np.exp(np.minimum(present.numpy(force=True) - before, math.log(_MAX_WEIGHT)))

        found, start = [], 0
        for runs, (_, places) in zip(rollouts, batches, strict=True):
            # V-trace cuts the trace where an action has become less likely. The newest rollout lags by one update
            # at most, and cutting its traces would slow the critic's learning.
            cuts = np.ones(runs.rows.shape, np.float32)
            if start:
                cuts[places] = np.minimum(ratios[start : start + len(places[0])], 1)
            estimate = self.estimate(policy, buffer, runs, schedule, cuts)
            advantages = estimate.advantages
            if not start:
                advantages, returns = self.given or (advantages, advantages + estimate.values)
                self._note(runs, estimate.values, returns)
            found.append(advantages[places])
            start += len(found[-1])
        self._actor_parameters = actor.layout.parameters
        weights, gains = (torch.as_tensor(own).to(present) for own in (ratios / ratios.mean(), np.concatenate(found)))
        gains = gains / (self.scale.size or 1)
        if schedule.recipe.normalize_advantage and len(gains) > 1:
            gains = (gains - (weights * gains).mean()) / (gains.std() + 1e-8)
        fisher, weighted = smaller_fisher(actor, inputs.size, batches[0][0].size, schedule, random), weights * gains
        return Objective(
            policy,
            actor,
            fisher,
            lambda outputs: weighted * (head.log_prob(outputs, actions) - present).exp(),
            schedule,
        )

    @contextmanager
    def fitting(
        self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator
    ) -> Iterator[None]:
        yield  # afterwards, since the step may change an extractor that the two share
        (rows, returns), size = self._targets, schedule.recipe.batch_size
        orders = [random.permutation(len(rows)) for _ in range(schedule.critic_work)]
        if not (batches := [order[start : start + size] for order in orders for start in range(0, len(rows), size)]):
            return
        raw, states = buffer.read("observations", rows), buffer.read("states", rows)
        with self.in_own_unit(policy) as unit:
            if policy.plain and policy.plain.value:
                inputs, first = policy.critic_inputs(raw, states), np.zeros(len(rows), int)
                policy.plain.value.regress(policy.network.optimizer, inputs, returns / unit, first, batches)
            else:
                self._fit_any(policy, policy.tensors(raw), states, returns / unit, batches, unit)

    def _fit_any(
        self, policy: Policy, observations: Any, states: np.ndarray, targets: np.ndarray, batches: Any, unit: float
    ) -> None:
        network, shared = policy.network, None
        wanted, kept = (torch.as_tensor(own, device=network.device) for own in (targets, states))
        divisor = 1 if self.last_layers(policy) else unit
        if network.share_features_extractor and type(network).predict_values is ActorCriticPolicy.predict_values:
            with torch.no_grad():  # the extractor is the actor's, so its features are the same in every epoch
                shared = network.extract_features(observations)

        def errors(rows: Tensor | slice) -> Tensor:
            with policy.remembering(kept[rows]):
                if isinstance(shared, Tensor):
                    values = network.value_net(network.mlp_extractor.forward_critic(shared[rows]))
                else:
                    values = network.predict_values(each(lambda part: part[rows], observations))
            return values.flatten() / divisor - wanted[rows]

        taken = {id(own) for own in self._actor_parameters}
        descend(
            network.optimizer,
            [own for own in parameters_behind([errors(slice(2))], network) if id(own) not in taken],
            errors,
            batches,
        )

    def _note(self, runs: Runs, values: np.ndarray, returns: np.ndarray) -> None:
        values, returns = values[runs.is_step], returns[runs.is_step]
        self._targets, errors = (runs.rows[runs.is_step], returns), (returns - values).astype(float)
        spread = float(returns.var(dtype=float))
        self.stats = {"train/value_loss": float(np.square(errors).mean())}
        self.stats["train/explained_variance"] = 1 - float(errors.var()) / spread if spread else math.nan
