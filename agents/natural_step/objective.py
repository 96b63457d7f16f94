"""What the actor maximises: a learner's function of the policy's outputs, plus a bonus."""

import math
from collections.abc import Callable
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


class Candidate(NamedTuple):
    params: Tensor
    gain: float
    kl: float


class Objective:
    """The gradient, the Fisher matrix and steps are those of a policy whose actions go from -1 to 1.

    Attributes:
        newton_share: if the Fisher matrix is its Hessian too, the share of Newton's step that may be taken.
        decay: is added to the step, so that the line search measures it too.
        rounding: the size of a gain that means nothing.
    """

    def __init__(
        self,
        policy: Policy,
        actor: Linearised,
        fisher: Curvature,
        measure: Measure,
        schedule: Schedule,
        newton_share: float | None = None,
    ) -> None:
        self.actor = actor
        self.newton_share = newton_share
        self.decay: Tensor | float = 0.0
        self._policy = policy
        self._measure = measure
        self._schedule = schedule
        with torch.enable_grad():
            outputs = tuple(output.detach().requires_grad_() for output in actor.outputs)
            measured = measure(outputs)
            bonus = self._bonus(outputs)
            output_gradients = torch.autograd.grad(measured.mean() + bonus, outputs)
        self._measured = measured.detach()
        self._first_bonus = bonus.detach() if isinstance(bonus, Tensor) else bonus
        self.rounding = torch.finfo(measured.dtype).eps * float(self._measured.abs().mean())
        self._units = self._parameter_units()
        self.gradient = actor.pull(output_gradients)
        self.fisher = fisher
        if self._units is not None:
            self.gradient = self.gradient * self._units
            self.fisher = Rescaled(fisher, self._units)

    def decay_first_layer(self, share: float) -> None:
        """Let the step also shrink a plain actor's first weights by this share, unless they are frozen."""
        weight = next(self._policy.require_plain().actor.parameters())
        if share and self.actor.layout.parameters[0] is weight:
            self.decay = torch.zeros_like(self.actor.params)
            self.decay[: weight.numel()] = -share * weight.detach().flatten()

    def entropy(self) -> float:
        """The policy's, before the step and before any squashing."""
        return float(self._policy.head.entropy(self.actor.outputs).mean())

    @torch.no_grad()
    def try_step(self, step: Tensor, kl_bound: float = math.inf) -> Candidate:
        """The gain is NaN if the KL is past `kl_bound`, which saves a pass through the critic."""
        params = self.actor.params + (step if self._units is None else step * self._units)
        outputs = self.actor.outputs_at(params)
        kl = float(self._policy.head.kl(self.actor.outputs, outputs).mean())
        if kl > kl_bound:
            return Candidate(params, math.nan, kl)
        gain = (self._measure(outputs) - self._measured).mean() + (self._bonus(outputs) - self._first_bonus)
        return Candidate(params, float(gain), kl)

    def _bonus(self, outputs: Tensors) -> Tensor | float:
        """The entropy, less a penalty on mean actions beyond their bounds.

        Out there every sampled action is clipped to the same value, so no advantage would bring the mean back.
        """
        policy = self._policy
        schedule = self._schedule
        parts = self._policy.parts
        bonus = schedule.ent_coef and schedule.ent_coef * policy.head.entropy(outputs).mean()
        if policy.network.squash_output or not (schedule.recipe.bound_coef and parts.n_continuous):
            return bonus
        means = outputs[0][:, : parts.n_continuous]
        excess = means - means.detach().clamp(means.new_tensor(parts.low), means.new_tensor(parts.high))
        excess = excess if policy.action_scale is None else excess / policy.action_scale
        return bonus - schedule.recipe.bound_coef * excess.square().sum() / len(excess)

    def _parameter_units(self) -> Tensor | None:
        """How far each parameter moves for a move of 1 in a policy whose actions go from -1 to 1."""
        if (scale := self._policy.action_scale) is None:
            return None
        last = self._policy.network.action_net
        layout = self.actor.layout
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
    size = max(round(new * (schedule.recipe.fisher_share or 1)), fewest, 1)
    device = actor.params.device
    if size < new:
        return actor.fisher_of(torch.as_tensor(random.choice(rows, size, replace=False), device=device))
    return actor.fisher_of(None if new == rows else torch.arange(new, device=device))
