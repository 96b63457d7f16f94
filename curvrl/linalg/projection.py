"""Stochastic Hessian Projection (Duersch and Catanach): a Hessian estimate from a window of SGD steps."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_OVERSAMPLING = 5


@dataclass(frozen=True)
class Projection:
    """The estimate `H ≈ basis @ hessian @ basis.T` in the subspace that a window explored.

    `basis` is `(n_params, rank)` and `hessian` is `(rank, rank)`.
    """

    basis: Tensor
    hessian: Tensor

    @property
    def h_max(self) -> float | None:
        """The top eigenvalue, or None where the subspace is unexplored, flat or curved downward."""
        if self.hessian.numel() == 0:
            return None
        top = float(torch.linalg.eigvalsh(self.hessian)[-1])
        return top if top > 0 else None

    @property
    def top_direction(self) -> Tensor:
        """The unit eigenvector of `h_max`, `(n_params,)`."""
        return self.basis @ torch.linalg.eigh(self.hessian).eigenvectors[:, -1]


def pivot_columns(matrix: Tensor, count: int) -> Tensor:
    """The first `count` pivots of a QR factorisation with column pivoting."""
    remainder = matrix / matrix.abs().amax()
    pivots = []
    for _ in range(count):
        pivot = torch.einsum("ij,ij->j", remainder, remainder).argmax()
        column = torch.nn.functional.normalize(remainder[:, pivot], dim=0, eps=torch.finfo(matrix.dtype).tiny)
        remainder.addr_(column, column @ remainder, alpha=-1)
        remainder[:, pivot] = 0
        pivots.append(pivot)
    return torch.stack(pivots)


def project_hessian(params: Tensor, gradients: Tensor, rank: int, seed: int = 0) -> Projection:
    """Fit a symmetric Hessian of at most `rank` to a window of `params` and `gradients`, each `(steps, n_params)`.

    With `Θ` and `G` the centred window as columns, the basis `U` holds the leading eigenvectors of
    `ΘGᵀ + GΘᵀ`, rotated so that `UᵀΘΘᵀU = diag(τ)`, and the Hessian is
    `(UᵀΘGᵀU + UᵀGΘᵀU) ⊘ (τeᵀ + eτᵀ)`. In single precision, subtract a point near the window
    from `params` first: only their differences matter.
    """
    size = params.shape[1]
    width = min(rank + _OVERSAMPLING, size)
    unexplored = Projection(params.new_zeros(size, 0), params.new_zeros(0, 0))

    def window_coordinates(rows: Tensor) -> tuple[Tensor, Tensor]:
        # Centring these small coordinates does the same as centring the window, without a pass over it.
        return _centred(rows @ params.T), _centred(rows @ gradients.T)

    def times_matrix(theta: Tensor, g: Tensor) -> Tensor:
        """`rows @ (ΘGᵀ + GΘᵀ)`, given the `window_coordinates` of `rows`."""
        return torch.addmm(theta @ gradients, g, params)

    generator = torch.Generator(params.device).manual_seed(seed)
    probes = params.new_empty(width, size).uniform_(-1, 1, generator=generator)
    sketch = times_matrix(*window_coordinates(probes))
    if not 0 < float(sketch.abs().amax()) < math.inf:
        return unexplored
    pivots = pivot_columns(sketch, width)
    candidate = _orthonormal(times_matrix(_centred(params[:, pivots].T), _centred(gradients[:, pivots].T)))
    refined = _orthonormal(times_matrix(*window_coordinates(candidate)))

    theta, g = (coordinates.double() for coordinates in window_coordinates(refined))
    coupling = theta @ g.T + g @ theta.T
    if not coupling.isfinite().all():
        return unexplored
    leading = torch.linalg.eigh(coupling).eigenvectors[:, -rank:]
    tau, rotation = torch.linalg.eigh(leading.T @ theta @ theta.T @ leading)
    explored = tau > 100 * torch.finfo(params.dtype).eps * theta.square().sum()
    tau = tau[explored]
    change_of_basis = leading @ rotation[:, explored]
    hessian = (change_of_basis.T @ coupling @ change_of_basis) / (tau[:, None] + tau)
    return Projection(refined.T @ change_of_basis.to(params.dtype), hessian.to(params.dtype))


def _centred(coordinates: Tensor) -> Tensor:
    coordinates = coordinates - coordinates[:, :1]  # a constant then gives exact zeros
    return coordinates - coordinates.mean(dim=1, keepdim=True)


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T
