"""All that differs between continuous and discrete actions in the off-policy learner."""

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
        action_gap_penalty: is added to the rewards. It is negative for a discrete action that is not the best.
    """

    next_values: Tensor
    outputs: CriticOutputs
    keeps_trace: Tensor | bool = True
    action_gap_penalty: Tensor | float = 0.0


class ActionType(ABC):
    """
    Attributes:
        entropy_coefficient: `α`, in the critic's normalised units. It adapts so that the entropy meets its target.
        newton_share: if the Fisher matrix is the objective's Hessian, the share of Newton's step that may be taken.
    """

    newton_share: float | None = None

    def __init__(self, constants: OffPolicyConstants) -> None:
        self.constants = constants
        self.entropy_coefficient = constants.first_entropy_coefficient

    @abstractmethod
    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, features: Tensor, sequences: Sequences, rng: np.random.Generator
    ) -> Bootstrap:
        """`features` is the encoded `sequences.obs`, and `targets` are the target Q networks."""

    @abstractmethod
    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        mask: Tensor | None,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        """Adapt `α` to the actor's present `outputs`, and give its objective as a function of its outputs."""

    @abstractmethod
    def cloning_objective(self, outputs: Tensor, inherited: Tensor, mask: Tensor | None) -> Tensor:
        """For each row, what is highest where the actor's `outputs` give the actions of the `inherited` ones."""

    def noise_std(self, outputs: Tensor) -> float:
        """The mean std of the continuous actions before they are squashed, or 0 if there are none."""
        return 0.0

    def stop_wind_up(self) -> None:  # noqa: B027
        """Called while the actor is held, so that its entropy cannot follow `α`."""

    def state_dict(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name not in ("constants", "newton_share")}

    def load_state_dict(self, state: dict[str, float]) -> None:
        for name in self.state_dict():
            setattr(self, name, float(state[name]))


class ContinuousActions(ActionType):
    """The actor of Haarnoja et al., Soft Actor-Critic, but on the critics' mean and with no entropy in the targets.

    Attributes:
        most_entropy: an inherited actor's own entropy, above which it is never steered.
    """

    def __init__(self, constants: OffPolicyConstants) -> None:
        super().__init__(constants)
        self.most_entropy = 1.0

    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, features: Tensor, sequences: Sequences, rng: np.random.Generator
    ) -> Bootstrap:
        next_features = features[1:].flatten(0, 1)
        mean, log_std = SquashedGaussian.parts((policy.actor_outputs(next_features),))
        next_action = torch.addcmul(mean, log_std.exp(), _normal_like(mean, rng)).tanh_()
        outputs = [target(next_features, next_action) for target in targets]
        next_values = torch.stack([heads["q"] for heads in outputs]).amin(0)
        return Bootstrap(next_values.view(sequences.reward.shape), outputs[0])

    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        mask: Tensor | None,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        noise = _normal_like(SquashedGaussian.parts(outputs)[0], rng)
        self._adapt(float(_sample(outputs, noise)[1].mean()), schedule)
        alpha = self.entropy_coefficient

        def objective(outputs: Tensors) -> Tensor:
            action, entropies = _sample(outputs, noise)
            q = torch.stack([critic(features, action)["q"] for critic in critics]).mean(0)
            return q + alpha * entropies.sum(1)

        return objective

    def cloning_objective(self, outputs: Tensor, inherited: Tensor, mask: Tensor | None) -> Tensor:
        """Its gradient at the mean is `action - tanh(mean)`, which does not vanish where tanh saturates.

        The noise may narrow freely, but not widen.
        """
        mean, log_std = SquashedGaussian.parts((outputs,))
        inherited_mean, inherited_log_std = SquashedGaussian.parts((inherited,))
        closeness = inherited_mean.tanh() * mean - torch.logaddexp(mean, -mean)
        return (closeness - (log_std - inherited_log_std).relu().square() / 2).sum(1)

    def noise_std(self, outputs: Tensor) -> float:
        return float(SquashedGaussian.parts((outputs,))[1].exp().mean())

    def stop_wind_up(self) -> None:
        self.entropy_coefficient = min(self.entropy_coefficient, self.constants.first_entropy_coefficient)

    def _adapt(self, entropy: float, schedule: Schedule) -> None:
        if schedule.is_waiting:  # the actor does not move, so the coefficient would wind up
            self.most_entropy = max(entropy, schedule.recipe.target_entropy)
            self.stop_wind_up()
            return
        shortfall = float(np.clip(min(schedule.target_entropy, self.most_entropy) - entropy, -1, 1))
        factor = math.exp(self.constants.entropy_rate * shortfall)
        self.entropy_coefficient = max(self.entropy_coefficient * factor, 1e-6)


class DiscreteActions(ActionType):
    """Q-learning with Watkins's traces, and an actor that imitates `softmax(Q / α)`.

    Maximising `Σ π Q` itself would saturate the actor's logits for good.
    """

    def __init__(self, constants: OffPolicyConstants) -> None:
        super().__init__(constants)
        self.newton_share = constants.newton_share

    def bootstrap(
        self, targets: Sequence[Any], policy: Policy, features: Tensor, sequences: Sequences, rng: np.random.Generator
    ) -> Bootstrap:
        outputs = [target.for_all_actions(features.flatten(0, 1)) for target in targets]
        q = torch.stack([heads["q"] for heads in outputs]).amin(0).unflatten(0, features.shape[:2])
        legal_q = q if sequences.mask is None else q.masked_fill(~sequences.mask, -math.inf)
        values = legal_q.amax(2).nan_to_num_(neginf=0)  # after a termination, nothing need be legal
        disadvantages = values - q.gather(2, sequences.action.long()).squeeze(2)
        batch = features.shape[1]
        return Bootstrap(
            next_values=values[1:],
            outputs={name: head[batch:] for name, head in outputs[0].items()},
            keeps_trace=disadvantages[1:] == 0,
            # A wider gap lets noise swap two actions less often (Bellemare et al., Increasing the Action Gap).
            action_gap_penalty=-self.constants.action_gap * disadvantages[:-1],
        )

    def actor_measure(
        self,
        critics: Sequence[Any],
        features: Tensor,
        mask: Tensor | None,
        outputs: Tensors,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Measure:
        q = torch.stack([critic.for_all_actions(features)["q"] for critic in critics]).mean(0)
        if mask is not None:
            q = q.masked_fill(~mask, -math.inf)
        target_entropy = schedule.target_entropy * float(q.isfinite().sum(1).log().mean())
        for _ in range(2):
            entropy = float(torch.special.entr((q / self.entropy_coefficient).softmax(1)).sum(1).mean())
            factor = np.clip((target_entropy + 1e-9) / (entropy + 1e-9), 0.5, 2)
            self.entropy_coefficient = float(np.clip(self.entropy_coefficient * factor, 1e-6, 1e3))
        probabilities = (q / self.entropy_coefficient).softmax(1)
        return lambda outputs: (probabilities * outputs[0].log_softmax(1)).sum(1)

    def cloning_objective(self, outputs: Tensor, inherited: Tensor, mask: Tensor | None) -> Tensor:
        legal = inherited if mask is None else inherited.masked_fill(~mask, -math.inf)
        return (legal.softmax(1) * outputs.log_softmax(1)).sum(1)


def _sample(outputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
    """`tanh(μ + σε)`, and an unbiased estimate of each of its dimensions' entropy."""
    mean, log_std = SquashedGaussian.parts(outputs)
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    log_tanh_derivative = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
    return unsquashed.tanh(), log_std + log_tanh_derivative + math.log(math.tau * math.e) / 2


def _normal_like(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(tensor.shape), np.float32)).to(tensor)
