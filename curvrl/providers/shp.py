"""A natural direction from an inner epoch of SGD whose rate comes from Stochastic Hessian Projection."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require
from curvrl.linalg import lanczos, project_hessian
from curvrl.providers.base import Direction, StatefulProvider

_LANCZOS_STEPS = 5
_RETRIES = 6
_DRIFT_TERMS = 5


@dataclass(kw_only=True, eq=False)
class SHP(StatefulProvider):
    """Minimises `½νᵀ(C + damping·I)ν - gᵀν` by heavy-ball steps on minibatches of the curvature.

    The direction is the mean of the last quarter of the `steps` iterates. A projection of `rank` onto
    those iterates gives the top eigenvalue `h_max` of `C`, and the next call runs at the rate
    `1 / 2(h_max + damping)`, or at `max_growth` times the present rate if that is less.
    """

    damping: float = 0.1
    steps: int = 64
    batch_size: int = 128
    momentum: float = 0.9
    rank: int = 3
    max_growth: float = 1.5

    def __post_init__(self) -> None:
        require(self.damping > 0, f"damping must be positive, but is {self.damping}.")
        require(self.steps >= 4, f"steps must be at least 4, but is {self.steps}.")
        require(self.batch_size >= 1, f"batch_size must be at least 1, but is {self.batch_size}.")
        require(0 <= self.momentum < 1, f"momentum must be at least 0 and below 1, but is {self.momentum}.")
        require(1 <= self.rank < self.steps, f"rank must be from 1 to steps - 1, but is {self.rank}.")
        require(self.max_growth > 1, f"max_growth must be above 1, but is {self.max_growth}.")
        self._state = {}

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        scale = gradient.abs().amax()
        if scale == 0:
            return Direction(torch.zeros_like(gradient), self.damping)
        b = gradient / scale
        rate = self._state.get("rate") or self._rate_from_lanczos(curvature, b)
        for _ in range(_RETRIES):
            iterates, inner_gradients = self._inner_epoch(curvature, b, rate)
            vector = iterates[-(self.steps // 4) :].mean(0)
            # The objective starts at zero. If it does not end lower, the curvature has jumped and the epoch diverged.
            objective = vector.dot((curvature(vector) + self.damping * vector) / 2 - b)
            if objective < 0:
                break
            rate = min(rate / 2, self._rate_from_lanczos(curvature, b))

        stats = {"rate": rate, "damping": self.damping}
        projection = project_hessian(_without_drift(iterates), _without_drift(inner_gradients), self.rank)
        if (damped_top := projection.h_max) is not None:
            # ‖Cv‖ for a unit vector v is a lower bound on the top eigenvalue, so it can only improve the estimate.
            stats["h_max"] = max(damped_top - self.damping, float(curvature(projection.top_direction).norm()))
            rate = min(1 / (2 * (stats["h_max"] + self.damping)), self.max_growth * rate)
        self._state["rate"] = rate
        return Direction(vector * scale, self.damping, stats=stats)

    def _rate_from_lanczos(self, curvature: Curvature, start: Tensor) -> float:
        return 1 / (2 * (float(lanczos(curvature, start, _LANCZOS_STEPS)[0][-1]) + self.damping))

    def _inner_epoch(self, curvature: Curvature, b: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """Run the heavy-ball steps. Return the iterates and their minibatch gradients, each `(steps, n_params)`."""
        iterates = b.new_empty(self.steps, len(b))
        gradients = b.new_empty(self.steps, len(b))
        x = torch.zeros_like(b)
        velocity = torch.zeros_like(b)
        for step, minibatch in zip(range(self.steps), itertools.cycle(curvature.minibatches(self.batch_size))):
            iterates[step] = x
            gradient = torch.sub(minibatch(x), b, out=gradients[step]).add_(x, alpha=self.damping)
            velocity = gradient.add(velocity, alpha=self.momentum)
            x = x.sub(velocity, alpha=rate)
        return iterates, gradients


def _without_drift(window: Tensor) -> Tensor:
    """Subtract a polynomial trend in time. Slow drift along flat directions would hide the sharp ones."""
    time = torch.linspace(-1, 1, len(window), dtype=window.dtype, device=window.device)
    trends = torch.linalg.qr(torch.vander(time, min(_DRIFT_TERMS, len(window) // 4))).Q
    return window - trends @ (trends.T @ window)
