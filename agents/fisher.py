"""A policy on one batch of observations: its outputs, their Jacobian and its Fisher matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from curvrl.agents.heads import Head, masked
from curvrl.agents.networks import actor_mlp, features, parameters_behind, select
from curvrl.agents.policy import Policy
from curvrl.curvature import Curvature
from curvrl.curvature.autodiff import has_second_derivative, twice_differentiable, vector_jacobian
from curvrl.curvature.base import Tensors
from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.curvature.mlp import MLPGaussNewton
from curvrl.errors import require


@dataclass(frozen=True)
class LinearisedPolicy:
    """One forward pass, shared by the gradient, the curvature and the line search.

    Attributes:
        layout: the actor's trainable parameters.
        outputs: the action distribution's parameters now, with no graph.
        pull: the flat gradient of a function with the given slopes with respect to the outputs.
        outputs_at: the outputs at other flat parameters, leaving the policy as it is.
    """

    head: Head
    layout: Layout
    fisher: Curvature
    outputs: Tensors
    pull: Callable[[Tensors], Tensor]
    outputs_at: Callable[[Tensor], Tensors]


def linearise(policy: Policy, observations: PyTorchObs, masks: Tensor | None = None) -> LinearisedPolicy:
    head, mlp = policy.head, actor_mlp(policy.network)
    if mlp is None or masks is not None:
        return _linearise_any(policy.network, head, observations, masks)
    fisher = MLPGaussNewton(mlp, features(policy.network, observations), head.fisher, mlp.layout.read())
    return LinearisedPolicy(head, mlp.layout, fisher, fisher.outputs, fisher.pull, lambda at: fisher.at(at).outputs)


def parameter_units(policy: Policy, layout: Layout) -> Tensor | None:
    """How far each parameter moves for a move of 1 in a policy whose actions go from -1 to 1."""
    if (scale := policy.action_scale) is None:
        return None
    last = policy.network.action_net
    units = {id(last.weight): scale[:, None], id(last.bias): scale}
    return layout.join([torch.ones_like(own) * units.get(id(own), 1) for own in layout.parameters])


def _linearise_any(
    policy: ActorCriticPolicy, head: Head, observations: PyTorchObs, masks: Tensor | None
) -> LinearisedPolicy:
    def outputs_of(rows: Tensor | slice) -> Tensors:
        return masked(_outputs(policy, head, select(observations, rows)), None if masks is None else masks[rows])

    def forward(rows: Tensor | slice = slice(None)) -> ForwardPass:
        with twice_differentiable(policy):
            outputs = outputs_of(rows)
        return ForwardPass(outputs, partial(head.fisher, outputs))

    def part(rows: Tensor) -> Batch:
        return Batch(layout, len(rows), partial(forward, rows))

    def outputs_at(params: Tensor) -> Tensors:
        with torch.no_grad(), layout.substituted(layout.split(params)):
            return tuple(output.clone() for output in outputs_of(slice(None)))

    probe = forward(slice(2)).outputs
    layout = Layout(policy, parameters_behind(probe, policy))
    require(layout.parameters, "The policy's actor has no trainable parameter.")
    done = forward()
    exact = has_second_derivative(probe, layout.parameters)
    batch = Batch(layout, len(done.outputs[0]), forward, exact, part)
    return LinearisedPolicy(
        head,
        layout,
        GaussNewton(batch, layout.read(), done),
        tuple(output.detach() for output in done.outputs),
        lambda slopes: layout.join(vector_jacobian(done.outputs, layout.parameters, slopes)),
        outputs_at,
    )


def _outputs(policy: ActorCriticPolicy, head: Head, observations: PyTorchObs) -> Tensors:
    noise = policy.action_dist
    if not isinstance(noise, StateDependentNoiseDistribution):
        return head.outputs(policy.get_distribution(observations))
    # SB3 hides from the graph that this std depends on the features, but the KL feels it all the same.
    before, noise.learn_features = noise.learn_features, True
    try:
        return head.outputs(policy.get_distribution(observations))
    finally:
        noise.learn_features = before
