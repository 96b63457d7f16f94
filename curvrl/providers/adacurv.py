"""Adaptive curvature gradient descent (Barron 2019, chapters 3 and 4)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require, require_choice
from curvrl.linalg import lanczos, shrinkage_intensity
from curvrl.providers import lagged
from curvrl.providers.base import Direction, StatefulProvider
from curvrl.providers.solve import DampedSolve, solve_damped

# At ρ = 1 the solve would not see the curvature, so its coefficients could never lower ρ again.
_MAX_RHO = 0.99
_PRECONDITIONER_OFFSET = 1e-3


@dataclass(kw_only=True, eq=False)
class AdaCurv(StatefulProvider):
    """Solves `((1-ρ)C(θ⁻) + d·I) ν = (1-β₂ᵗ) m̂` for an averaged gradient `m̂` and a lagged point `θ⁻`.

    Attributes:
        form: how gradients and curvatures are averaged. Adagrad uses neither beta.
        beta1: `β₁`, the weight of past gradients. With 0, the Adam form is AdaCurv-Newton.
        beta2: `β₂`, the weight of past curvatures.
        lag_rule: how `θ⁻` is averaged with the current parameters: with the weight of past curvatures
            ("approximate"), or with the best weight on a grid ("optimal").
        shrinkage: where the eigenvalues behind `ρ` come from: the last solve's coefficients, or Lanczos.
        damping: the minimum of `d = ρτ/p`, and `d` itself when shrinkage is off.
        max_steps: the maximum number of conjugate gradient steps.
        warm_start: the solve starts from this multiple of the last direction.
        precondition: whether to precondition by averaged squared gradients.
        block_diagonal: whether to solve each layer's block alone.
        lanczos_steps: the number of eigenvalues that Lanczos shrinkage estimates.
        lanczos_every: the number of steps for which those eigenvalues are reused.
        amsgrad_steps: the Lanczos steps for each of the two top eigenvalues that AMSGrad compares.
        tolerance, reorthogonalise: as in `CG`.
    """

    form: Literal["adam", "amsgrad", "adagrad"] = "adam"
    beta1: float = 0.5
    beta2: float = 0.5
    lag_rule: Literal["approximate", "optimal"] = "approximate"
    shrinkage: Literal["cg", "lanczos", "off"] = "cg"
    damping: float = 0.01
    max_steps: int = 10
    warm_start: float = 0.5
    precondition: bool = True
    block_diagonal: bool = False
    lanczos_steps: int = 10
    lanczos_every: int = 1
    amsgrad_steps: int = 3
    tolerance: float = 0.0
    reorthogonalise: bool = False

    def __post_init__(self) -> None:
        require_choice("form", self.form, ("adam", "amsgrad", "adagrad"))
        require_choice("lag_rule", self.lag_rule, ("approximate", "optimal"))
        require_choice("shrinkage", self.shrinkage, ("cg", "lanczos", "off"))
        for name in ("beta1", "beta2", "tolerance"):
            require(0 <= getattr(self, name) < 1, f"{name} must be at least 0 and below 1.")
        for name in ("max_steps", "lanczos_steps", "lanczos_every", "amsgrad_steps"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1.")
        require(self.damping >= 0, f"damping must not be negative, but is {self.damping}.")
        require(0 <= self.warm_start <= 1, f"warm_start must be from 0 to 1, but is {self.warm_start}.")
        self._state = {}

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        state = self._state
        t = state["step"] = state.get("step", 0) + 1
        is_adagrad = self.form == "adagrad"
        beta1 = 0.0 if is_adagrad else self.beta1
        past_weight = (t - 1) / t if is_adagrad else self.beta2
        bias_correction = 1.0 if is_adagrad else 1 - self.beta2**t

        mean = self._average("mean", gradient, beta1) / (1 - beta1**t)
        preconditioner = None
        if self.precondition:
            preconditioner = self._average("squares", _scaled_squares(gradient), past_weight) / bias_correction
        curvature = self._move_lagged_point(curvature, past_weight, gradient)
        solve = self._solve(curvature, bias_correction * mean, preconditioner)
        state["direction"] = solve.vector.clone()

        decrement = float(mean.dot(solve.vector)) if beta1 else None
        return Direction(solve.vector, solve.damping, decrement, {**solve.stats(), "shrinkage": solve.rho})

    def _average(self, key: str, value: Tensor, past_weight: float) -> Tensor:
        """Update and return the moving average that is stored under `key`."""
        past = self._state.get(key)
        self._state[key] = (1 - past_weight) * value if past is None else value.lerp(past, past_weight)
        return self._state[key]

    def _move_lagged_point(self, current: Curvature, past_weight: float, gradient: Tensor) -> Curvature:
        """Move `θ⁻` towards the current parameters, and return the curvature there."""
        state = self._state
        updated = current
        if "lagged" in state:
            past = current.at(state["lagged"])
            gamma = past_weight
            if self.lag_rule == "optimal":
                gamma = lagged.optimal_weight(past, current, past_weight, state["direction"])
            updated = lagged.between(past, current, gamma)
            if self.form == "amsgrad":
                guess = state.get("top_eigenvector", gradient)
                updated, state["top_eigenvector"] = lagged.with_larger_top_eigenvalue(
                    past, updated, guess, self.amsgrad_steps
                )
        state["lagged"] = updated.params.clone()
        return updated

    def _solve(self, curvature: Curvature, b: Tensor, preconditioner: Tensor | None) -> DampedSolve:
        """Solve the shrunk and damped system for `b`, and update the eigenvalues that set the shrinkage."""
        state = self._state
        start = self.warm_start * state["direction"] if self.warm_start and "direction" in state else None

        def solve() -> DampedSolve:
            rho, damping = self._rho_and_damping(curvature)
            return solve_damped(
                curvature,
                b,
                rho=rho,
                damping=damping,
                max_steps=self.max_steps,
                start=start,
                preconditioner=preconditioner,
                block_diagonal=self.block_diagonal,
                tolerance=self.tolerance,
                reorthogonalise=self.reorthogonalise,
            )

        if self.shrinkage == "lanczos" and (state["step"] - 1) % self.lanczos_every == 0:
            state["eigenvalues"] = lanczos(curvature, b, self.lanczos_steps)[0].clamp_min(0)
        elif self.shrinkage == "cg" and "eigenvalues" not in state:  # the first step needs a trial solve
            state["eigenvalues"] = solve().eigenvalues()
        result = solve()
        if self.shrinkage == "cg":
            state["eigenvalues"] = result.eigenvalues()
        return result

    def _rho_and_damping(self, curvature: Curvature) -> tuple[float, float]:
        """The shrinkage intensity `ρ` and the damping `d`."""
        eigenvalues = self._state.get("eigenvalues")
        if self.shrinkage == "off" or eigenvalues is None or not eigenvalues.any():
            return 0.0, self.damping
        size = len(curvature.params)
        rho = min(shrinkage_intensity(eigenvalues, size, curvature.n_samples), _MAX_RHO)
        return rho, max(rho * float(eigenvalues.sum()) / size, self.damping)


def _scaled_squares(gradient: Tensor) -> Tensor:
    """`(g²/‖g‖² + 10⁻³)^¾`. Dividing by the norm makes the direction independent of the scale of the loss."""
    unit = gradient / gradient.norm().clamp_min(torch.finfo(gradient.dtype).tiny ** 0.5)
    root = unit.square_().add_(_PRECONDITIONER_OFFSET).sqrt_()
    return root * root.sqrt()  # several times as fast as pow(0.75)
