"""The Gauss-Newton matrix `Jᵀ H J` of any network, by autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from curvrl.curvature.autodiff import jacobian_vector, vector_jacobian
from curvrl.curvature.base import Curvature, OutputHessian, SplittableCurvature, Tensors
from curvrl.curvature.factors import Factors
from curvrl.curvature.layout import Layout
from curvrl.curvature.tracing import traced_factors

_ROWS_PER_SAMPLE = 16  # for a layer that runs on many patches or tokens of each sample


@dataclass(frozen=True)
class ForwardPass:
    """A model's outputs with their graph, and a way to get the loss's Hessian with respect to them."""

    outputs: Tensors
    hessian: Callable[[], OutputHessian]


@dataclass(frozen=True)
class Batch:
    """A model on fixed data.

    Attributes:
        forward: runs the model at its current parameters, repeatably and with no side effect.
        exact: whether every kernel has a second derivative. If not, `J v` is a central difference.
        select: returns the sub-batch at the given indices. None if the batch cannot be split.
    """

    layout: Layout
    n_samples: int
    forward: Callable[[], ForwardPass]
    exact: bool = True
    select: Callable[[Tensor], "Batch"] | None = None


class GaussNewton(SplittableCurvature):
    """The Gauss-Newton matrix of a batch. `forward_pass` is an existing pass at `params`, which is then reused."""

    def __init__(self, batch: Batch, params: Tensor, forward_pass: ForwardPass | None = None) -> None:
        super().__init__(params, batch.n_samples, batch.layout.blocks)
        self._batch = batch
        self._forward_pass = forward_pass

    def __call__(self, vector: Tensor) -> Tensor:
        layout = self._batch.layout
        with self._parameters_installed():
            outputs, hessian, jvp = self._linearised
            return layout.join(vector_jacobian(outputs, layout.parameters, hessian(jvp(vector))))

    def at(self, params: Tensor) -> Curvature:
        return GaussNewton(self._batch, params)

    def minibatches(self, size: int) -> Sequence[Curvature]:
        return [self] if self._batch.select is None else super().minibatches(size)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        batch = self._batch
        if batch.select is not None and samples < self.n_samples:
            batch = batch.select(self._random_indices(samples, generator))

        def forward() -> tuple[Tensors, OutputHessian]:
            forward_pass = batch.forward()
            return forward_pass.outputs, forward_pass.hessian()

        with self._parameters_installed():
            probe_count = samples // batch.n_samples
            return traced_factors(batch.layout, forward, probe_count, _ROWS_PER_SAMPLE * samples, generator)

    def _subset(self, indices: Tensor) -> Curvature:
        assert self._batch.select is not None
        return GaussNewton(replace(self._batch.select(indices), exact=self._batch.exact), self.params)

    def _parameters_installed(self) -> AbstractContextManager[None]:
        """A context in which the model holds `params`."""
        # A graph refers to the parameters themselves, so every backward pass needs the values in place too.
        return self._batch.layout.substituted(self._split_params) if self._forward_pass is None else nullcontext()

    @cached_property
    def _split_params(self) -> Tensors:
        return self._batch.layout.split(self.params)

    @cached_property
    def _linearised(self) -> tuple[Tensors, OutputHessian, Callable[[Tensor], Tensors]]:
        """The outputs, the product with the output Hessian, and the map `v -> J v`."""
        layout = self._batch.layout
        forward = self._forward_pass or self._batch.forward()
        if not self._batch.exact:
            return forward.outputs, forward.hessian(), self._central_difference
        jvp = jacobian_vector(forward.outputs, layout.parameters)
        return forward.outputs, forward.hessian(), lambda vector: jvp(layout.split(vector))

    def _central_difference(self, vector: Tensor) -> Tensors:
        """`J v` by a central difference, for graphs that have no second derivative."""
        limits = torch.finfo(vector.dtype)
        step = limits.eps ** (1 / 3) * self.params.norm().clamp_min(1) / vector.norm().clamp_min(limits.eps)
        layout = self._batch.layout
        shifted_outputs = []
        for offset in (step, -step):
            with layout.substituted(layout.split(self.params + offset * vector)):
                shifted_outputs.append([output.detach().clone() for output in self._batch.forward().outputs])
        return tuple((ahead - behind) / (2 * step) for ahead, behind in zip(*shifted_outputs, strict=True))
