"""Newton's step with backtracking (thesis 3.6 and appendix A), and Levenberg-Marquardt damping."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.providers.base import inner

_FIRST_DAMPING = 1e-3  # as a share of the curvature along the first gradient
_ARMIJO_FRACTION = 1e-4  # a step must achieve this fraction of the predicted decrease
_MAX_HALVINGS = 20
_TRUSTED_FRACTION = 0.25  # a full step that achieves this fraction of it lowers the damping
_DAMPING_DECREASE = 3  # the damping is then divided by this


@dataclass
class LineSearch:
    """Chooses each step's length, and the damping of the next.

    Attributes:
        damping: None until it is calibrated on the first non-zero gradient.
        floor: the minimum damping: the rounding error of the curvature along that gradient.
    """

    damping: float | None = None
    floor: float | None = None

    def calibrate(self, gradient: Tensor, curvature: Curvature) -> None:
        """Set the initial and minimum damping from the curvature along the first non-zero gradient."""
        if self.floor is None and gradient.any():
            unit = gradient / gradient.abs().amax()
            scale = inner(unit, curvature(unit)) / inner(unit, unit)
            if not scale > 0:  # a flat loss: let the first step be about one unit long
                scale = inner(gradient, unit) / _FIRST_DAMPING
            self.floor = torch.finfo(gradient.dtype).eps * scale
            self.damping = self.damping or _FIRST_DAMPING * scale

    def length(self, loss: Tensor, predicted_decrease: float, loss_after: Callable[[float], float]) -> float:
        """Return the first of 1, ½, ¼, ... that lowers the loss enough, or 0, and update the damping.

        `predicted_decrease` is the first-order decrease of the loss for a step of length 1.
        """
        if self.damping is None or self.floor is None:
            return 0.0
        loss_before = float(loss)
        rounding = torch.finfo(loss.dtype).eps * abs(loss_before)
        length = 1.0
        decrease = loss_before - loss_after(1.0)
        # A decrease lost in rounding is no evidence against the step, and more damping would keep it that small.
        is_below_rounding = decrease == 0 or 0 <= predicted_decrease <= rounding
        is_trusted = is_below_rounding or decrease >= _TRUSTED_FRACTION * predicted_decrease > 0
        for _ in range(_MAX_HALVINGS):
            if decrease >= _ARMIJO_FRACTION * length * predicted_decrease or length * predicted_decrease <= rounding:
                break
            length /= 2
            decrease = loss_before - loss_after(length)
        if is_trusted:
            self.damping = max(self.damping / _DAMPING_DECREASE, self.floor)
        else:
            self.damping = self.damping * max(2, 1 / length)
        return length if decrease > 0 else 0.0
