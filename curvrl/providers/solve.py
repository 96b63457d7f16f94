"""The damped solve that CG and AdaCurv share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.linalg.cg import Operator, Solution, conjugate_gradient


@dataclass(frozen=True)
class DampedSolve:
    """The solution of `((1-ρ)C + damping·I) vector = b`, whole or one block at a time."""

    vector: Tensor
    rho: float
    damping: float
    parts: Sequence[Solution]

    def stats(self) -> dict[str, float]:
        return {"cg_residual": max(float(part.residual) for part in self.parts), "damping": self.damping}

    def eigenvalues(self) -> Tensor:
        """Ritz values of the preconditioned `C` without the damping, which would otherwise feed back into itself."""
        values = torch.cat([part.ritz_values(self.damping) for part in self.parts])
        return values.clamp_min(0) / (1 - self.rho)


def solve_damped(
    curvature: Curvature,
    b: Tensor,
    *,
    damping: float,
    max_steps: int,
    rho: float = 0.0,
    start: Tensor | None = None,
    preconditioner: Tensor | None = None,
    block_diagonal: bool = False,
    tolerance: float = 0.0,
    reorthogonalise: bool = False,
) -> DampedSolve:
    """Solve `((1-ρ)C + damping·I) x = b` by conjugate gradient, for each layer separately if `block_diagonal`."""

    def solve_block(block: slice) -> Solution:
        matrix = _diagonal_block(curvature, block) if block_diagonal else curvature

        def solve_from(guess: Tensor | None) -> Solution:
            return conjugate_gradient(
                lambda v: torch.add(damping * v, matrix(v), alpha=1 - rho),
                b[block],
                max_steps=max_steps,
                start=guess,
                preconditioner=None if preconditioner is None else preconditioner[block],
                tolerance=tolerance or None,
                reorthogonalise=reorthogonalise,
            )

        if start is not None:
            solution = solve_from(start[block])
            # A few steps from a stale guess can give an ascent direction. Steps from zero never do.
            if solution.x.dot(b[block]) > 0:
                return solution
        return solve_from(None)

    parts = [solve_block(block) for block in (curvature.blocks if block_diagonal else [slice(None)])]
    return DampedSolve(torch.cat([part.x for part in parts]), rho, damping, parts)


def _diagonal_block(curvature: Curvature, block: slice) -> Operator:
    """The product with one block on the curvature's diagonal."""

    def multiply(part: Tensor) -> Tensor:
        padded = torch.zeros_like(curvature.params)
        padded[block] = part
        return curvature(padded)[block]

    return multiply
