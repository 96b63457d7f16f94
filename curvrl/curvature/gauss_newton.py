"""`Jᵀ H J` for any network."""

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
        forward: runs the model as its parameters stand, repeatably and with no side effect.
        exact: whether every kernel has a second derivative. If not, `J v` is a central difference.
        select: the batch of some of the samples, where they can be picked out.
    """

    layout: Layout
    n_samples: int
    forward: Callable[[], ForwardPass]
    exact: bool = True
    select: Callable[[Tensor], "Batch"] | None = None


class GaussNewton(SplittableCurvature):
    """The Gauss-Newton matrix of a batch. `done` is a forward pass already made at `params`."""

    def __init__(self, batch: Batch, params: Tensor, done: ForwardPass | None = None) -> None:
        super().__init__(params, batch.n_samples, batch.layout.blocks)
        self._batch = batch
        self._done = done

    def __call__(self, vector: Tensor) -> Tensor:
        layout = self._batch.layout
        with self._own_parameters():
            outputs, hessian, push = self._linearised
            return layout.join(vector_jacobian(outputs, layout.parameters, hessian(push(vector))))

    def at(self, params: Tensor) -> Curvature:
        return GaussNewton(self._batch, params)

    def minibatches(self, size: int) -> Sequence[Curvature]:
        return [self] if self._batch.select is None else super().minibatches(size)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        batch = self._batch
        if batch.select is not None and samples < self.n_samples:
            batch = batch.select(self._some_samples(samples, generator))

        def forward() -> tuple[Tensors, OutputHessian]:
            done = batch.forward()
            return done.outputs, done.hessian()

        with self._own_parameters():
            probe_count = samples // batch.n_samples
            return traced_factors(batch.layout, forward, probe_count, _ROWS_PER_SAMPLE * samples, generator)

    def _of_samples(self, indices: Tensor) -> Curvature:
        assert self._batch.select is not None
        return GaussNewton(replace(self._batch.select(indices), exact=self._batch.exact), self.params)

    def _own_parameters(self) -> AbstractContextManager[None]:
        # A graph refers to the parameters themselves, so every backward pass needs the values in place too.
        return self._batch.layout.substituted(self._parts) if self._done is None else nullcontext()

    @cached_property
    def _parts(self) -> Tensors:
        return self._batch.layout.split(self.params)

    @cached_property
    def _linearised(self) -> tuple[Tensors, OutputHessian, Callable[[Tensor], Tensors]]:
        layout = self._batch.layout
        forward = self._done or self._batch.forward()
        if not self._batch.exact:
            return forward.outputs, forward.hessian(), self._central_difference
        push = jacobian_vector(forward.outputs, layout.parameters)
        return forward.outputs, forward.hessian(), lambda vector: push(layout.split(vector))

    def _central_difference(self, vector: Tensor) -> Tensors:
        limits = torch.finfo(vector.dtype)
        step = limits.eps ** (1 / 3) * self.params.norm().clamp_min(1) / vector.norm().clamp_min(limits.eps)
        layout = self._batch.layout
        sides = []
        for offset in (step, -step):
            with layout.substituted(layout.split(self.params + offset * vector)):
                sides.append([output.detach().clone() for output in self._batch.forward().outputs])
        return tuple((ahead - behind) / (2 * step) for ahead, behind in zip(*sides, strict=True))
