"""The natural direction by damped conjugate gradient."""

from dataclasses import dataclass

from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require
from curvrl.providers.base import Direction, StatefulProvider
from curvrl.providers.solve import solve_damped


@dataclass(kw_only=True, eq=False)
class CG(StatefulProvider):
    """Solves `(C + damping·I) ν = g` with at most `max_steps` steps of conjugate gradient.

    The solve starts from `warm_start` times the last direction, and ends early once the residual is `tolerance`
    times the gradient. `reorthogonalise` saves steps on an ill-conditioned matrix, but stores one vector per step.
    """

    damping: float = 0.1
    max_steps: int = 10
    warm_start: float = 0.0
    tolerance: float = 0.0
    reorthogonalise: bool = False

    def __post_init__(self) -> None:
        require(self.damping >= 0, f"damping must not be negative, but is {self.damping}.")
        require(self.max_steps >= 1, f"max_steps must be at least 1, but is {self.max_steps}.")
        require(0 <= self.warm_start <= 1, f"warm_start must be from 0 to 1, but is {self.warm_start}.")
        require(0 <= self.tolerance < 1, f"tolerance must be at least 0 and below 1, but is {self.tolerance}.")
        self._state = {}

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        last_direction = self._state.get("direction")
        start = None if last_direction is None else self.warm_start * last_direction
        solve = solve_damped(
            curvature,
            gradient,
            damping=self.damping,
            max_steps=self.max_steps,
            start=start,
            tolerance=self.tolerance,
            reorthogonalise=self.reorthogonalise,
        )
        if self.warm_start:
            self._state["direction"] = solve.vector.clone()
        return Direction(solve.vector, self.damping, stats=solve.stats())
