"""A curvature's Kronecker factors (Martens and Grosse 2015). A factor `RᵀR` is stored as its rows `R`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: The minimum number of probes for a diagonal estimate.
#: A layer's factor averages over samples, but a diagonal only over probes.
DIAGONAL_PROBES = 8
_MAX_PROBES = 16
_KRYLOV_STEPS = 4  # the gain from more steps would be below the sampling noise


@dataclass(frozen=True)
class LayerFactors:
    """A layer's block as `slopesᵀslopes ⊗ inputsᵀinputs`, for its weight as a matrix with the bias as a last column.

    Attributes:
        weight, bias: their slices of the flat parameters.
        inputs: the layer's inputs, `(rows, in_features)`, with one more column if there is a bias.
        slopes: the gradients at the layer's outputs, `(rows, out_features)`. Its number of rows may differ from that of
            `inputs`.
    """

    weight: slice
    bias: slice | None
    inputs: Tensor
    slopes: Tensor

    @staticmethod
    def of_rows(weight: slice, bias: slice | None, inputs: Tensor, slopes: Tensor) -> "LayerFactors":
        """Build the factors from the layer's raw inputs, and the gradients of `probes` at its outputs (`slopes`)."""
        if bias is not None:
            inputs = torch.nn.functional.pad(inputs, (0, 1), value=1)
        return LayerFactors(weight, bias, inputs * len(inputs) ** -0.5, slopes)


@dataclass(frozen=True)
class Factors:
    """An estimate of a curvature: Kronecker factors for each layer, and `(slice, diagonal)` for other parameters."""

    layers: Sequence[LayerFactors]
    diagonals: Sequence[tuple[slice, Tensor]]


def probes(
    hessian: Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]],
    outputs: Sequence[Tensor],
    count: int,
    generator: torch.Generator,
) -> Iterator[tuple[Tensor, ...]]:
    """Yield probes `u`, shaped like `outputs`, whose `Σ uuᵀ` approximates the output Hessian `H` in expectation.

    The sum is exact if there is one probe for each output element. The probes take the place of the gradients of
    sampled labels, and need only products with `H`.
    """
    sizes = [output.numel() for output in outputs]

    def unflatten(flat: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            part.view(output.shape).to(output.dtype) for part, output in zip(flat.split(sizes), outputs, strict=True)
        )

    def multiply(flat: Tensor) -> Tensor:
        return torch.cat([part.reshape(-1) for part in hessian(unflatten(flat))]).to(flat)

    signs = 2 * torch.randint(2, (sum(sizes),), generator=generator) - 1
    signs = signs.to(outputs[0].device, torch.promote_types(outputs[0].dtype, torch.float32))
    count = min(max(count, 1), _MAX_PROBES, len(signs))
    steps = count if count == len(signs) else _KRYLOV_STEPS
    for first in range(count):
        disjoint_signs = torch.zeros_like(signs)
        disjoint_signs[first::count] = signs[first::count]
        yield unflatten(_sqrt_matrix_product(multiply, disjoint_signs, steps))


def _sqrt_matrix_product(multiply: Callable[[Tensor], Tensor], vector: Tensor, steps: int) -> Tensor:
    """Approximate `H^½ vector` by `HV (VᵀHV)^-½ Vᵀvector`, for a Krylov basis `V`. This stays in the range of `H`."""
    rounding = 100 * torch.finfo(vector.dtype).eps
    basis, products = vector.new_empty(2, steps, len(vector))
    next_vector = vector
    for size in range(1, steps + 1):
        basis[size - 1] = next_vector / next_vector.norm()
        products[size - 1] = multiply(basis[size - 1])
        next_vector = products[size - 1] / products[size - 1].abs().amax()
        for _ in range(2):
            next_vector -= (basis[:size] @ next_vector) @ basis[:size]
        if not next_vector.abs().amax() > rounding:
            break
    values, vectors = torch.linalg.eigh((basis[:size] @ products[:size].T).nan_to_num())
    inverse_roots = torch.where(values > rounding * values[-1].abs(), values.rsqrt(), 0)
    return vector.norm() * (vectors @ (inverse_roots * vectors[0])) @ products[:size]
