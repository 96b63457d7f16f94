"""Running averages of Kronecker factors, and solves with their product."""

from typing import TypedDict

import torch
from torch import Tensor

from curvrl.linalg.cg import Operator

_FIRST_ITERATIONS = 3  # subspace iterations when the basis starts at random


class Spectrum(TypedDict):
    """A symmetric matrix with the eigenvalues `values` along `basis`, and `rest` in every other direction.

    `basis` is `(width, rank)`, `values` is `(rank,)` and `rest` is a scalar.
    """

    basis: Tensor
    values: Tensor
    rest: Tensor


def averaged_spectrum(
    past: Spectrum | None, rows: Tensor, past_weight: float, rank: int, generator: torch.Generator
) -> Spectrum:
    """The weighted average of `past` and `rowsᵀrows`, truncated to `rank` with its trace preserved.

    `rows` is `(n, width)`. Below full rank, the basis tracks the leading eigenvectors by one subspace iteration per
    call.
    """
    width = rows.shape[1]

    def multiply(matrix: Tensor) -> Tensor:
        product = torch.linalg.multi_dot([rows.T, rows, matrix])
        if past is None:
            return product
        coordinates = (past["values"] - past["rest"])[:, None] * (past["basis"].T @ matrix)
        return product.lerp(past["basis"] @ coordinates + past["rest"] * matrix, past_weight)

    if rank >= width:
        values, basis = torch.linalg.eigh(multiply(torch.eye(width).to(rows)))
        return Spectrum(basis=basis, values=values.clamp_min(0), rest=values.new_zeros(()))
    basis = torch.randn(width, rank, generator=generator).to(rows) if past is None else past["basis"]
    for _ in range(_FIRST_ITERATIONS if past is None else 1):
        basis = torch.linalg.qr(multiply(basis)).Q
    values, rotation = torch.linalg.eigh(basis.T @ multiply(basis))
    trace = rows.square().sum()
    if past is not None:
        trace = trace.lerp(_trace(past), past_weight)
    rest = (trace - values.sum()) / (width - rank)
    return Spectrum(basis=basis @ rotation, values=values.clamp_min(0), rest=rest.clamp_min(0))


def trace_damped(spectrum: Spectrum, share: float) -> Spectrum:
    """The matrix `M + share · trace(M) · I`."""
    shift = share * _trace(spectrum)
    return Spectrum(basis=spectrum["basis"], values=spectrum["values"] + shift, rest=spectrum["rest"] + shift)


def kronecker_solver(left: Spectrum, right: Spectrum, damping: float) -> Operator:
    """The map from `b` to the matrix `X` for which `left X right + damping·X = b`."""
    left_values, right_values = (torch.cat([side["values"], side["rest"][None]]) for side in (left, right))
    inverse_eigenvalues = 1 / (left_values.outer(right_values) + damping)
    gains, rest_gains = inverse_eigenvalues.split(len(right["values"]), 1)
    basis = right["basis"]
    if _is_full_rank(right):
        scale_in_basis = _eigenbasis_scaling(left, gains)
        return lambda b: scale_in_basis(b @ basis) @ basis.T
    scale_by_rest = _eigenbasis_scaling(left, rest_gains)
    scale_in_basis = _eigenbasis_scaling(left, gains - rest_gains)
    return lambda b: scale_by_rest(b).addmm_(scale_in_basis(b @ basis), basis.T)


def _eigenbasis_scaling(spectrum: Spectrum, gains: Tensor) -> Operator:
    """The operator that scales by a row of `gains` along each eigenvector, and by the last row elsewhere."""
    basis = spectrum["basis"]
    rest = gains[-1]
    gains = gains[:-1]
    if not _is_full_rank(spectrum):
        excess = gains - rest
        return lambda b: (rest * b).addmm_(basis, excess * (basis.T @ b))
    if len(rest) == 1:  # every column has the same gains, so one precomputed matrix is enough
        return ((basis * gains.T) @ basis.T).matmul
    return lambda b: basis @ (gains * (basis.T @ b))


def _trace(spectrum: Spectrum) -> Tensor:
    width, rank = spectrum["basis"].shape
    return spectrum["values"].sum() + (width - rank) * spectrum["rest"]


def _is_full_rank(spectrum: Spectrum) -> bool:
    return len(spectrum["values"]) == len(spectrum["basis"])
