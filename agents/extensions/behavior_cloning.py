"""Keeps an inherited actor near its own first actions, while a new critic would lead it astray.

See Fujimoto and Gu, A Minimalist Approach to Offline Reinforcement Learning.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.natural_step.objective import Measure
from curvrl.agents.recipe.constants import OffPolicyConstants
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.base import Tensors


class CloningRegulariser:
    """
    Attributes:
        start, end: the rows of the replay buffer that the actor played while it waited. Both are 0 if there are none.
    """

    def __init__(self, constants: OffPolicyConstants) -> None:
        self._constants = constants
        self.start = 0
        self.end = 0

    def rows(self, buffer: ReplayBuffer, count: int, schedule: Schedule, rng: np.random.Generator) -> np.ndarray:
        """Up to `count` of those transitions, or none once the regulariser has faded."""
        if schedule.is_waiting:
            if not self.end:
                self.start = int(buffer.recent[-1].min())
            self.end = buffer.total
        is_stored = buffer.first <= self.start < self.end <= buffer.total
        if not is_stored or self._faded_share(buffer) >= 1:
            self.start = self.end = 0
            return np.zeros(0, int)
        rows = rng.integers(self.start, self.end, count)
        return rows[buffer.after(rows) > rows]

    def weight(self, buffer: ReplayBuffer, schedule: Schedule) -> float:
        """The regulariser's gradient as a multiple of the critic's. It also fades by the end of a short run."""
        return self._constants.cloning_weight * max(1 - max(self._faded_share(buffer), schedule.progress), 0) ** 2

    def least_coefficient(self, buffer: ReplayBuffer, td_error: float) -> float:
        """However short the run, the actor leaves its actions only for a gain that outweighs the critic's error."""
        return self._constants.cloning_error_weight * td_error * (1 - self._faded_share(buffer))

    def _faded_share(self, buffer: ReplayBuffer) -> float:
        return min((buffer.total - self.end) / self._constants.cloning_steps, 1)


def regularised(
    objective: Measure, cloning: Callable[[Tensor], Tensor], count: int, outputs: Tensors, weight: float, least: float
) -> Measure:
    """Add `cloning` of the batch's last `count` rows, with a gradient `weight` times as large as the objective's.

    Its coefficient is `least` at least.
    """
    tracked = outputs[0].detach().requires_grad_()
    (objective_gradient,) = torch.autograd.grad(objective((tracked,)).sum(), tracked)
    (cloning_gradient,) = torch.autograd.grad(cloning(tracked[-count:]).sum(), tracked)
    objective_size = objective_gradient.square().mean().sqrt()
    cloning_size = cloning_gradient[-count:].square().mean().sqrt().clamp_min(1e-6)
    coefficient = (weight * objective_size / cloning_size).clamp_min(least)

    def total(outputs: Tensors) -> Tensor:
        added = coefficient * cloning(outputs[0][-count:])
        return objective(outputs) + torch.nn.functional.pad(added, (len(outputs[0]) - count, 0))

    return total
