"""Newton's step with backtracking (thesis 3.6 and appendix A), and Levenberg-Marquardt damping."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.providers.base import inner

_FIRST_DAMPING = 1e-3  # as a share of the curvature along the first gradient
_SUFFICIENT_GAIN = 1e-4  # Armijo's share of what the slope promises
_MOST_CUTS = 20
_GOOD_GAIN = 0.25
_EASING = 3


@dataclass
class LineSearch:
    """Chooses each step's length, and the damping of the next.

    Attributes:
        damping: None until the first gradient that is not zero gives it a scale.
        floor: the damping that rounding hides beside that scale.
    """

    damping: float | None = None
    floor: float | None = None

    def calibrate(self, gradient: Tensor, curvature: Curvature) -> None:
        if self.floor is None and gradient.any():
            unit = gradient / gradient.abs().amax()
            scale = inner(unit, curvature(unit)) / inner(unit, unit)
            if not scale > 0:  # a flat loss: let the first step be about one unit long
                scale = inner(gradient, unit) / _FIRST_DAMPING
            self.floor = torch.finfo(gradient.dtype).eps * scale
            self.damping = self.damping or _FIRST_DAMPING * scale

    def length(self, loss: Tensor, slope: float, loss_after: Callable[[float], float]) -> float:
        """The first of 1, ½, ¼, ... that lowers the loss enough, or 0. `slope` is the loss's fall at the start."""
        if self.damping is None or self.floor is None:
            return 0.0
        before = float(loss)
        rounding = torch.finfo(loss.dtype).eps * abs(before)
        length = 1.0
        gain = before - loss_after(1.0)
        # A gain that rounding hides says nothing against the step, and more damping would hide it for good.
        is_trusted = gain == 0 or 0 <= slope <= rounding or gain >= _GOOD_GAIN * slope > 0
        for _ in range(_MOST_CUTS):
            if gain >= _SUFFICIENT_GAIN * length * slope or length * slope <= rounding:
                break
            length /= 2
            gain = before - loss_after(length)
        self.damping = max(self.damping / _EASING, self.floor) if is_trusted else self.damping * max(2, 1 / length)
        return length if gain > 0 else 0.0
