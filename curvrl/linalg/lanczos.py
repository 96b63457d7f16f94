"""Lanczos' method for the extreme eigenvalues of a symmetric operator."""

import torch
from torch import Tensor

from curvrl.linalg.cg import Operator


def lanczos(operator: Operator, start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The ascending Ritz values after at most `steps` products, and the Ritz vector of the largest.

    There are fewer values than `steps` where `start` lies in a smaller invariant subspace.
    """
    limits = torch.finfo(start.dtype)
    size = start.abs().amax()
    vector = start / size if size > 0 else torch.ones_like(start)
    steps = min(steps, len(start))
    basis = start.new_empty(steps, len(start))
    projected = start.new_zeros(steps, steps)
    for step in range(steps):
        basis[step] = vector / vector.norm()
        basis_so_far = basis[: step + 1]
        product = operator(basis[step])
        projected[step, : step + 1] = basis_so_far @ product
        # Orthogonalising twice against the whole basis keeps eigenvalues from appearing twice.
        vector = product - projected[step, : step + 1] @ basis_so_far
        vector -= (basis_so_far @ vector) @ basis_so_far
        if vector.norm() <= 100 * limits.eps * projected.abs().amax():
            break
    values, vectors = torch.linalg.eigh(projected[: len(basis_so_far), : len(basis_so_far)], UPLO="L")
    return values, vectors[:, -1] @ basis_so_far
