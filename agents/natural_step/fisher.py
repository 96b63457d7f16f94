"""A policy on one batch of observations: its outputs, their Jacobian and its Fisher matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.agents.policy.heads import masked
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.curvature import Curvature
from curvrl.curvature.autodiff import has_second_derivative, twice_differentiable, vector_jacobian
from curvrl.curvature.base import OutputHessian, SplittableCurvature, Tensors
from curvrl.curvature.factors import Factors
from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.dense.network import Dense, Pass
from curvrl.errors import require


@dataclass(frozen=True)
class Linearised:
    """One forward pass, shared by the gradient and the line search.

    Attributes:
        layout: the actor's trainable parameters.
        outputs: the action distribution's parameters now, with no graph.
        pull: the flat gradient of a function with the given slopes with respect to the outputs.
        outputs_at: the outputs at other flat parameters, leaving the policy as it is.
        fisher_of: the Fisher matrix of some of the rows, or with None of all.
    """

    layout: Layout
    params: Tensor
    outputs: Tensors
    pull: Callable[[Tensors], Tensor]
    outputs_at: Callable[[Tensor], Tensors]
    fisher_of: Callable[[Tensor | None], Curvature]


def linearise(policy: Policy, inputs: Inputs) -> Linearised:
    if (layout := policy.compiled_layout) and all(own.requires_grad for own in layout.parameters):
        whole = _DenseFisher(policy, layout, inputs, layout.read())
        return Linearised(layout, whole.params, whole.outputs, whole.pull, whole.outputs_at, whole.of)

    with twice_differentiable(policy.network):
        probe = policy.outputs(inputs.rows(slice(2)))
    layout = Layout(policy.network, parameters_behind(probe, policy.network))
    require(layout.parameters, "The policy's actor has no trainable parameter.")
    exact = has_second_derivative(probe, layout.parameters)
    params = layout.read()
    batch = _batch(policy, layout, inputs, exact)
    done = batch.forward()

    def outputs_at(other: Tensor) -> Tensors:
        with torch.no_grad(), layout.substituted(layout.split(other)):
            return tuple(output.clone() for output in policy.outputs(inputs))

    def fisher_of(rows: Tensor | None) -> Curvature:
        if rows is None:
            return GaussNewton(batch, params, done)
        return GaussNewton(_batch(policy, layout, inputs.rows(rows), exact), params)

    def pull(slopes: Tensors) -> Tensor:
        return layout.join(vector_jacobian(done.outputs, layout.parameters, slopes))

    return Linearised(layout, params, tuple(own.detach().clone() for own in done.outputs), pull, outputs_at, fisher_of)


def parameters_behind(outputs: Sequence[Tensor], network: nn.Module) -> list[Tensor]:
    """The trainable parameters that `outputs` depend on, found from the graph since names can mislead."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    sums = [output.sum() for output in outputs if output.requires_grad]
    if not sums:
        return []
    slopes = torch.autograd.grad(sums, trainable, retain_graph=True, allow_unused=True)
    return [parameter for parameter, slope in zip(trainable, slopes, strict=True) if slope is not None]


def _batch(policy: Policy, layout: Layout, inputs: Inputs, exact: bool = True) -> Batch:
    def forward() -> ForwardPass:
        with twice_differentiable(policy.network):
            outputs = tuple(own.clone() if own.is_leaf else own for own in policy.outputs(inputs))
        return ForwardPass(outputs, partial(policy.head.fisher, outputs))

    return Batch(layout, inputs.size, forward, exact, lambda rows: _batch(policy, layout, inputs.rows(rows), exact))


class _DenseFisher(SplittableCurvature):
    """By the compiled loops. The flat parameters are the log std, if there is one, and then the layers."""

    def __init__(self, policy: Policy, layout: Layout, inputs: Inputs, params: Tensor) -> None:
        super().__init__(params, inputs.size, layout.blocks)
        assert policy.plain and policy.plain.actor.compiled
        self._policy = policy
        self._layout = layout
        self._inputs = inputs
        self._network: Dense = policy.plain.actor.compiled
        self._free = len(params) - self._network.size

    def __call__(self, vector: Tensor) -> Tensor:
        vector = vector.detach() if vector.requires_grad else vector
        moved = torch.from_numpy(self._pass.push(vector.numpy()[self._free :]))
        return self.pull(self._hessian((moved, vector[: self._free]) if self._free else (moved,)))

    def pull(self, slopes: Tensors) -> Tensor:
        gradient = np.empty(len(self.params), np.float32)
        self._pass.pull(slopes[0].numpy(), gradient[self._free :], None)
        if self._free:
            gradient[: self._free] = slopes[1].numpy()
        return torch.from_numpy(gradient)

    def at(self, params: Tensor) -> Curvature:
        return _DenseFisher(self._policy, self._layout, self._inputs, params.detach())

    def of(self, rows: Tensor | None) -> Curvature:
        return self if rows is None else self._of_samples(rows)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        return GaussNewton(_batch(self._policy, self._layout, self._inputs), self.params).factors(samples, generator)

    @cached_property
    def outputs(self) -> Tensors:
        return self._as_outputs(self._pass.outputs, self.params)

    def outputs_at(self, params: Tensor) -> Tensors:
        return self._as_outputs(self._network(params.numpy()[self._free :], self._inputs.observations.numpy()), params)

    def _as_outputs(self, last: np.ndarray, params: Tensor) -> Tensors:
        return masked((torch.from_numpy(last), *[params[: self._free]] * bool(self._free)), self._inputs.masks)

    def _of_samples(self, indices: Tensor) -> Curvature:
        return _DenseFisher(self._policy, self._layout, self._inputs.rows(indices), self.params)

    @cached_property
    def _pass(self) -> Pass:
        return Pass(self._network, self.params.numpy()[self._free :], self._inputs.observations.numpy())

    @cached_property
    def _hessian(self) -> OutputHessian:
        return self._policy.head.fisher(self.outputs)
