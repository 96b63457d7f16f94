"""The off-policy learner: a Q critic fitted from replay, and an actor that takes natural steps on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.agents.algorithms.action_types import action_type_for
from curvrl.agents.algorithms.base import Learner
from curvrl.agents.algorithms.losses import dynamics_loss, lambda_returns, novelty_loss, value_loss, weighted_sum
from curvrl.agents.algorithms.minibatches import Batch, encoder_inputs, shuffled
from curvrl.agents.algorithms.replay_sampler import ReplaySampler, Sequences
from curvrl.agents.algorithms.review import q_beside_returns
from curvrl.agents.algorithms.value_scale import ValueScale
from curvrl.agents.algorithms.weight_decay import AdaptiveWeightDecay
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.exploration.novelty import novelty_bonus
from curvrl.agents.extensions.behavior_bound import BehaviorBound
from curvrl.agents.extensions.behavior_cloning import CloningRegulariser
from curvrl.agents.goals.relabeller import Relabeller
from curvrl.agents.models.critic import Critic, CriticOutputs
from curvrl.agents.models.discrete import DiscreteTable
from curvrl.agents.models.encoders import EncoderInputs, StateEncoder
from curvrl.agents.models.optimizers import ProviderOptimizer, minimize
from curvrl.agents.natural_step.fisher import linearise_on_features
from curvrl.agents.natural_step.objective import Objective, smaller_fisher
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.constants import OFF_POLICY, OffPolicyConstants
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.base import Tensors
from curvrl.curvature.layout import Layout


class OffPolicyLearner(Learner):
    """The learner of `gradient="pathwise"`. Subclass it, and give the class to an agent as `learner_class`.

    Args:
        policy: has the actor, the encoder, and the statistics that standardise observations.
        natural_step: the actor's optimizer.
        critic_optimizer: any torch optimizer of the encoder and the critic, or a `ProviderOptimizer`.

    Attributes:
        auxiliary_heads: the name and size of each further output that a subclass wants from the Q networks.
        relabeller: None unless goals are relabelled.
        behavior_bound: None except in `learn_offline`.
    """

    auxiliary_heads: ClassVar[Mapping[str, int]] = {}
    constants: OffPolicyConstants = OFF_POLICY

    def __init__(
        self,
        policy: Policy,
        buffer: ReplayBuffer,
        natural_step: NaturalStep,
        critic: Critic,
        target_critic: Critic,
        critic_optimizer: torch.optim.Optimizer,
    ) -> None:
        super().__init__(policy, buffer, natural_step)
        self.critic = critic
        self.target_critic = target_critic
        self.critic_optimizer = critic_optimizer
        self.action_type = action_type_for(policy.parts.n_continuous, self._table, self.constants)
        self.value_scale = ValueScale(self.constants)
        self.weight_decay = AdaptiveWeightDecay(self.constants)
        self.cloning = CloningRegulariser(self.constants)
        self.relabeller: Relabeller | None = None
        self.behavior_bound: BehaviorBound | None = None
        self._reviewed_at = 0

    @property
    def encoder(self) -> StateEncoder:
        """From observations to features. The critic's losses train it, and the actor's do not."""
        return self.policy.state_encoder

    def update(self, schedule: Schedule, rng: np.random.Generator) -> Outcome:
        outcome = Outcome()
        self.cloning.follow_run(self.policy, schedule)
        if not self.has_enough_data(schedule):
            return outcome
        sampler = self._prepare(schedule, rng)
        trained = self._trained_parameters(schedule)
        for steps_left in reversed(range(schedule.actor_steps)):
            if schedule.critic_steps:
                self.update_critic(trained, sampler, schedule)
            if schedule.steps >= schedule.actor_starts:
                outcome = self.update_actor(sampler, schedule, is_logged=not steps_left)
        review_interval = min(self.constants.review_interval, schedule.steps // 8)
        if not 0 <= schedule.steps - self._reviewed_at < review_interval:
            self._reviewed_at = schedule.steps
            self.stats |= q_beside_returns(self, schedule, self.constants)
        return outcome

    def update_critic(self, trained: Layout, sampler: ReplaySampler, schedule: Schedule) -> None:
        """Take `schedule.critic_steps` steps on targets that are computed once, and then move the target networks."""
        batch_size = schedule.recipe.batch_size
        length = min(
            round(self.constants.trace_lengths / max(1 - schedule.gae_lambda, 1e-3)), self.constants.longest_sequence
        )
        sequences = sampler.sequences(schedule.critic_steps * batch_size, length)
        networks = self.critic.active
        weights = self.loss_weights(schedule)
        losses: dict[str, Tensor] = {}
        predictions: list[Tensor] = []
        td_targets: list[Tensor] = []

        def total_loss(batch: Batch) -> tuple[Tensor, Tensors]:
            features = self.encoder.drop_privileged(self.encoder(batch.inputs))
            totals = []
            heads = []
            for network in networks:
                outputs = network(features, batch.action)
                losses.update(self.critic_losses(outputs, batch))
                totals.append(weighted_sum(losses, weights))
                heads += outputs.values()
                predictions.append(outputs["q"].detach())
                td_targets.append(batch.td_target)
            return sum(totals[1:], totals[0]), tuple(heads)

        batches = self._minibatches(sequences, schedule, sampler.rng)
        minimize(self.critic_optimizer, trained, [(partial(total_loss, batch), len(batch.reward)) for batch in batches])
        if predictions:
            self._record_fit(torch.cat(predictions), torch.cat(td_targets), losses)
        tau = 1 - (1 - (schedule.recipe.tau or 0)) ** schedule.critic_steps
        for network, target in zip(networks, self.target_critic.active, strict=True):
            polyak_update(network, target, tau)

    def critic_losses(self, outputs: CriticOutputs, batch: Batch) -> dict[str, Tensor]:
        """The losses of one Q network, by name. Each but "value" is logged as `train/NAME_loss`."""
        losses = {"value": value_loss(outputs["q"], batch.td_target)}
        if batch.dynamics_target is not None:
            losses["dynamics"] = dynamics_loss(outputs["dynamics"], batch.dynamics_target)
        if batch.random_features is not None:
            losses["novelty"] = novelty_loss(outputs["novelty"], batch.random_features)
        return losses

    def loss_weights(self, schedule: Schedule) -> dict[str, float]:
        """A loss that is not named here has a weight of 1."""
        return {"dynamics": schedule.recipe.dynamics_coef, "novelty": self.constants.novelty_loss_weight}

    def td_targets(self, sequences: Sequences, rewards: Tensor, schedule: Schedule, rng: np.random.Generator) -> Tensor:
        """The λ-return of each transition, as `(time, batch)`, in the normalised units of `rewards`.

            Gₜ = rₜ + γ(1 - terminatedₜ)((1 - λ)Vₜ₊₁ + λGₜ₊₁),  with λ = 0 at a sequence's last step

        `V` is the lowest Q of the target networks, of which there is one until an episode terminates. Its action comes
        from the actor, or is the best discrete one; a discrete action's reward also gets the action-gap penalty. There
        is no entropy term, and there are no importance weights. The novelty bonus is added to `V` and not to the
        reward, so it counts only where the return bootstraps. `schedule.gae_lambda` is λ.
        """
        legal = self._legal(sequences.inputs, None if sequences.mask is None else sequences.mask.flatten(0, 1))
        if legal.ndim > 2:
            legal = legal.unflatten(0, sequences.features.shape[:2])
        bootstrap = self.action_type.bootstrap(self.target_critic.active, self.policy, sequences, legal, rng)
        next_values = bootstrap.next_values
        if schedule.novelty_coef:
            random_features = self._sb3_policy.random_features(sequences.obs[1:].flatten(0, 1))
            # A terminal state is never trained on, so it would always look new.
            is_counted = torch.as_tensor(sequences.is_valid & ~sequences.terminated).to(rewards).flatten()
            bonus = novelty_bonus(
                bootstrap.outputs["novelty"], random_features, is_counted, self.constants.novelty_clip
            )
            next_values = next_values + schedule.novelty_coef * bonus.view_as(next_values)
        discounts = schedule.gamma * torch.as_tensor(~sequences.terminated).to(rewards)
        lambdas = schedule.gae_lambda * torch.as_tensor(sequences.continues).to(rewards) * bootstrap.keeps_trace
        # A wider gap lets noise swap two actions less often (Bellemare et al., Increasing the Action Gap).
        penalties = schedule.action_gap * bootstrap.disadvantages
        return lambda_returns(rewards - penalties, discounts, next_values, lambdas)

    def update_actor(self, sampler: ReplaySampler, schedule: Schedule, is_logged: bool) -> Outcome:
        """One natural step on the critic's objective."""
        with _frozen(self.critic):
            objective = self.actor_objective(sampler, schedule)
            outcome = Outcome() if schedule.is_waiting else self.natural_step.take(objective, schedule, is_logged)
        if is_logged:
            self.stats["train/entropy_weight"] = self.action_type.entropy_coefficient
            if self.policy.parts.n_continuous:
                self.stats["train/std"] = self.action_type.noise_std(objective.actor.outputs[0])
        return outcome

    def actor_objective(self, sampler: ReplaySampler, schedule: Schedule) -> Objective:
        """The objective on a batch of replayed states, with its gradient and the policy's Fisher matrix there."""
        rng = sampler.rng
        states = sampler.states(self.constants.actor_batches * schedule.recipe.batch_size)
        actor = linearise_on_features(self.policy, Inputs(self.encoder.for_actor(states.features), states.mask))
        legal = self._legal(states.inputs, states.mask)
        critics = self.critic.active
        measure = self.action_type.actor_measure(critics, states.features, legal, actor.outputs, schedule, rng)
        if bound := self.behavior_bound:
            measure = bound.penalised(measure, states.inputs, actor.outputs)
            self.stats |= bound.stats
        if self.cloning.is_active:
            self.action_type.stop_wind_up()
            inherited = self.cloning.inherited_outputs(self.policy, states.inputs)
            cloning = partial(self.action_type.cloning_objective, legal=legal)
            noise_std = self.action_type.noise_std(inherited)
            measure = self.cloning.regularised(measure, cloning, inherited, actor.outputs, schedule, noise_std)
        size = len(states.features)
        fisher = smaller_fisher(actor, size, size, schedule, rng)
        objective = Objective(self.policy, actor, fisher, measure, schedule, self.action_type.newton_share)
        objective.decay_first_layer(schedule.actor_input_decay * schedule.kl_bound**0.5)
        return objective

    def has_enough_data(self, schedule: Schedule) -> bool:
        has_started = schedule.steps >= schedule.learning_starts or self._sb3_policy.is_fitted or schedule.is_waiting
        least = min(schedule.learning_starts, self.constants.least_transitions, self.buffer.buffer_size // 2)
        return bool(has_started) and len(self.buffer) >= least

    def inherit(self, changed: Sequence[Tensor]) -> None:
        if self.policy.may_move_actor(changed):
            self.cloning = CloningRegulariser(self.constants, is_active=True)

    def state_dict(self) -> dict[str, Any]:
        return self.action_type.state_dict() | {
            "cloning": self.cloning.state_dict(),
            "td_noise": self.weight_decay.noise,
            "q_variance": self.weight_decay.signal,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.action_type.load_state_dict(state)
        self.cloning.load_state_dict(state["cloning"], self.policy)
        self.weight_decay.noise = float(state["td_noise"])
        self.weight_decay.signal = float(state["q_variance"])
        self.value_scale = ValueScale(self.constants)

    @property
    def _sb3_policy(self) -> Any:
        """SB3's policy, which holds all that is saved with the weights."""
        return self.policy.network

    def _prepare(self, schedule: Schedule, rng: np.random.Generator) -> ReplaySampler:
        """Update the number of critics, their weight decay and the value scale, and give this update's sampler."""
        if schedule.n_critics > len(self.critic.active):
            generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
            noise = self.constants.twin_noise if self._sb3_policy.is_fitted else None
            self.critic.activate(schedule.n_critics, noise, generator)
            self.target_critic.load_state_dict(self.critic.state_dict())
        if isinstance(self.critic_optimizer, ProviderOptimizer):
            self._adapt_to_noise(schedule)
        self.buffer.outdated = self._outdated_rows(schedule)
        if self.relabeller:
            self.relabeller.check(self.buffer, rng)
            self.stats["train/relabels_goals"] = float(self.relabeller.is_on)
        sampler = ReplaySampler(self.buffer, self.policy, schedule, rng, self.relabeller)
        if self._normalises(schedule):
            self.value_scale.update(sampler)
            self._sb3_policy.value_units.offset.fill_(self.value_scale.offset(schedule.gamma))
            self._sb3_policy.value_units.scale.fill_(self.value_scale.scale)
            sampler = replace(sampler, reward_bounds=self.value_scale.reward_bounds)
        self.stats |= {
            "train/n_critics": len(self.critic.active),
            "train/actor_input_decay": schedule.actor_input_decay,
            "train/outdated_transitions": self.buffer.outdated,
            "train/novelty_coef": schedule.novelty_coef,
            "train/value_offset": float(self._sb3_policy.value_units.offset),
            "train/value_scale": float(self._sb3_policy.value_units.scale),
        }
        return sampler

    def _adapt_to_noise(self, schedule: Schedule) -> None:
        """Where the targets are mostly noise, decay the critic's weights more, and average over more minibatches."""
        added = self.weight_decay.value(schedule.recipe.adaptive_weight_decay, len(self.buffer))
        group = self.critic_optimizer.param_groups[0]
        group["weight_decay"] = schedule.recipe.critic_weight_decay + added
        group["lr"] = schedule.learning_rate / (1 + added)
        self.stats["train/critic_weight_decay"] = group["weight_decay"]

    def _outdated_rows(self, schedule: Schedule) -> int:
        """Once most steps are rewarded, those from before any reward may contradict them, and teach little else."""
        if not (schedule.recipe.forget_unrewarded and self.buffer.recent) or self.relabeller:
            return 0
        newest = self.buffer.recent[-1]
        if np.mean(self.buffer.read("rewards", newest) != 0) <= 0.5:
            return 0
        return min(self.buffer.unrewarded_start(), int(newest.min()) - self.buffer.first)

    def _normalises(self, schedule: Schedule) -> bool:
        """A VecNormalize scales the rewards, but leaves their offset."""
        return schedule.recipe.normalize or self.policy.vec_normalize is not None

    def _trained_parameters(self, schedule: Schedule) -> Layout:
        """While an inherited actor waits, so does the encoder that it reads."""
        modules = nn.ModuleList([self.encoder, *self.critic.active])
        trained = modules[1:] if schedule.is_waiting else modules
        return Layout(modules, [parameter for parameter in trained.parameters() if parameter.requires_grad])

    @property
    def _table(self) -> DiscreteTable:
        return self.critic.active[0].discrete

    def _legal(self, inputs: EncoderInputs, masks: Tensor | None) -> Tensor:
        """The discrete actions' values that may be chosen in these states, as `DiscreteTable.legal` gives them."""
        legal = self._table.legal(masks)
        return self.behavior_bound.restrict(inputs, legal) if self.behavior_bound else legal

    @torch.no_grad()
    def _minibatches(self, sequences: Sequences, schedule: Schedule, rng: np.random.Generator) -> list[Batch]:
        """The sequences' transitions with their targets, shuffled."""
        rewards = sequences.reward
        if self._normalises(schedule):
            rewards = self.value_scale.normalise(rewards, sequences.terminated, schedule.gamma)
        reward = torch.as_tensor(rewards).to(sequences.obs)
        td_target = self.td_targets(sequences, reward, schedule, rng)
        groups = shuffled(sequences, schedule.critic_steps, schedule.recipe.batch_size, rng)

        indices = torch.as_tensor(np.concatenate(groups), device=reward.device)
        terminated = torch.as_tensor(sequences.terminated, device=reward.device)
        columns = sequences.obs[:-1], sequences.action[:-1], reward, sequences.obs[1:], terminated, td_target
        obs, action, reward, next_obs, terminated, td_target = (
            column.flatten(0, 1).index_select(0, indices) for column in columns
        )
        dynamics = self._sb3_policy.dynamics_target
        random_features = self._sb3_policy.random_features
        whole = (
            *(obs, action, reward, next_obs, terminated, td_target),
            dynamics and dynamics(obs, next_obs, reward, self.constants.statistics_rate),
            random_features and random_features(obs),
        )
        sizes = [len(group) for group in groups]
        parts = [[None] * len(groups) if column is None else column.split(sizes) for column in whole]
        if self.encoder.is_identity:
            inputs = [EncoderInputs(part) for part in obs.split(sizes)]
        else:
            inputs = [encoder_inputs(sequences, group) for group in groups]
        return [Batch._make(minibatch) for minibatch in zip(inputs, *parts, strict=True)]

    def _record_fit(self, q: Tensor, td_target: Tensor, last_losses: dict[str, Tensor]) -> None:
        """`q` and `td_target` cover all minibatches and networks, and `last_losses` only the last of each."""
        self._sb3_policy.is_fitted.fill_(1)
        self.weight_decay.observe(q, td_target)
        self.stats |= {f"train/{name}_loss": float(loss.detach()) for name, loss in last_losses.items()}
        # As in SB3, this is the mean squared TD error in the reward's units, whatever loss the critic minimises.
        scale = float(self._sb3_policy.value_units.scale)
        self.stats["train/value_loss"] = scale**2 * float((q - td_target).square().mean())


@torch.no_grad()
def polyak_update(source: nn.Module, target: nn.Module, tau: float) -> None:
    for parameter, target_parameter in zip(source.parameters(), target.parameters(), strict=True):
        target_parameter.lerp_(parameter, tau)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """Gradients pass through the module to its inputs, and none is computed for its weights."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
