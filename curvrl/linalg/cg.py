"""Truncated, warm-started, preconditioned conjugate gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Solution:
    """The result of a solve of `A x = b`, with the CG coefficients from which `A`'s eigenvalues are estimated."""

    x: Tensor
    residual: Tensor  # ‖b - A x‖ / ‖b‖
    _alphas: Tensor  # zero for the steps after convergence
    _rz: Tensor  # rᵢᵀzᵢ for each step, with r the residual and z the preconditioned residual
    _z: Tensor | None  # (steps, size). None without a preconditioner: the zᵢ are then orthogonal and not needed

    def ritz_values(self, shift: float = 0.0) -> Tensor:
        """Ascending estimates of the eigenvalues of `M⁻¹(A - shift·I)`, with `M` the preconditioner.

        They are the eigenvalues of `T - shift·ZᵀZ`: `T` is the Lanczos tridiagonal (Saad 2003,
        6.7.3), and `Z` has the columns `(-1)ⁱ zᵢ / √(rᵢᵀzᵢ)`.
        """
        alphas = self._alphas.cpu().double()
        steps = int(alphas.count_nonzero())
        alphas = alphas[:steps]
        rz = self._rz[:steps].cpu().double()
        if steps == 0:
            return alphas
        betas = rz[1:] / rz[:-1]
        diagonal = 1 / alphas
        diagonal[1:] += betas / alphas[:-1]
        off_diagonal = betas.sqrt() / alphas[:-1]
        tridiagonal = diagonal.diag() + off_diagonal.diag(1) + off_diagonal.diag(-1)
        if self._z is None or shift == 0:
            return torch.linalg.eigvalsh(tridiagonal) - shift
        z = self._z[:steps]
        scale = (-1.0) ** torch.arange(steps) / rz.sqrt()
        gram = (z @ z.T).cpu().double() * scale.outer(scale)
        return torch.linalg.eigvalsh(tridiagonal - shift * gram)


def conjugate_gradient(
    operator: Operator,
    b: Tensor,
    *,
    max_steps: int,
    start: Tensor | None = None,
    preconditioner: Tensor | None = None,
    tolerance: float | None = None,
    reorthogonalise: bool = False,
) -> Solution:
    """Approximately solve `operator(x) = b`, for a symmetric positive definite operator and a flat `b`.

    Args:
        max_steps: the maximum number of steps. Each costs one product, and so does `start`.
        start: the first guess, in place of zero.
        preconditioner: the positive diagonal of a matrix that approximates the operator.
        tolerance: the relative residual at which to stop; by default, near rounding error.
        reorthogonalise: keep each residual, and hold the next ones orthogonal to them. Without that, rounding makes
            an ill-conditioned solve find its top eigenvectors again and again.
    """
    limits = torch.finfo(b.dtype)
    tolerance = 10 * limits.eps if tolerance is None else tolerance
    # Solving for a right-hand side of unit size keeps the squares of a tiny gradient from underflowing.
    b_scale = b.abs().amax()
    divisor = b_scale.clamp_min(limits.tiny)
    b = b / divisor
    if start is None:
        x = torch.zeros_like(b)
        r = b.clone()
    else:
        x = start * (b_scale.sign() / divisor)
        r = b - operator(x)

    z_rows = None if preconditioner is None else b.new_empty(max_steps, len(b))
    r_rows = b.new_zeros(max_steps, len(b)) if reorthogonalise else None
    alphas = b.new_zeros(max_steps)
    rz_history = b.new_zeros(max_steps)
    rz_threshold = tolerance**2 * b.dot(b if preconditioner is None else b / preconditioner)
    active = torch.ones((), dtype=torch.bool, device=b.device)
    search = b
    for step in range(max_steps):
        z = r if z_rows is None or preconditioner is None else torch.div(r, preconditioner, out=z_rows[step])
        rz = r.dot(z)
        active = active & (rz > rz_threshold)
        # Reading `active` would stall a GPU, so there the remaining steps run with a step size of zero.
        if b.is_cpu and not active:
            break
        if step == 0:
            search = z.clone()
        else:
            beta = torch.where(active, rz / rz_history[step - 1], 0)
            search = torch.addcmul(z, search, beta)
        product = operator(search)
        search_curvature = search.dot(product)
        active = active & ~(search_curvature <= 0)  # written so that a NaN reaches the caller
        alpha = torch.where(active, rz / search_curvature, 0)
        x.addcmul_(search, alpha)
        if r_rows is not None:
            r_rows[step] = r * torch.where(active, rz.rsqrt(), 0)
        r.addcmul_(product, alpha, value=-1)
        if r_rows is not None:
            past_residuals = r_rows[: step + 1]
            r -= (past_residuals @ (r if preconditioner is None else r / preconditioner)) @ past_residuals
        alphas[step] = alpha
        rz_history[step] = rz
    return Solution(x * divisor, r.norm() / b.norm().clamp_min(limits.tiny), alphas, rz_history, z_rows)
