"""Dense reference computations from Duersch and Catanach, for checking SHP on small models."""

from collections.abc import Callable

import torch
from torch import Tensor

from curvrl.errors import require


def stationary_covariance(hessian: Tensor, noise: Tensor, lr: float) -> Tensor:
    """The covariance at which SGD's parameters settle on a quadratic.

    `α V ((VᵀΓV) ⊘ (heᵀ + ehᵀ - α hhᵀ)) Vᵀ`, where `hessian` is `V diag(h) Vᵀ`, `noise` is the
    covariance `Γ` of a minibatch's gradient and `lr` is `α`.
    """
    h, v = torch.linalg.eigh(hessian)
    require(h[0] > 0, "SGD has no stationary distribution unless the Hessian is positive definite.")
    require(0 < lr * h[-1] < 2, f"SGD settles only for 0 < lr < 2 / h_max = {2 / float(h[-1]):.4g}.")
    return lr * v @ ((v.T @ noise @ v) / (h[:, None] + h - lr * h.outer(h))) @ v.T


def finite_difference_hessian(gradient: Callable[[Tensor], Tensor], params: Tensor, delta: float = 1e-4) -> Tensor:
    """The Hessian at flat `params`, whose column `i` is `(∇J(θ + δeᵢ) - ∇J(θ - δeᵢ)) / 2δ`, symmetrised."""
    hessian = params.new_empty(len(params), len(params))
    for index in range(len(params)):
        offset = torch.zeros_like(params)
        offset[index] = delta
        hessian[index] = (gradient(params + offset) - gradient(params - offset)) / (2 * delta)
    return (hessian + hessian.T) / 2
