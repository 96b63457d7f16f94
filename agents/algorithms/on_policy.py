"""The on-policy learner: NPG and TRPO as in the papers, with a value function whose advantages weight the score."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from curvrl.agents.algorithms.base import Learner
from curvrl.agents.algorithms.losses import value_loss
from curvrl.agents.algorithms.return_scale import ReturnScale
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import RowSequences, actor_batch
from curvrl.agents.models.in_parts import in_parts
from curvrl.agents.models.optimizers import minimize
from curvrl.agents.natural_step.fisher import linearise, parameters_behind
from curvrl.agents.natural_step.objective import Objective, smaller_fisher
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.base import Tensors
from curvrl.curvature.layout import Layout
from curvrl.envs.worlds.batches import map_arrays

_MAX_WEIGHT = 2.0  # clipping the importance weights bounds the variance that a few unlikely actions can add
_FITS_WHILE_WAITING = 8  # each fit of the critic propagates values back only as far as the GAE trace reaches
_SCALE_SLACK = 4.0  # the factor by which a first rollout may underestimate the return scale


class OnPolicyLearner(Learner):
    """The learner of `gradient="score"`.

    Its value network predicts in the reward's units. While it is fitted, its output is rescaled by the returns' spread.

    Attributes:
        unit: the reward that a value of 1 stands for until the next rollout; None while values have no scale yet.
        given: the newest rollout's advantages and returns, where the user has set them.
    """

    def __init__(self, policy: Policy, buffer: ReplayBuffer, natural_step: NaturalStep) -> None:
        super().__init__(policy, buffer, natural_step)
        self.scale = ReturnScale()
        self.unit: float | None = None
        self.given: tuple[np.ndarray, np.ndarray] | None = None
        self._earlier_size = 0.0  # the return scale of the last environment, until the new one's is known

    def update(self, schedule: Schedule, rng: np.random.Generator) -> Outcome:
        outcome = Outcome()
        n_steps = schedule.actor_steps * (_FITS_WHILE_WAITING if schedule.is_waiting else 1)
        for steps_left in reversed(range(n_steps)):
            objective = self.actor_objective(schedule, rng)
            if not schedule.is_waiting:
                outcome = self.natural_step.take(objective, schedule, is_logged=not steps_left)
            # The critic comes second, since the actor's step may change an extractor that the two share.
            self.update_critic(objective.actor.layout.parameters, schedule, rng)
        return outcome

    def actor_objective(self, schedule: Schedule, rng: np.random.Generator) -> Objective:
        """The mean of the probability ratio times the advantage, over the newest rollout and any that are reused."""
        policy = self.policy
        buffer = self.buffer
        # If the user has set the newest rollout's advantages, earlier rollouts would lack that edit.
        used_rows = buffer.recent[-1:] if self.given else buffer.recent
        rollouts = [RowSequences.of(buffer, rows) for rows in reversed(used_rows)]
        stride = schedule.recipe.sub_sampling_factor
        batches = [actor_batch(policy, buffer, runs, stride, like=rollouts[0]) for runs in rollouts]
        inputs = Inputs._make(
            None if column[0] is None else map_arrays(lambda *parts: torch.cat(parts), *column)
            for column in zip(*(batch for batch, _ in batches), strict=True)
        )
        actor = linearise(policy, inputs)
        rows = np.concatenate([runs.rows[indices] for runs, (_, indices) in zip(rollouts, batches, strict=True)])
        actions = torch.as_tensor(buffer.read("actions", rows)).to(actor.params)
        log_probs = policy.head.log_prob(actor.outputs, actions)
        behaviour_log_probs = buffer.read("log_probs", rows)
        if policy.network.squash_output:  # SB3 counts the derivative of its tanh, and a head does not
            behaviour_log_probs = behaviour_log_probs + np.log(1 + 1e-6 - np.square(actions.numpy(force=True))).sum(1)
        ratios = np.exp(np.minimum(log_probs.numpy(force=True) - behaviour_log_probs, math.log(_MAX_WEIGHT)))
        if (is_deterministic := buffer.read("is_deterministic", rows)) is not None:
            ratios[is_deterministic] = 0  # those actions are no samples of the policy

        estimates = self._advantages(rollouts, [indices for _, indices in batches], ratios, schedule)
        advantages = torch.as_tensor(estimates).to(log_probs) / (self.scale.size or 1)
        weights = torch.as_tensor(ratios / (ratios.mean() or 1)).to(log_probs)
        if schedule.recipe.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - (weights * advantages).mean()) / (advantages.std() + 1e-8)
        weighted_advantages = weights * advantages

        def surrogate(outputs: Tensors) -> Tensor:
            return weighted_advantages * (policy.head.log_prob(outputs, actions) - log_probs).exp()

        fisher = smaller_fisher(actor, inputs.size, batches[0][0].size, schedule, rng)
        return Objective(policy, actor, fisher, surrogate, schedule)

    def update_critic(self, actor_parameters: Sequence[Tensor], schedule: Schedule, rng: np.random.Generator) -> None:
        """Fit the value network to the newest rollout's returns. No parameter of the actor moves."""
        rows, returns = self._targets
        network = self.policy.network
        orders = [
            torch.as_tensor(rng.permutation(len(rows)), device=network.device) for _ in range(schedule.critic_steps)
        ]
        minibatches = [indices for order in orders for indices in order.split(schedule.recipe.batch_size)]
        if not minibatches:
            return
        with self._in_normalised_units() as unit:
            predict, parameters = self._value_function(rows, unit)
            targets = self.policy.as_tensor(returns / unit)

            def loss(indices: Tensor) -> tuple[Tensor, Tensors]:
                values = predict(indices)
                return value_loss(values, targets.index_select(0, indices)), (values,)

            actor_ids = {id(parameter) for parameter in actor_parameters}
            trained = Layout(network, [weight for weight in parameters if id(weight) not in actor_ids])
            minimize(network.optimizer, trained, [(partial(loss, indices), len(indices)) for indices in minibatches])

    def observe(self, continues: np.ndarray, schedule: Schedule) -> None:
        """Update the return scale, and rescale the value network if the reward's unit is new or has changed."""
        self.given = None
        if schedule.recipe.normalize:
            self.scale.add(super().rewards(self.buffer.recent[-1], schedule), continues, schedule.gamma)
        size = self.scale.size if schedule.recipe.normalize else 1.0
        factor = size if self.unit is None else self.unit
        if size and self._earlier_size:  # values that dwarf the new returns would take long to unlearn
            factor *= min(_SCALE_SLACK * size / self._earlier_size, 1)
            self._earlier_size = 0.0
        if factor:
            self._multiply_values(factor)
            self.unit = 1.0

    def rewards(self, rows: np.ndarray, schedule: Schedule) -> np.ndarray:
        return self.scale.clipped(super().rewards(rows, schedule))

    def inherit(self, changed: Sequence[Tensor]) -> None:
        output_layer = self._output_layer()
        if output_layer and any(weight is output_layer.weight for weight in changed):
            self.unit = self.unit or 1.0

    def forget_reward_scale(self) -> None:
        self._earlier_size = self.scale.size
        self.scale = ReturnScale()

    def multiply_reward_unit(self, factor: float) -> None:
        self.unit = self.unit and self.unit * factor

    def state_dict(self) -> dict[str, Any]:
        return {"unit": self.unit, "rewards": self.scale.rewards.state_dict(), "sums": self.scale.sums.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unit = state["unit"]
        self.scale = ReturnScale()
        self.scale.rewards.load_state_dict(state["rewards"])
        self.scale.sums.load_state_dict(state["sums"])

    def _advantages(
        self,
        rollouts: list[RowSequences],
        samples: list[tuple[np.ndarray, ...]],
        ratios: np.ndarray,
        schedule: Schedule,
    ) -> np.ndarray:
        """The advantages of each rollout's `samples`, newest first. Also sets the critic's targets from the newest."""
        parts = []
        start = 0
        for runs, indices in zip(rollouts, samples, strict=True):
            is_newest = start == 0
            # V-trace cuts the trace where an action has become less likely. The newest rollout lags by one update
            # at most, and cutting its traces would slow the critic's learning.
            trace_cuts = np.ones(runs.rows.shape, np.float32)
            if not is_newest:
                trace_cuts[indices] = np.minimum(ratios[start : start + len(indices[0])], 1)
            estimate = self.estimate(runs, schedule, trace_cuts)
            advantages = estimate.advantages
            if is_newest:
                advantages, returns = self.given or (advantages, advantages + estimate.values)
                self._set_targets(runs, estimate.values, returns)
            parts.append(advantages[indices])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _set_targets(self, runs: RowSequences, values: np.ndarray, returns: np.ndarray) -> None:
        """Keep `returns` as the critic's targets, and log how well `values` predict them."""
        returns = returns[runs.is_transition]
        self._targets = runs.rows[runs.is_transition], returns
        errors = (returns - values[runs.is_transition]).astype(float)
        variance = float(returns.var(dtype=float))
        self.stats = {"train/value_loss": float(np.square(errors).mean())}
        self.stats["train/explained_variance"] = 1 - float(errors.var()) / variance if variance else math.nan

    def _value_function(self, rows: np.ndarray, unit: float) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
        """A function from indices into `rows` to their values in this `unit`, and the parameters that it trains."""
        policy = self.policy
        network = policy.network
        raw_obs = self.buffer.read("observations", rows)
        states = self.buffer.read("states", rows)
        if policy.plain and (value_network := policy.plain.value):
            inputs = policy.as_tensor(policy.critic_inputs(raw_obs, states))
            trainable: list[Tensor] = [weight for weight in value_network.parameters() if weight.requires_grad]
            return lambda indices: value_network(inputs.index_select(0, indices)).squeeze(1), trainable

        obs = policy.tensors(raw_obs)
        hidden_states = torch.as_tensor(states, device=network.device)
        divisor = 1 if self._output_layer() else unit
        shared_features = None
        if network.share_features_extractor and type(network).predict_values is ActorCriticPolicy.predict_values:
            with torch.no_grad():  # the extractor is the actor's, so its features are the same in every epoch
                shared_features = in_parts(network.extract_features, obs)  # type: ignore[arg-type]

        def predict(indices: Tensor | slice) -> Tensor:
            with policy.from_hidden_state(hidden_states[indices]):
                if isinstance(shared_features, Tensor):
                    values = network.value_net(network.mlp_extractor.forward_critic(shared_features[indices]))
                else:
                    values = network.predict_values(map_arrays(lambda part: part[indices], obs))
            return values.flatten() / divisor

        return predict, parameters_behind([predict(slice(2))], network)

    def _output_layer(self) -> nn.Linear | None:
        """The value network's last layer. None if a custom policy may transform that layer's output."""
        network = self.policy.network
        is_last = type(network).predict_values is ActorCriticPolicy.predict_values
        return network.value_net if is_last and isinstance(network.value_net, nn.Linear) else None

    def _multiply_values(self, factor: float) -> None:
        if factor != 1 and (output_layer := self._output_layer()):
            for parameter in output_layer.parameters():
                parameter.data *= factor

    @contextmanager
    def _in_normalised_units(self) -> Iterator[float]:
        """A context in which the value network's outputs are divided by the return scale, which it yields."""
        size = self.scale.size or 1.0
        self._multiply_values(1 / size)
        try:
            yield size
        finally:
            self._multiply_values(size)
