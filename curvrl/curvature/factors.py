"""A curvature's Kronecker factors (Martens and Grosse 2015), as the rows that they are sums over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: The fewest probes behind a diagonal. A layer's factor averages over samples, but a diagonal only over probes.
DIAGONAL_PROBES = 8
_MOST_PROBES = 16
_KRYLOV_STEPS = 4  # more would be lost in the noise of the sample


@dataclass(frozen=True)
class LayerFactors:
    """A layer's block as `slopesᵀslopes ⊗ inputsᵀinputs`, for its weight as a matrix with the bias as a last column.

    Attributes:
        weight, bias: their places in the flat parameters.
    """

    weight: slice
    bias: slice | None
    inputs: Tensor
    slopes: Tensor

    @staticmethod
    def of_rows(weight: slice, bias: slice | None, inputs: Tensor, slopes: Tensor) -> "LayerFactors":
        """From what went into the layer, a row at a time, and the slopes of `probes` at what came out."""
        if bias is not None:
            inputs = torch.nn.functional.pad(inputs, (0, 1), value=1)
        return LayerFactors(weight, bias, inputs * len(inputs) ** -0.5, slopes)


@dataclass(frozen=True)
class Factors:
    """An estimate of a curvature: factors for each layer, and a diagonal for each other parameter at its place."""

    layers: Sequence[LayerFactors]
    diagonals: Sequence[tuple[slice, Tensor]]


def probes(
    hessian: Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]],
    outputs: Sequence[Tensor],
    count: int,
    generator: torch.Generator,
) -> Iterator[tuple[Tensor, ...]]:
    """Slopes `u` for the outputs whose `Σ uuᵀ` is about `H` on average, and exactly where each output has its own.

    They stand for the gradients of sampled labels, and need only products with `H`.
    """
    sizes = [output.numel() for output in outputs]

    def shaped(flat: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.view(own.shape).to(own.dtype) for part, own in zip(flat.split(sizes), outputs, strict=True))

    def multiply(flat: Tensor) -> Tensor:
        return torch.cat([part.reshape(-1) for part in hessian(shaped(flat))]).to(flat)

    signs = 2 * torch.randint(2, (sum(sizes),), generator=generator) - 1
    signs = signs.to(outputs[0].device, torch.promote_types(outputs[0].dtype, torch.float32))
    count = min(max(count, 1), _MOST_PROBES, len(signs))
    steps = count if count == len(signs) else _KRYLOV_STEPS
    for first in range(count):
        dealt = torch.zeros_like(signs)
        dealt[first::count] = signs[first::count]
        yield shaped(_root_times(multiply, dealt, steps))


def _root_times(multiply: Callable[[Tensor], Tensor], vector: Tensor, steps: int) -> Tensor:
    """`H^½ vector` as `HV (VᵀHV)^-½ Vᵀvector`, for a Krylov basis `V`. This form stays in the range of `H`."""
    rounding = 100 * torch.finfo(vector.dtype).eps
    basis, products = vector.new_empty(2, steps, len(vector))
    new = vector
    for size in range(1, steps + 1):
        basis[size - 1] = new / new.norm()
        products[size - 1] = multiply(basis[size - 1])
        new = products[size - 1] / products[size - 1].abs().amax()
        for _ in range(2):
            new -= (basis[:size] @ new) @ basis[:size]
        if not new.abs().amax() > rounding:
            break
    values, vectors = torch.linalg.eigh((basis[:size] @ products[:size].T).nan_to_num())
    roots = torch.where(values > rounding * values[-1].abs(), values.rsqrt(), 0)
    return vector.norm() * (vectors @ (roots * vectors[0])) @ products[:size]
