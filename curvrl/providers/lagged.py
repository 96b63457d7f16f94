"""AdaCurv's lagged point, whose curvature approximates the average of past curvatures (thesis 3.2, 3.4)."""

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.linalg import lanczos

_GRID_POINTS = 10


def optimal_weight(past: Curvature, current: Curvature, weight: float, probe: Tensor) -> float:
    """The `γ` on a grid that minimises `‖C(γθ⁻ + (1-γ)θ)ν - wC(θ⁻)ν - (1-w)C(θ)ν‖`, for `ν = probe`."""
    endpoint_products = {0.0: current(probe), 1.0: past(probe)}
    target = torch.lerp(endpoint_products[0.0], endpoint_products[1.0], weight)

    def error(gamma: float) -> float:
        product = endpoint_products[gamma] if gamma in endpoint_products else between(past, current, gamma)(probe)
        return float((product - target).norm())

    return min((point / (_GRID_POINTS - 1) for point in range(_GRID_POINTS)), key=error)


def between(past: Curvature, current: Curvature, gamma: float) -> Curvature:
    """The curvature at `γθ⁻ + (1-γ)θ`."""
    return current if gamma == 0 else current.at(torch.lerp(current.params, past.params, gamma))


def with_larger_top_eigenvalue(old: Curvature, new: Curvature, guess: Tensor, steps: int) -> tuple[Curvature, Tensor]:
    """AMSGrad's maximum: the curvature with the larger top eigenvalue (`old` on a tie), and that eigenvector."""
    old_values, old_vector = lanczos(old, guess, steps)
    new_values, new_vector = lanczos(new, guess, steps)
    return (new, new_vector) if new_values[-1] > old_values[-1] else (old, old_vector)
