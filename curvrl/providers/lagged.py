"""AdaCurv's lagged point, whose curvature stands for the average of past curvatures (thesis 3.2, 3.4)."""

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.linalg import lanczos

_GRID_POINTS = 10


def optimal_weight(past: Curvature, present: Curvature, weight: float, probe: Tensor) -> float:
    """The `γ` on a grid that minimises `‖C(γθ⁻ + (1-γ)θ)ν - wC(θ⁻)ν - (1-w)C(θ)ν‖`, for `ν = probe`."""
    ends = {0.0: present(probe), 1.0: past(probe)}
    target = torch.lerp(ends[0.0], ends[1.0], weight)

    def error(gamma: float) -> float:
        product = ends[gamma] if gamma in ends else between(past, present, gamma)(probe)
        return float((product - target).norm())

    return min((point / (_GRID_POINTS - 1) for point in range(_GRID_POINTS)), key=error)


def between(past: Curvature, present: Curvature, gamma: float) -> Curvature:
    """The curvature at `γθ⁻ + (1-γ)θ`."""
    return present if gamma == 0 else present.at(torch.lerp(present.params, past.params, gamma))


def sharper(old: Curvature, new: Curvature, guess: Tensor, steps: int) -> tuple[Curvature, Tensor]:
    """AMSGrad's choice: `new` if its top eigenvalue is the larger, with the winner's top eigenvector."""
    old_values, old_vector = lanczos(old, guess, steps)
    new_values, new_vector = lanczos(new, guess, steps)
    return (new, new_vector) if new_values[-1] > old_values[-1] else (old, old_vector)
