"""The curvature operator that providers work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from curvrl.curvature.factors import DIAGONAL_PROBES, Factors, LayerFactors, probes

Tensors = tuple[Tensor, ...]
#: Multiplies changes of a model's outputs by the loss's Hessian with respect to those outputs.
OutputHessian = Callable[[Tensors], Tensors]


class Curvature(ABC):
    """A symmetric positive semi-definite matrix on one batch. Products are repeatable and have no side effects.

    Attributes:
        params: the flat parameters at which the matrix is taken.
        n_samples: the size of the batch.
        blocks: each layer's slice of `params`.
    """

    def __init__(self, params: Tensor, n_samples: int, blocks: Sequence[slice]) -> None:
        self.params = params
        self.n_samples = n_samples
        self.blocks = blocks

    @abstractmethod
    def __call__(self, vector: Tensor) -> Tensor:
        """The undamped product with a flat vector."""

    @abstractmethod
    def at(self, params: Tensor) -> "Curvature":
        """The matrix of the same batch at other parameters."""

    def minibatches(self, size: int) -> Sequence["Curvature"]:
        """Matrices of disjoint random parts that cover the batch, each of `size` samples or a few more.

        Each call draws new parts. If the batch cannot be split, the only part is the whole batch.
        """
        return [self]

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        """Estimate per-layer Kronecker factors from about `samples` of the batch, drawn with a CPU `generator`.

        An operator that has no information about layers estimates only the diagonal.
        """
        roots = probes(lambda parts: (self(parts[0]),), [self.params], DIAGONAL_PROBES, generator)
        diagonal = torch.stack([root for (root,) in roots]).square().sum(0)
        return Factors([], [(block, diagonal[block]) for block in self.blocks])


class SplittableCurvature(Curvature):
    """A curvature that is a mean over samples, and can be restricted to a subset of them."""

    @abstractmethod
    def _subset(self, indices: Tensor) -> Curvature:
        """The curvature of only the samples at `indices`."""

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(0)

    def minibatches(self, size: int) -> Sequence[Curvature]:
        count = self.n_samples // size
        if count < 2:
            return [self]
        order = torch.randperm(self.n_samples, generator=self._generator).to(self.params.device)
        return [self._subset(indices) for indices in order.tensor_split(count)]

    def _random_indices(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randperm(self.n_samples, generator=generator)[:count].to(self.params.device)


class MatrixCurvature(Curvature):
    """An explicit matrix that is the same at all parameters: the curvature of a quadratic."""

    def __init__(self, matrix: Tensor, params: Tensor, n_samples: int) -> None:
        super().__init__(params, n_samples, [slice(0, len(params))])
        self._matrix = matrix

    def __call__(self, vector: Tensor) -> Tensor:
        return self._matrix @ vector

    def at(self, params: Tensor) -> Curvature:
        return MatrixCurvature(self._matrix, params, self.n_samples)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        """Represent the whole matrix exactly, as the factors of a layer with one input."""
        values, vectors = torch.linalg.eigh(self._matrix)
        root = (vectors * values.clamp_min(0).sqrt()).T
        return Factors([LayerFactors(self.blocks[0], None, root.new_ones(1, 1), root)], [])
