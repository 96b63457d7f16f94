"""A policy on one batch of observations: its outputs, their Jacobian and its Fisher matrix."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.agents.models.in_parts import row_slices
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.constants import ENCODER
from curvrl.curvature import Curvature
from curvrl.curvature.autodiff import has_second_derivative, twice_differentiable, vector_jacobian
from curvrl.curvature.base import OutputHessian, SplittableCurvature, Tensors
from curvrl.curvature.factors import Factors
from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.errors import require

if TYPE_CHECKING:
    from curvrl.dense.network import Pass


@dataclass(frozen=True)
class Linearised:
    """One forward pass, shared by the gradient and the line search.

    Attributes:
        layout: the actor's trainable parameters.
        outputs: the action distribution's parameters at `params`, detached.
        vjp: the vector-Jacobian product, from gradients with respect to the outputs to a flat parameter gradient.
        outputs_at: the outputs at other flat parameters, leaving the policy as it is.
        fisher_of: the Fisher matrix on the given rows of the batch, or on all rows for None.
    """

    layout: Layout
    params: Tensor
    outputs: Tensors
    vjp: Callable[[Tensors], Tensor]
    outputs_at: Callable[[Tensor], Tensors]
    fisher_of: Callable[[Tensor | None], Curvature]


def linearise(policy: Policy, inputs: Inputs) -> Linearised:
    """Run the actor on a batch, with the compiled kernels where they apply and with autograd otherwise."""
    if policy.is_compiled:
        return linearise_on_features(policy, inputs)
    return _by_autograd(policy, policy.outputs, inputs)


def linearise_on_features(policy: Policy, inputs: Inputs) -> Linearised:
    """As `linearise`, but only for the actor's layers after the encoder, whose features are the observations."""
    layout = policy.actor_layout
    if not (policy.actor.compiled and all(parameter.requires_grad for parameter in layout.parameters)):
        return _by_autograd(policy, policy.outputs_from_features, inputs)
    dense = _DenseFisher(policy, layout, inputs, layout.read())
    return Linearised(layout, dense.params, dense.outputs, dense.vjp, dense.outputs_at, dense.of)


def _by_autograd(policy: Policy, run: Callable[[Inputs], Tensors], inputs: Inputs) -> Linearised:
    with twice_differentiable(policy.network):
        probe = run(inputs.rows(slice(2)))
    layout = Layout(policy.network, parameters_behind(probe, policy.network))
    require(layout.parameters, "The policy's actor has no trainable parameter.")
    exact = has_second_derivative(probe, layout.parameters)
    params = layout.read()
    if len(row_slices(inputs.observations)) > 1:
        return _in_parts(_FisherInParts(partial(_batch, policy, run, layout, exact=exact), inputs, params), run, layout)
    batch = _batch(policy, run, layout, inputs, exact)
    forward_pass = batch.forward()

    def outputs_at(new_params: Tensor) -> Tensors:
        with torch.no_grad(), layout.substituted(layout.split(new_params)):
            return tuple(output.clone() for output in run(inputs))

    def fisher_of(rows: Tensor | None) -> Curvature:
        if rows is None:
            return GaussNewton(batch, params, forward_pass)
        return GaussNewton(_batch(policy, run, layout, inputs.rows(rows), exact), params)

    def vjp(output_gradients: Tensors) -> Tensor:
        return layout.join(vector_jacobian(forward_pass.outputs, layout.parameters, output_gradients))

    outputs = tuple(output.detach().clone() for output in forward_pass.outputs)
    return Linearised(layout, params, outputs, vjp, outputs_at, fisher_of)


def _in_parts(fisher: "_FisherInParts", run: Callable[[Inputs], Tensors], layout: Layout) -> Linearised:
    """As `_by_autograd`, but a part of the batch at a time, and with no graph kept from the forward pass.

    An output with one axis, such as a log std, is shared by all samples.
    """

    def outputs_at(params: Tensor) -> Tensors:
        with torch.no_grad(), layout.substituted(layout.split(params)):
            by_output = zip(*map(run, fisher.parts), strict=True)
            return tuple(torch.cat(pieces) if pieces[0].ndim > 1 else pieces[0].clone() for pieces in by_output)

    def vjp(output_gradients: Tensors) -> Tensor:
        gradient = torch.zeros_like(fisher.params)
        pieces = [
            whole.split(fisher.sample_counts) if whole.ndim > 1 else [whole / len(fisher.parts)] * len(fisher.parts)
            for whole in output_gradients
        ]
        for part, *weights in zip(fisher.parts, *pieces, strict=True):
            with torch.enable_grad():
                gradient += layout.join(vector_jacobian(run(part), layout.parameters, weights))
        return gradient

    return Linearised(layout, fisher.params, outputs_at(fisher.params), vjp, outputs_at, fisher.of)


def parameters_behind(outputs: Sequence[Tensor], network: nn.Module) -> list[Tensor]:
    """The trainable parameters that `outputs` depend on, found from the graph since names can mislead."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    sums = [output.sum() for output in outputs if output.requires_grad]
    if not sums:
        return []
    gradients = torch.autograd.grad(sums, trainable, retain_graph=True, allow_unused=True)
    return [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]


def _batch(
    policy: Policy, run: Callable[[Inputs], Tensors], layout: Layout, inputs: Inputs, exact: bool = True
) -> Batch:
    def forward() -> ForwardPass:
        with twice_differentiable(policy.network):
            outputs = tuple(output.clone() if output.is_leaf else output for output in run(inputs))
        return ForwardPass(outputs, partial(policy.head.fisher, outputs))

    return Batch(
        layout, inputs.size, forward, exact, lambda rows: _batch(policy, run, layout, inputs.rows(rows), exact)
    )


class _FisherInParts(SplittableCurvature):
    """The Fisher matrix of large observations, as the weighted mean of its parts' matrices.

    Attributes:
        sample_counts: for each of the `parts`, the number of rows of its outputs.
    """

    def __init__(self, batch_of: Callable[[Inputs], Batch], inputs: Inputs, params: Tensor) -> None:
        self._batch_of = batch_of
        self._inputs = inputs
        super().__init__(params, inputs.size, batch_of(inputs).layout.blocks)
        self.parts = [inputs.rows(rows) for rows in row_slices(inputs.observations)]
        self.sample_counts = [part.size if part.is_sample is None else int(part.is_sample.sum()) for part in self.parts]
        self._kept = [self._matrix_of(part) for part in self.parts[: ENCODER.kept_passes]]

    def __call__(self, vector: Tensor) -> Tensor:
        product = torch.zeros_like(vector)
        matrices = itertools.chain(self._kept, map(self._matrix_of, self.parts[len(self._kept) :]))
        for matrix, count in zip(matrices, self.sample_counts, strict=True):
            if count:
                product.add_(matrix(vector), alpha=count / sum(self.sample_counts))
        return product

    def at(self, params: Tensor) -> Curvature:
        return _FisherInParts(self._batch_of, self._inputs, params)

    def of(self, rows: Tensor | None) -> Curvature:
        return self if rows is None else self._subset(rows)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        return self._matrix_of(self._inputs).factors(samples, generator)

    def _subset(self, indices: Tensor) -> Curvature:
        return _FisherInParts(self._batch_of, self._inputs.rows(indices), self.params)

    def _matrix_of(self, inputs: Inputs) -> Curvature:
        return GaussNewton(self._batch_of(inputs), self.params)


class _DenseFisher(SplittableCurvature):
    """The Fisher matrix of an actor's layers, computed by the compiled kernels.

    The flat parameters are the log std, if there is one, and then the layers.
    """

    def __init__(self, policy: Policy, layout: Layout, inputs: Inputs, params: Tensor) -> None:
        super().__init__(params, inputs.size, layout.blocks)
        assert policy.actor.compiled
        self._policy = policy
        self._layout = layout
        self._inputs = inputs
        self._network = policy.actor.compiled
        self._n_log_std = len(params) - self._network.size

    def __call__(self, vector: Tensor) -> Tensor:
        vector = vector.detach() if vector.requires_grad else vector
        output_change = torch.from_numpy(self._pass.jvp(vector.numpy()[self._n_log_std :]))
        return self.vjp(
            self._hessian((output_change, vector[: self._n_log_std]) if self._n_log_std else (output_change,))
        )

    def vjp(self, output_gradients: Tensors) -> Tensor:
        gradient = np.empty(len(self.params), np.float32)
        self._pass.vjp(output_gradients[0].numpy(), gradient[self._n_log_std :], None)
        if self._n_log_std:
            gradient[: self._n_log_std] = output_gradients[1].numpy()
        return torch.from_numpy(gradient)

    def at(self, params: Tensor) -> Curvature:
        return _DenseFisher(self._policy, self._layout, self._inputs, params.detach())

    def of(self, rows: Tensor | None) -> Curvature:
        return self if rows is None else self._subset(rows)

    def factors(self, samples: int, generator: torch.Generator) -> Factors:
        batch = _batch(self._policy, self._policy.outputs_from_features, self._layout, self._inputs)
        return GaussNewton(batch, self.params).factors(samples, generator)

    @cached_property
    def outputs(self) -> Tensors:
        return self._as_outputs(self._pass.outputs, self.params)

    def outputs_at(self, params: Tensor) -> Tensors:
        return self._as_outputs(
            self._network(params.numpy()[self._n_log_std :], self._inputs.observations.numpy()), params
        )

    def _as_outputs(self, network_output: np.ndarray, params: Tensor) -> Tensors:
        log_std = [params[: self._n_log_std]] if self._n_log_std else []
        return self._policy.head.masked((torch.from_numpy(network_output), *log_std), self._inputs.masks)

    def _subset(self, indices: Tensor) -> Curvature:
        return _DenseFisher(self._policy, self._layout, self._inputs.rows(indices), self.params)

    @cached_property
    def _pass(self) -> "Pass":
        return self._network.forward_pass(self.params.numpy()[self._n_log_std :], self._inputs.observations.numpy())

    @cached_property
    def _hessian(self) -> OutputHessian:
        return self._policy.head.fisher(self.outputs)
