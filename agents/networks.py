"""What the update and the workers need to know about the networks inside a Stable-Baselines3 policy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from curvrl.agents.heads import Categorical, StateNoise
from curvrl.agents.normaliser import normalise_input
from curvrl.agents.policy import Policy
from curvrl.curvature.mlp import MLP
from curvrl.envs.pool.actor import ACTIVATIONS, Actor
from curvrl.envs.worlds.batches import each

_ACTING = ("forward", "get_distribution", "extract_features", "_get_action_dist_from_latent", "evaluate_actions")
_DISTRIBUTIONS = (
    StateNoise,
    distributions.DiagGaussianDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
)


def why_not_plain(network: Any) -> str | None:
    """What keeps the actor from being its layers alone, on a flattened Box."""
    space, extractor = network.observation_space, network.pi_features_extractor
    if not isinstance(space, spaces.Box) or is_image_space(space):
        return "the observations are no vector"
    for name in _ACTING:
        if getattr(getattr(network, name), "__func__", None) is not getattr(ActorCriticPolicy, name):
            return f"the policy has its own {name}()"
    if type(network.action_dist) not in _DISTRIBUTIONS:
        return f"the policy's noise is a {type(network.action_dist).__name__}"
    if type(extractor) is not FlattenExtractor or type(network.mlp_extractor) is not MlpExtractor:
        return "the policy has an extractor of its own"
    hooks = {
        hook for own in network.modules() for hook in (*own._forward_hooks.values(), *own._forward_pre_hooks.values())
    }
    return "the policy has hooks" if hooks - {normalise_input} else None


def why_no_copy(network: ActorCriticPolicy) -> str | None:
    """What keeps the actor from being copied to NumPy."""
    if reason := why_not_plain(network):
        return reason
    for layer in _actor_layers(network):
        is_known = type(layer).__name__ in ACTIVATIONS and type(layer) is getattr(nn, type(layer).__name__)
        if not (is_known or (type(layer) is nn.Linear and layer.bias is not None)):
            return f"the policy has a layer of {type(layer).__name__}"
    return None


def copy_actor(policy: Policy) -> Actor:
    layers: list[Any] = []
    for layer in _actor_layers(policy.network):
        if isinstance(layer, nn.Linear):
            layers.append((np.array(layer.weight.numpy(force=True).T, order="C"), layer.bias.numpy(force=True).copy()))
        else:
            function, options = ACTIVATIONS[type(layer).__name__]
            layers.append((function, [getattr(layer, option) for option in options]))
    statistics: Any = (0.0, 1.0, np.inf)
    if own := policy.normaliser:
        statistics = (own.mean.numpy(force=True).copy(), own.std.numpy(force=True), float(own.clip))
    if (outer := policy.outer) and outer.norm_obs:
        assert not isinstance(outer.obs_rms, dict)
        statistics = (outer.obs_rms.mean.ravel(), np.sqrt(outer.obs_rms.var.ravel() + outer.epsilon), outer.clip_obs)
    sizes = policy.head.sizes if isinstance(policy.head, Categorical) else []
    return Actor(layers, *statistics, space=policy.action_space, sizes=sizes, is_squashed=policy.network.squash_output)  # type: ignore[misc]


def actor_mlp(network: ActorCriticPolicy) -> MLP | None:
    """The actor as an MLP on `features`, where it is one."""
    if why_not_plain(network):
        return None
    free = [network.log_std] if type(network.action_dist) is distributions.DiagGaussianDistribution else []
    return MLP.recognise(network, _actor_layers(network), free)


def critic_mlp(network: ActorCriticPolicy) -> MLP | None:
    if why_not_plain(network) or type(network).predict_values is not ActorCriticPolicy.predict_values:
        return None
    return MLP.recognise(network, [*network.mlp_extractor.value_net, network.value_net])


@torch.no_grad()
def evaluate(policy: Policy, inputs: PyTorchObs, actions: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`policy.evaluate`, which a plain policy does much faster without SB3's modules and distributions."""
    network = policy.network
    actor, critic = actor_mlp(network), critic_mlp(network)
    if actor is None or critic is None or masks is not None or network.squash_output:
        return policy.evaluate(inputs, actions, masks)
    seen = features(network, inputs)
    outputs, (values,) = (mlp.forward(mlp.layout.parameters, seen)[1] for mlp in (actor, critic))
    left_out = actions.shape[1] * math.log(math.tau) / 2 if actor.free else 0  # by a Gaussian head
    return values, policy.head.log_prob(outputs, actions.to(seen)) - left_out


def features(network: ActorCriticPolicy, inputs: PyTorchObs) -> Tensor:
    """What a plain actor's and critic's first layers take."""
    assert isinstance(inputs, Tensor)
    return network.pi_features_extractor(inputs.to(next(network.parameters())))


def parameters_behind(outputs: Sequence[Tensor], policy: nn.Module) -> list[Tensor]:
    """The trainable parameters that `outputs` depend on, found from the graph since names can mislead."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    sums = [output.sum() for output in outputs if output.requires_grad]
    if not sums:
        return []
    slopes = torch.autograd.grad(sums, trainable, retain_graph=True, allow_unused=True)
    return [parameter for parameter, slope in zip(trainable, slopes, strict=True) if slope is not None]


def select(observations: PyTorchObs, rows: Tensor | slice) -> PyTorchObs:
    return each(lambda part: part[rows], observations)


def _actor_layers(network: ActorCriticPolicy) -> list[nn.Module]:
    return [*network.mlp_extractor.policy_net, network.action_net]
