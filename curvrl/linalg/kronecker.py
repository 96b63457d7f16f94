"""Running averages of Kronecker factors, and solves with their product."""

from typing import TypedDict

import torch
from torch import Tensor

from curvrl.linalg.cg import Operator

_FIRST_ITERATIONS = 3


class Spectrum(TypedDict):
    """The symmetric matrix with the eigenvalues `values` along `basis`, and `rest` in every other direction."""

    basis: Tensor
    values: Tensor
    rest: Tensor


def averaged_spectrum(
    past: Spectrum | None, rows: Tensor, past_weight: float, rank: int, generator: torch.Generator
) -> Spectrum:
    """The mix of `past` and `rowsᵀrows`, cut to `rank` with its trace kept.

    Below full rank, the basis follows the leading eigenvectors by one subspace iteration a call.
    """
    width = rows.shape[1]

    def multiply(matrix: Tensor) -> Tensor:
        product = torch.linalg.multi_dot([rows.T, rows, matrix])
        if past is None:
            return product
        along = (past["values"] - past["rest"])[:, None] * (past["basis"].T @ matrix)
        return product.lerp(past["basis"] @ along + past["rest"] * matrix, past_weight)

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


def lifted(spectrum: Spectrum, share: float) -> Spectrum:
    """The matrix plus `share` times its trace, times the identity."""
    shift = share * _trace(spectrum)
    return Spectrum(basis=spectrum["basis"], values=spectrum["values"] + shift, rest=spectrum["rest"] + shift)


def kronecker_solver(left: Spectrum, right: Spectrum, damping: float) -> Operator:
    """The map from `b` to the matrix `X` for which `left X right + damping·X = b`."""
    left_values, right_values = (torch.cat([side["values"], side["rest"][None]]) for side in (left, right))
    gains, rest_gains = (1 / (left_values.outer(right_values) + damping)).split(len(right["values"]), 1)
    basis = right["basis"]
    if _is_whole(right):
        along = _stretch(left, gains)
        return lambda b: along(b @ basis) @ basis.T
    everywhere = _stretch(left, rest_gains)
    along = _stretch(left, gains - rest_gains)
    return lambda b: everywhere(b).addmm_(along(b @ basis), basis.T)


def _stretch(spectrum: Spectrum, gains: Tensor) -> Operator:
    """Multiplies by a row of `gains` along each eigenvector, and by the last row in the other directions."""
    basis, gains, rest = spectrum["basis"], gains[:-1], gains[-1]
    if not _is_whole(spectrum):
        excess = gains - rest
        return lambda b: (rest * b).addmm_(basis, excess * (basis.T @ b))
    if len(rest) == 1:  # the same for every column, so one matrix does it
        return ((basis * gains.T) @ basis.T).matmul
    return lambda b: basis @ (gains * (basis.T @ b))


def _trace(spectrum: Spectrum) -> Tensor:
    width, rank = spectrum["basis"].shape
    return spectrum["values"].sum() + (width - rank) * spectrum["rest"]


def _is_whole(spectrum: Spectrum) -> bool:
    return len(spectrum["values"]) == len(spectrum["basis"])
