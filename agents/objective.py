"""What the actor climbs: a critic's measure of the policy's outputs, plus a bonus."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.experience import Samples
from curvrl.agents.fisher import LinearisedPolicy, parameter_units
from curvrl.agents.heads import Head
from curvrl.agents.policy import Policy
from curvrl.agents.recipe import Recipe
from curvrl.curvature.base import Tensors
from curvrl.curvature.rescaled import Rescaled

#: A number for each sample, whose mean is to rise.
Measure = Callable[[Tensors], Tensor]


@dataclass(frozen=True)
class Bonus:
    """The entropy, less a penalty on mean actions beyond `bounds`, in multiples of `unit`.

    Out there every sampled action is clipped to the same value, so no advantage would bring the mean back.
    """

    ent_coef: float = 0.0
    bound_coef: float = 0.0
    bounds: tuple[Tensor, Tensor] | None = None
    unit: Tensor | float = 1.0

    def __call__(self, head: Head, outputs: Tensors) -> Tensor:
        bonus = self.ent_coef * head.entropy(outputs).mean()
        if self.bounds is None:
            return bonus
        excess = (outputs[0] - outputs[0].detach().clamp(*self.bounds)) / self.unit
        return bonus - self.bound_coef * excess.square().sum(-1).mean()


class Terms(NamedTuple):
    """What holds for one update."""

    recipe: Recipe
    bonus: Bonus
    random: np.random.Generator
    progress: float = 0.0


class Candidate(NamedTuple):
    params: Tensor
    gain: float
    kl: float


class Objective:
    """The gradient, the Fisher matrix and steps are those of a policy whose actions go from -1 to 1."""

    def __init__(self, policy: Policy, actor: LinearisedPolicy, measure: Measure, bonus: Bonus) -> None:
        self.actor, self._measure, self._bonus = actor, measure, bonus
        with torch.enable_grad():
            outputs = tuple(output.clone().requires_grad_() for output in actor.outputs)
            measured, added = measure(outputs), bonus(actor.head, outputs)
            slopes = torch.autograd.grad(measured.mean() + added, outputs)
        self._measured, self._added = measured.detach(), added.detach()
        self.rounding = torch.finfo(measured.dtype).eps * float(self._measured.abs().mean())
        units = parameter_units(policy, actor.layout)
        self._units = 1.0 if units is None else units
        self.gradient = actor.pull(slopes) * self._units
        self.fisher = actor.fisher if units is None else Rescaled(actor.fisher, units)

    @torch.no_grad()
    def try_step(self, step: Tensor) -> Candidate:
        actor = self.actor
        params = actor.fisher.params + step * self._units
        outputs = actor.outputs_at(params)
        gain = (self._measure(outputs) - self._measured).mean() + (self._bonus(actor.head, outputs) - self._added)
        return Candidate(params, float(gain), float(actor.head.kl(actor.outputs, outputs).mean()))


def surrogate(actor: LinearisedPolicy, samples: Samples, standardise: bool) -> Measure:
    """`advantage · π_new(a|s) / π_old(a|s)`, with `π_old` the linearised policy."""
    weights, advantages = samples.weights / samples.weights.mean(), samples.advantages
    if standardise and len(advantages) > 1:
        advantages = (advantages - (weights * advantages).mean()) / (advantages.std() + 1e-8)
    weighted, old = weights * advantages, actor.head.log_prob(actor.outputs, samples.actions)
    return lambda outputs: weighted * (actor.head.log_prob(outputs, samples.actions) - old).exp()
