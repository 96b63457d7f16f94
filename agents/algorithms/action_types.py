"""All that differs between continuous, discrete and mixed actions in the off-policy learner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from curvrl.agents.algorithms.replay_sampler import Sequences
from curvrl.agents.models.critic import CriticOutputs
from curvrl.agents.models.discrete import DiscreteTable, restricted
from curvrl.agents.natural_step.objective import Measure
from curvrl.agents.policy.heads import SquashedGaussian
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.constants import OffPolicyConstants
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.base import Tensors


class Bootstrap(NamedTuple):
    """What the target networks make of some sequences. All but `outputs` are `(time, batch)`, or one number.

    Attributes:
        next_values: the value of each transition's next state.
        outputs: the first target network's heads at those states, with a row for each.
        keeps_trace: whether the return may go on through the action that was taken in the next state.
        disadvantages: how far the Q of each transition's discrete actions lies below that of the best ones.
    """

    next_values: Tensor
    outputs: CriticOutputs
    keeps_trace: Tensor | bool = True
    disadvantages: Tensor | float = 0.0


class ActionType(ABC):
    """
    Attributes:
        entropy_coefficient: `α`, in the critic's normalised units. It adapts so that the entropy meets its target.
        newton_share: if the Fisher matrix is the objective's Hessian, the share of Newton's step that may be taken.
    """

    entropy_coefficient: float
    newton_share: float | None = None

    @abstractmethod
    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, sequences: Sequences, legal: Tensor, rng: np.random.Generator
    ) -> Bootstrap:
        """`targets` are the target Q networks, and `legal` is as `DiscreteTable.legal` gives it."""

    @abstractmethod
    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        legal: Tensor,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        """Adapt `α` to the actor's present `outputs`, and give its objective as a function of its outputs."""

    @abstractmethod
    def cloning_objective(self, outputs: Tensor, inherited: Tensor, legal: Tensor) -> Tensor:
        """For each row, what is highest where the actor's `outputs` give the actions of the `inherited` ones."""

    def noise_std(self, outputs: Tensor) -> float:
        """The mean std of the continuous actions before they are squashed, or 0 if there are none."""
        return 0.0

    def stop_wind_up(self) -> None:  # noqa: B027
        """Called while the actor is held, so that its entropy cannot follow `α`."""

    def state_dict(self) -> dict[str, float]:
        return {"entropy_coefficient": self.entropy_coefficient}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.entropy_coefficient = float(state["entropy_coefficient"])


def action_type_for(n_continuous: int, table: DiscreteTable, constants: OffPolicyConstants) -> ActionType:
    if not table.count:
        return ContinuousActions(n_continuous, constants)
    return MixedActions(n_continuous, table, constants) if n_continuous else DiscreteActions(table, constants)


class ContinuousActions(ActionType):
    """The actor of Haarnoja et al., Soft Actor-Critic, but on the critics' mean and with no entropy in the targets.

    Attributes:
        most_entropy: an inherited actor's own entropy, above which it is never steered.
    """

    def __init__(self, count: int, constants: OffPolicyConstants) -> None:
        self.count = count
        self.constants = constants
        self.entropy_coefficient = constants.first_entropy_coefficient
        self.most_entropy = 1.0

    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, sequences: Sequences, legal: Tensor, rng: np.random.Generator
    ) -> Bootstrap:
        next_features = sequences.features[1:].flatten(0, 1)
        next_action = self._policy_action(policy, next_features, rng)
        outputs = [target(next_features, next_action) for target in targets]
        next_values = torch.stack([heads["q"] for heads in outputs]).amin(0)
        return Bootstrap(next_values.view(sequences.reward.shape), outputs[0])

    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        legal: Tensor,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        noise = _normal_like(self._mean_and_log_std(outputs[0])[0], rng)
        self._adapt(float(self._sample(outputs, noise)[1].mean()), schedule)
        alpha = self.entropy_coefficient

        def objective(outputs: Tensors) -> Tensor:
            action, entropies = self._sample(outputs, noise)
            q = torch.stack([critic(features, action)["q"] for critic in critics]).mean(0)
            return q + alpha * entropies.sum(1)

        return objective

    def cloning_objective(self, outputs: Tensor, inherited: Tensor, legal: Tensor) -> Tensor:
        """Its gradient at the mean is `action - tanh(mean)`, which does not vanish where tanh saturates.

        The noise may narrow freely, but not widen.
        """
        mean, log_std = self._mean_and_log_std(outputs)
        inherited_mean, inherited_log_std = self._mean_and_log_std(inherited)
        closeness = inherited_mean.tanh() * mean - torch.logaddexp(mean, -mean)
        return (closeness - (log_std - inherited_log_std).relu().square() / 2).sum(1)

    def noise_std(self, outputs: Tensor) -> float:
        return float(self._mean_and_log_std(outputs)[1].exp().mean())

    def stop_wind_up(self) -> None:
        self.entropy_coefficient = min(self.entropy_coefficient, self.constants.first_entropy_coefficient)

    def state_dict(self) -> dict[str, float]:
        return super().state_dict() | {"most_entropy": self.most_entropy}

    def load_state_dict(self, state: dict[str, float]) -> None:
        super().load_state_dict(state)
        self.most_entropy = float(state["most_entropy"])

    def _mean_and_log_std(self, outputs: Tensor) -> Tensors:
        return SquashedGaussian.parts((outputs[:, : 2 * self.count],))

    def _policy_action(self, policy: Policy, features: Tensor, rng: np.random.Generator) -> Tensor:
        mean, log_std = self._mean_and_log_std(policy.actor_outputs(features))
        return torch.addcmul(mean, log_std.exp(), _normal_like(mean, rng)).tanh_()

    def _sample(self, outputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`tanh(μ + σε)`, and an unbiased estimate of each of its dimensions' entropy."""
        mean, log_std = self._mean_and_log_std(outputs[0])
        unsquashed = torch.addcmul(mean, log_std.exp(), noise)
        log_tanh_derivative = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return unsquashed.tanh(), log_std + log_tanh_derivative + math.log(math.tau * math.e) / 2

    def _adapt(self, entropy: float, schedule: Schedule) -> None:
        if schedule.is_waiting:  # the actor does not move, so the coefficient would wind up
            self.most_entropy = max(entropy, schedule.recipe.target_entropy)
            self.stop_wind_up()
            return
        shortfall = float(np.clip(min(schedule.target_entropy, self.most_entropy) - entropy, -1, 1))
        factor = math.exp(self.constants.entropy_rate * shortfall)
        self.entropy_coefficient = max(self.entropy_coefficient * factor, 1e-6)


class DiscreteActions(ActionType):
    """Q-learning with Watkins's traces, and an actor that imitates `softmax(Q / α)` for each discrete or binary action.

    Maximising `Σ π Q` itself would saturate the actor's logits for good.
    """

    def __init__(self, table: DiscreteTable, constants: OffPolicyConstants) -> None:
        self.table = table
        self.constants = constants
        self.entropy_coefficient = constants.first_entropy_coefficient
        self.newton_share = constants.newton_share

    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, sequences: Sequences, legal: Tensor, rng: np.random.Generator
    ) -> Bootstrap:
        q, outputs = _lowest_q(targets, sequences.features, None)
        return self.bootstrap_from(q, q, outputs, sequences, legal)

    def bootstrap_from(
        self, policy_q: Tensor, replayed_q: Tensor, outputs: CriticOutputs, sequences: Sequences, legal: Tensor
    ) -> Bootstrap:
        """Q is `(time + 1, batch, actions, values)`, at the policy's and at the replayed continuous actions."""
        disadvantages = (_best(replayed_q, legal) - self.table.chosen(replayed_q, sequences.action)).mean(2)
        batch = policy_q.shape[1]
        return Bootstrap(
            next_values=_best(policy_q[1:], legal[1:] if legal.ndim > 2 else legal).mean(2),
            outputs={name: head[batch:] for name, head in outputs.items()},
            keeps_trace=disadvantages[1:] <= 0,
            disadvantages=disadvantages[:-1],
        )

    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        legal: Tensor,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        probabilities = self.softmax(_mean_q(critics, features, None), legal, schedule)
        return lambda outputs: self.log_likelihood(outputs[0], probabilities)

    def cloning_objective(self, outputs: Tensor, inherited: Tensor, legal: Tensor) -> Tensor:
        return self.log_likelihood(outputs, restricted(self.table.logits(inherited), legal).softmax(2))

    def softmax(self, q: Tensor, legal: Tensor, schedule: Schedule) -> Tensor:
        """Adapt `α` to the entropy's target, and give `softmax(Q / α)` as `(batch, actions, values)`."""
        q = restricted(q, legal)
        target_entropy = schedule.discrete_entropy_share * float(q.isfinite().sum(2).log().mean())
        for _ in range(2):
            entropy = float(torch.special.entr((q / self.entropy_coefficient).softmax(2)).sum(2).mean())
            factor = np.clip((target_entropy + 1e-9) / (entropy + 1e-9), 0.5, 2)
            self.entropy_coefficient = float(np.clip(self.entropy_coefficient * factor, 1e-6, 1e3))
        return (q / self.entropy_coefficient).softmax(2)

    def log_likelihood(self, outputs: Tensor, probabilities: Tensor) -> Tensor:
        """For each row of the actor's `outputs`, the expected log-probability of actions from `probabilities`."""
        return (probabilities * self.table.logits(outputs).log_softmax(2)).sum((1, 2))


class MixedActions(ContinuousActions):
    """The continuous actions maximise Q under the discrete ones' softmax, and the discrete ones imitate that softmax.

    See Xiong et al., Parametrized Deep Q-Networks Learning.
    """

    def __init__(self, count: int, table: DiscreteTable, constants: OffPolicyConstants) -> None:
        super().__init__(count, constants)
        self.discrete = DiscreteActions(table, constants)

    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, sequences: Sequences, legal: Tensor, rng: np.random.Generator
    ) -> Bootstrap:
        features = sequences.features
        policy_q, outputs = _lowest_q(targets, features, self._policy_action(policy, features.flatten(0, 1), rng))
        replayed_q, _ = _lowest_q(targets, features, sequences.action[..., : self.count].flatten(0, 1))
        return self.discrete.bootstrap_from(policy_q, replayed_q, outputs, sequences, legal)

    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        legal: Tensor,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        noise = _normal_like(self._mean_and_log_std(outputs[0])[0], rng)
        action, entropies = self._sample(outputs, noise)
        self._adapt(float(entropies.mean()), schedule)
        alpha = self.entropy_coefficient
        probabilities = self.discrete.softmax(_mean_q(critics, features, action), legal, schedule)
        # Near its maximum, the log-likelihood times this changes as Q plus the entropy's term would.
        likelihood_weight = self.discrete.entropy_coefficient / self.discrete.table.count

        def objective(outputs: Tensors) -> Tensor:
            action, entropies = self._sample(outputs, noise)
            q = (probabilities * _mean_q(critics, features, action)).sum(2).mean(1)
            likelihood = self.discrete.log_likelihood(outputs[0], probabilities)
            return q + alpha * entropies.sum(1) + likelihood_weight * likelihood

        return objective

    def cloning_objective(self, outputs: Tensor, inherited: Tensor, legal: Tensor) -> Tensor:
        of_discrete = self.discrete.cloning_objective(outputs, inherited, legal)
        return super().cloning_objective(outputs, inherited, legal) + of_discrete

    def state_dict(self) -> dict[str, float]:
        return super().state_dict() | {"discrete_entropy_coefficient": self.discrete.entropy_coefficient}

    def load_state_dict(self, state: dict[str, float]) -> None:
        super().load_state_dict(state)
        self.discrete.entropy_coefficient = float(state["discrete_entropy_coefficient"])


def _lowest_q(targets: Sequence[Any], features: Tensor, continuous: Tensor | None) -> tuple[Tensor, CriticOutputs]:
    """The networks' lowest `(time, batch, actions, values)`, and the first one's heads with a row for each state."""
    outputs = [target.for_all_values(features.flatten(0, 1), continuous) for target in targets]
    return torch.stack([heads["q"] for heads in outputs]).amin(0).unflatten(0, features.shape[:2]), outputs[0]


def _mean_q(critics: Sequence[Any], features: Tensor, continuous: Tensor | None) -> Tensor:
    return torch.stack([critic.for_all_values(features, continuous)["q"] for critic in critics]).mean(0)


def _best(q: Tensor, legal: Tensor) -> Tensor:
    """Each action's highest legal value. It is 0 if none is legal, as after a termination."""
    return restricted(q, legal).amax(-1).nan_to_num_(neginf=0)


def _normal_like(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(tensor.shape), np.float32)).to(tensor)
