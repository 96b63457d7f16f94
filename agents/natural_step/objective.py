"""What the actor climbs: a critic's measure of the policy's outputs, plus a bonus."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.natural_step.fisher import Linearised
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature import Curvature
from curvrl.curvature.base import Tensors
from curvrl.curvature.rescaled import Rescaled

#: A number for each sample, whose mean is to rise.
Measure = Callable[[Tensors], Tensor]
_FEWEST_IN_FISHER = 256


@dataclass(frozen=True)
class Linear:
    """A measure of a policy with no parameter beside its last layer's outputs, whose slopes there are known."""

    slopes: Tensor

    def __call__(self, outputs: Tensors) -> Tensor:
        return (self.slopes * outputs[0]).sum(1)


@dataclass(frozen=True)
class Likelihood:
    """Of choices that are drawn with these `chances`. Its Hessian is the Fisher matrix."""

    chances: Tensor

    def __call__(self, outputs: Tensors) -> Tensor:
        return (self.chances * outputs[0].log_softmax(1)).sum(1)


class Candidate(NamedTuple):
    params: Tensor
    gain: float
    kl: float


class Objective:
    """The gradient, the Fisher matrix and steps are those of a policy whose actions go from -1 to 1.

    Attributes:
        has_top: whether the Fisher matrix is its Hessian too, and so tells where a step would overshoot.
        decay: is added to the step, so that the line search measures it too.
    """

    decay: Tensor | float = 0.0

    def __init__(
        self, policy: Policy, actor: Linearised, fisher: Curvature, measure: Measure, schedule: Schedule
    ) -> None:
        self.actor, self._policy, self._measure, self._now = actor, policy, measure, schedule
        self.has_top = isinstance(measure, Likelihood)
        known = (measure.slopes / len(measure.slopes),) if isinstance(measure, Linear) and not schedule.ent_coef else ()
        with torch.set_grad_enabled(not known):
            outputs = actor.outputs if known else tuple(output.detach().requires_grad_() for output in actor.outputs)
            measured, added = measure(outputs), self._bonus(outputs)
            slopes = known or torch.autograd.grad(measured.mean() + added, outputs)
        self._measured, self._added = measured.detach(), added.detach() if isinstance(added, Tensor) else added
        self.rounding = torch.finfo(measured.dtype).eps * float(self._measured.abs().mean())
        self._units, self.gradient, self.fisher = self._parameter_units(), actor.pull(slopes), fisher
        if self._units is not None:
            self.gradient, self.fisher = self.gradient * self._units, Rescaled(fisher, self._units)

    @torch.no_grad()
    def try_step(self, step: Tensor) -> Candidate:
        params = self.actor.params + (step if self._units is None else step * self._units)
        outputs = self.actor.outputs_at(params)
        gain = (self._measure(outputs) - self._measured).mean() + (self._bonus(outputs) - self._added)
        return Candidate(params, float(gain), float(self._policy.head.kl(self.actor.outputs, outputs).mean()))

    def _bonus(self, outputs: Tensors) -> Tensor | float:
        """The entropy, less a penalty on mean actions beyond their bounds.

        Out there every sampled action is clipped to the same value, so no advantage would bring the mean back.
        """
        policy, schedule, parts = self._policy, self._now, self._policy.parts
        bonus = schedule.ent_coef and schedule.ent_coef * policy.head.entropy(outputs).mean()
        if policy.network.squash_output or not (schedule.recipe.bound_coef and parts.quantities):
            return bonus
        means = outputs[0][:, : parts.quantities]
        excess = means - means.detach().clamp(means.new_tensor(parts.low), means.new_tensor(parts.high))
        excess = excess if policy.action_scale is None else excess / policy.action_scale
        return bonus - schedule.recipe.bound_coef * excess.square().sum() / len(excess)

    def _parameter_units(self) -> Tensor | None:
        """How far each parameter moves for a move of 1 in a policy whose actions go from -1 to 1."""
        if (scale := self._policy.action_scale) is None:
            return None
        last, layout = self._policy.network.action_net, self.actor.layout
        scale = torch.nn.functional.pad(scale, (0, self._policy.parts.outputs - len(scale)), value=1)
        units = {id(last.weight): scale[:, None], id(last.bias): scale}
        return layout.join([torch.ones_like(own) * units.get(id(own), 1) for own in layout.parameters])


def smaller_fisher(
    actor: Linearised, rows: int, new: int, schedule: Schedule, random: np.random.Generator
) -> Curvature:
    """The gradient needs the samples more than the damped Fisher matrix does, whose products are the cost.

    The first `new` of the `rows` are the newest.
    """
    fewest = _FEWEST_IN_FISHER * rows // len(actor.outputs[0])  # a row may be a window
    size, device = max(round(new * (schedule.recipe.fisher_share or 1)), fewest, 1), actor.params.device
    if size < new:
        return actor.fisher_of(torch.as_tensor(random.choice(rows, size, replace=False), device=device))
    return actor.fisher_of(None if new == rows else torch.arange(new, device=device))
