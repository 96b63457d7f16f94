"""Kronecker-factored approximate curvature (Martens and Grosse 2015)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require
from curvrl.linalg.kronecker import Spectrum, averaged_spectrum, kronecker_solver, trace_damped
from curvrl.providers.base import Direction, StatefulProvider, UnusableDirection


@dataclass(kw_only=True, eq=False)
class KFAC(StatefulProvider):
    """Solves `(G ⊗ A + damping·I) ν = g` for each layer, with `A` from its inputs and `G` from its output gradients.

    Parameters outside linear and convolutional layers get a diagonal.

    Attributes:
        input_damping, output_damping: the damping of `A` and of `G`, each as a fraction of that factor's trace. So a
            wider factor, whose estimate is poorer, is damped more. If either is set, a diagonal is damped by its mean.
        samples: the size of the sub-batch that the factors come from.
        refresh_every: the steps between updates of the factors. Before the first such interval ends, they are also
            updated at each power of two.
        decay: the weight of the past factors at a refresh.
        dense_width: a wider factor is kept as `rank` leading eigenvectors and one value for all the rest.
    """

    damping: float = 0.1
    input_damping: float = 0.0
    output_damping: float = 0.0
    samples: int = 256
    refresh_every: int = 4
    decay: float = 0.8
    dense_width: int = 300
    rank: int = 32

    def __post_init__(self) -> None:
        require(self.damping > 0, f"damping must be positive, but is {self.damping}.")
        for name in ("input_damping", "output_damping"):
            require(getattr(self, name) >= 0, f"{name} must not be negative.")
        for name in ("samples", "refresh_every", "dense_width", "rank"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1.")
        require(0 <= self.decay < 1, f"decay must be at least 0 and below 1, but is {self.decay}.")
        self._state = {}
        self._solver: _Solver | None = None

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        step = self._state.get("step", 0)
        is_early_refresh = step < self.refresh_every and step.bit_count() == 1  # a power of two
        is_due = step % self.refresh_every == 0 or is_early_refresh
        if is_due or self._current_solver(gradient).lacks_estimate_for(gradient):
            self._refresh(curvature, torch.Generator().manual_seed(step))
        self._state["step"] = step + 1
        return Direction(self._current_solver(gradient)(gradient), self.damping, stats={"damping": self.damping})

    def state_dict(self) -> dict[str, Any]:
        # A refresh replaces the values and never modifies them, so the backup before each step can be a shallow copy.
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._solver = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solver": None}

    def _current_solver(self, like: Tensor) -> "_Solver":
        if self._solver is None or self._solver.damping != self.damping:  # a line search changes it
            self._solver = _Solver(self._state, like, self.damping, self.input_damping, self.output_damping)
        return self._solver

    def _refresh(self, curvature: Curvature, generator: torch.Generator) -> None:
        """Update the factors and diagonals from one batch.

        Parameters that this batch does not reach, such as another task's head, keep their past estimate or have none.
        """
        layers = dict(self._state.get("layers", {}))
        diagonals = dict(self._state.get("diagonals", {}))
        factors = curvature.factors(self.samples, generator)

        def averaged(past: Spectrum | None, rows: Tensor) -> Spectrum:
            if not rows.square().sum().isfinite():
                raise UnusableDirection("the curvature's factors are not finite")
            rank = rows.shape[1] if rows.shape[1] <= self.dense_width else self.rank
            return averaged_spectrum(past, rows, self.decay, rank, generator)

        for layer in factors.layers:
            if layer.slopes.any():
                past = layers.get(layer.weight.start, {})
                layers[layer.weight.start] = {
                    "places": [[place.start, place.stop] for place in (layer.weight, layer.bias) if place],
                    "inputs": averaged(past.get("inputs"), layer.inputs),
                    "outputs": averaged(past.get("outputs"), layer.slopes),
                }
        for place, diagonal in factors.diagonals:
            if diagonal.any():
                diagonals[place.start] = diagonal.lerp(diagonals.get(place.start, diagonal), self.decay)
        self._state |= {"layers": layers, "diagonals": diagonals}
        self._solver = None


class _Solver:
    """The inverse of the damped estimate, cached until the next refresh."""

    def __init__(
        self, state: dict[str, Any], like: Tensor, damping: float, input_damping: float, output_damping: float
    ) -> None:
        self.damping = damping
        self._diagonal = torch.full_like(like, damping)
        self._layers = []
        has_no_estimate = torch.ones_like(like, dtype=torch.bool)
        for start, values in state["diagonals"].items():
            place = slice(start, start + len(values))
            self._diagonal[place] += values + values.mean() if input_damping or output_damping else values
            has_no_estimate[place] = False
        for layer in state["layers"].values():
            left = trace_damped(layer["outputs"], output_damping)
            right = trace_damped(layer["inputs"], input_damping)
            places = [slice(*place) for place in layer["places"]]
            self._layers.append((places, len(left["basis"]), kronecker_solver(left, right, damping)))
            for place in places:
                has_no_estimate[place] = False
        self._unestimated_indices = has_no_estimate.nonzero()

    def lacks_estimate_for(self, gradient: Tensor) -> bool:
        """Whether `gradient` reaches parameters with no estimate, whose step only the damping would limit."""
        return len(self._unestimated_indices) > 0 and bool(gradient[self._unestimated_indices].any())

    def __call__(self, gradient: Tensor) -> Tensor:
        vector = gradient / self._diagonal
        for places, height, solve in self._layers:
            parts = [gradient[place].view(height, -1) for place in places]
            solved = solve(torch.cat(parts, 1)).split_with_sizes([part.shape[1] for part in parts], 1)
            for place, part in zip(places, solved, strict=True):
                vector[place].view_as(part).copy_(part)
        return vector
