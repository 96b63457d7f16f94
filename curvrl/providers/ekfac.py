"""Adam's moments in the eigenbasis of each layer's Kronecker factors.

See George et al., Fast Approximate Natural Gradient Descent in a Kronecker-factored Eigenbasis, and Vyas et al.,
SOAP: Improving and Stabilizing Shampoo using Adam.
"""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.errors import require
from curvrl.providers.adam import Adam
from curvrl.providers.base import Direction, UnusableDirection

_RIDGE = 1e-4  # relative to a factor's mean eigenvalue. It keeps the basis stable in the factor's null space.


class Factor(TypedDict):
    """A running second moment, and its eigenvectors as columns by descending eigenvalue. Both are `(width, width)`."""

    matrix: Tensor
    basis: Tensor


@dataclass(kw_only=True, eq=False)
class EKFAC(Adam):
    """Rotates each layer's gradient into the eigenbasis of `G ⊗ A`, takes Adam's direction there, and rotates it back.

    `A` is the second moment of the layer's inputs, and `G` that of the gradients at its outputs. Parameters outside
    linear and convolutional layers get plain Adam.

    Attributes:
        beta1, beta2, damping: as in `Adam`.
        samples: the size of the sub-batch that the factors come from.
        refresh_every: the steps between updates of the factors and their bases. Before the first such interval
            ends, they are also updated at each power of two.
        decay: the weight of the past factors at a refresh.
        dense_width: a layer's input or output side is not rotated if it is wider than this.
    """

    samples: int = 256
    refresh_every: int = 64
    decay: float = 0.8
    dense_width: int = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("samples", "refresh_every", "dense_width"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1.")
        require(0 <= self.decay < 1, f"decay must be at least 0 and below 1, but is {self.decay}.")
        self._basis: _Eigenbasis | None = None

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        step = self._state.get("step", 0)
        if self._basis is None:
            self._basis = _Eigenbasis(self._state.get("layers", {}), gradient)
        is_early_refresh = step < self.refresh_every and step.bit_count() == 1  # a power of two
        if step % self.refresh_every == 0 or is_early_refresh:
            self._basis = self._refresh(self._basis, curvature, torch.Generator().manual_seed(step))
        rotated = super().direction(self._basis.rotate(gradient), curvature)
        return replace(rotated, vector=self._basis.rotate_back(rotated.vector))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._basis = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_basis": None}

    def _refresh(self, old_basis: "_Eigenbasis", curvature: Curvature, generator: torch.Generator) -> "_Eigenbasis":
        """Update the factors from one batch, and carry Adam's moments over to the new basis."""
        state = self._state
        layers = dict(state.get("layers", {}))
        for layer in curvature.factors(self.samples, generator).layers:
            past = layers.get(layer.weight.start, {})
            layers[layer.weight.start] = {
                "places": [[place.start, place.stop] for place in (layer.weight, layer.bias) if place],
                "height": layer.slopes.shape[1],
                "inputs": self._updated_factor(past.get("inputs"), layer.inputs),
                "outputs": self._updated_factor(past.get("outputs"), layer.slopes),
            }
        state["layers"] = layers
        basis = _Eigenbasis(layers, curvature.params)
        if "mean" in state:
            state["mean"] = basis.rotate(old_basis.rotate_back(state["mean"]))
            # The squares cannot be rotated. Each stays with its eigenvector, which a refresh moves only a little.
            state["squares"] = state["squares"][old_basis.inverse_order][basis.order]
        return basis

    def _updated_factor(self, past: Factor | None, rows: Tensor) -> Factor | None:
        """Average `rowsᵀrows` into a factor and update its basis. None if it is wider than `dense_width`."""
        width = rows.shape[1]
        if width > self.dense_width:
            return None
        matrix = rows.T @ rows if past is None else (rows.T @ rows).lerp_(past["matrix"], self.decay)
        mean_eigenvalue = matrix.trace() / width
        if not mean_eigenvalue.isfinite():
            raise UnusableDirection("the curvature's factors are not finite")
        scaled = matrix / mean_eigenvalue.clamp_min(torch.finfo(matrix.dtype).tiny)
        scaled.diagonal().add_(_RIDGE)
        if past is None:
            basis = torch.linalg.eigh(scaled).eigenvectors.flip(1)
        else:  # one step of orthogonal iteration, which is cheaper and keeps the eigenvectors in their order
            basis = torch.linalg.qr(scaled @ past["basis"]).Q
        return Factor(matrix=matrix, basis=basis.contiguous())


class _Eigenbasis:
    """Rotates flat vectors into and out of the layers' eigenbases.

    A rotated vector holds each layer's matrix, with the bias as its last column, and then the remaining entries.

    Attributes:
        order: for each entry of a rotated vector, its index in the flat parameters.
    """

    def __init__(self, layers: dict[int, dict[str, Any]], like: Tensor) -> None:
        indices = torch.arange(len(like), device=like.device)
        is_outside_layers = torch.ones_like(indices, dtype=torch.bool)
        parts = []
        self._heights = []
        self._forward = []
        self._backward = []
        for layer in layers.values():
            columns = [indices[start:stop].view(layer["height"], -1) for start, stop in layer["places"]]
            parts.append(torch.cat(columns, 1).flatten())
            is_outside_layers[parts[-1]] = False
            left = layer["outputs"] and layer["outputs"]["basis"]
            right = layer["inputs"] and layer["inputs"]["basis"]
            self._heights.append(layer["height"])
            self._forward.append((_transposed(left), right))
            self._backward.append((left, _transposed(right)))
        parts.append(indices[is_outside_layers])
        self._sizes = [len(part) for part in parts]
        self.order = torch.cat(parts)
        self.inverse_order = torch.empty_like(indices).scatter_(0, self.order, indices)

    def rotate(self, vector: Tensor) -> Tensor:
        return self._multiplied(vector.index_select(0, self.order), self._forward)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return self._multiplied(rotated, self._backward).index_select(0, self.inverse_order)

    def _multiplied(self, vector: Tensor, sides: list[tuple[Tensor | None, Tensor | None]]) -> Tensor:
        """Replace each layer's matrix `M` by `left @ M @ right`, and copy the remaining entries."""
        # This loads numba, which other providers do not need.
        from curvrl.dense.matmul import TwoSidedProduct, write_products

        result = torch.empty_like(vector)
        *matrices, unrotated = vector.split_with_sizes(self._sizes)
        *products, unrotated_result = result.split_with_sizes(self._sizes)
        write_products(
            [
                TwoSidedProduct(left, matrix.view(height, -1), right, product.view(height, -1))
                for height, (left, right), matrix, product in zip(self._heights, sides, matrices, products, strict=True)
            ]
        )
        unrotated_result.copy_(unrotated)
        return result


def _transposed(basis: Tensor | None) -> Tensor | None:
    return None if basis is None else basis.T.contiguous()
