"""From a direction to new parameters: the surrogate objective, the step's length and the line search."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from curvrl.agents.bonus import Bonus
from curvrl.agents.fisher import LinearisedPolicy
from curvrl.curvature import Curvature
from curvrl.providers import Direction
from curvrl.providers.base import UnusableDirection


@dataclass(frozen=True)
class Candidate:
    params: Tensor
    gain: float  # in the surrogate objective
    kl: float
    cuts: int = 0


class Surrogate:
    """The mean of `advantage · π_new(a|s) / π_old(a|s)`, with `π_old` the linearised policy, plus a bonus."""

    def __init__(self, policy: LinearisedPolicy, actions: Tensor, advantages: Tensor, bonus: Bonus) -> None:
        self.policy = policy
        self._actions, self._advantages, self._bonus = actions, advantages, partial(bonus, policy.head)
        with torch.enable_grad():
            outputs = tuple(output.clone().requires_grad_() for output in policy.outputs)
            log_prob = policy.head.log_prob(outputs, actions)
            added = self._bonus(outputs)
            slopes = torch.autograd.grad((advantages * log_prob).mean() + added, outputs)
        self._old_log_prob, self._old_bonus = log_prob.detach(), added.detach()
        self.gradient = policy.pull(slopes)
        self.rounding = torch.finfo(advantages.dtype).eps * float(advantages.abs().mean())

    def try_step(self, step: Tensor, cuts: int = 0) -> Candidate:
        policy = self.policy
        params = policy.fisher.params + step
        outputs = policy.outputs_at(params)
        log_ratio = policy.head.log_prob(outputs, self._actions) - self._old_log_prob
        gain = (self._advantages * log_ratio.expm1()).mean() + (self._bonus(outputs) - self._old_bonus)
        return Candidate(params, float(gain), float(policy.head.kl(policy.outputs, outputs).mean()), cuts)


def full_step(direction: Direction, fisher: Curvature, target_kl: float) -> Tensor:
    """`√(2δ / νᵀ(F + dI)ν) ν`: the step whose damped second-order KL is `δ`."""
    unit = direction.vector / direction.vector.abs().amax()
    bend = float(unit.dot(fisher(unit) + direction.damping * unit))
    if not 0 < bend < math.inf:
        raise UnusableDirection("the Fisher matrix gives the direction no length")
    return math.sqrt(2 * target_kl / bend) * unit


def line_search(
    surrogate: Surrogate, step: Tensor, shares: Iterable[float], target_kl: float, has_momentum: bool
) -> Candidate:
    """The first of the `shares` of `step` whose measured KL is within the bound and that does not lose."""
    # Momentum may rightly point against this batch's gradient, and then no share of it can gain.
    must_gain = not has_momentum or surrogate.gradient.dot(step) > 0
    for cuts, share in enumerate(shares):
        candidate = surrogate.try_step(share * step, cuts)
        if candidate.kl <= target_kl and (candidate.gain >= -surrogate.rounding or not must_gain):
            return candidate
    raise UnusableDirection("no candidate of the line search kept the KL bound and improved the surrogate")
