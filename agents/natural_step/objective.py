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

#: Maps the policy's outputs to a `(batch,)` tensor, whose mean the actor maximises.
Measure = Callable[[Tensors], Tensor]
_MIN_FISHER_SAMPLES = 256


class Candidate(NamedTuple):
    """The parameters after a trial step, with the objective's gain and the mean KL from the current policy."""

    params: Tensor
    gain: float
    kl: float


class Objective:
    """The actor's objective on one batch, with its gradient and the Fisher matrix.

    The gradient, the Fisher matrix and steps are expressed as if the policy's actions went from -1 to 1.

    Attributes:
        newton_share: the largest share of the Newton step to take, where the Fisher matrix is also the Hessian.
        decay: weight decay that is added to the step, so that the line search measures it too.
        rounding: the size of a gain that is only rounding error.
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
        self._measure_before = measured.detach()
        self._bonus_before = bonus.detach() if isinstance(bonus, Tensor) else bonus
        self.rounding = torch.finfo(measured.dtype).eps * float(self._measure_before.abs().mean())
        self._units = self._parameter_units()
        self.gradient = actor.vjp(output_gradients)
        self.fisher = fisher
        if self._units is not None:
            self.gradient = self.gradient * self._units
            self.fisher = Rescaled(fisher, self._units)

    def decay_first_layer(self, share: float) -> None:
        """Let the step also shrink the actor's first-layer weights by this share, unless they are frozen."""
        weight = next(self._policy.actor.parameters())
        if share and self.actor.layout.parameters[0] is weight:
            self.decay = torch.zeros_like(self.actor.params)
            self.decay[: weight.numel()] = -share * weight.detach().flatten()

    def entropy(self) -> float:
        """The policy's mean entropy, before the step and before any squashing."""
        return float(self._policy.head.entropy(self.actor.outputs).mean())

    @torch.no_grad()
    def try_step(self, step: Tensor, kl_bound: float = math.inf) -> Candidate:
        """Evaluate a step without taking it. Past `kl_bound` the gain is NaN, which saves a pass of the critic."""
        params = self.actor.params + (step if self._units is None else step * self._units)
        outputs = self.actor.outputs_at(params)
        kl = float(self._policy.head.kl(self.actor.outputs, outputs).mean())
        if kl > kl_bound:
            return Candidate(params, math.nan, kl)
        gain = (self._measure(outputs) - self._measure_before).mean() + (self._bonus(outputs) - self._bonus_before)
        return Candidate(params, float(gain), kl)

    def _bonus(self, outputs: Tensors) -> Tensor | float:
        """The entropy, less a penalty on mean actions beyond their bounds.

        Beyond them every sampled action is clipped to the same value, so no advantage would bring the mean back.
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
        output_layer = self._policy.network.action_net
        layout = self.actor.layout
        scale = torch.nn.functional.pad(scale, (0, self._policy.parts.outputs - len(scale)), value=1)
        units = {id(output_layer.weight): scale[:, None], id(output_layer.bias): scale}
        return layout.join(
            [torch.ones_like(parameter) * units.get(id(parameter), 1) for parameter in layout.parameters]
        )


def smaller_fisher(
    actor: Linearised, n_rows: int, n_new: int, schedule: Schedule, rng: np.random.Generator
) -> Curvature:
    """The Fisher matrix on a subsample of the batch, of whose `n_rows` the first `n_new` are the newest.

    Fisher-vector products are the main cost, and the damped matrix needs fewer samples than the gradient does.
    """
    min_rows = _MIN_FISHER_SAMPLES * n_rows // len(actor.outputs[0])  # a recurrent policy's row has many samples
    size = max(round(n_new * (schedule.recipe.fisher_share or 1)), min_rows, 1)
    device = actor.params.device
    if size < n_new:
        return actor.fisher_of(torch.as_tensor(rng.choice(n_rows, size, replace=False), device=device))
    return actor.fisher_of(None if n_new == n_rows else torch.arange(n_new, device=device))
