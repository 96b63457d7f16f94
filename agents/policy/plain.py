"""Plain policies: those that are only an MLP on the encoded observation, which compiled kernels and NumPy can run."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from curvrl.agents.models.encoders import ConvolutionalExtractor
from curvrl.agents.policy.heads import StateNoise
from curvrl.agents.policy.normaliser import blank_input, normalise_input
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.policy.spaces import STOCK_EXTRACTORS, has_images, is_flattening
from curvrl.agents.policy.structured import MixedDistribution, RecurrentBody, StructuredPolicy
from curvrl.dense.mlp import MLP
from curvrl.envs.pool.actor import ACTIVATIONS

_ACTOR_CALLS = ("forward", "get_distribution", "extract_features", "_get_action_dist_from_latent", "evaluate_actions")
_PREDICT_CALLS = ("_predict", "obs_to_tensor", "unscale_action")
_DISTRIBUTIONS = (
    *(StateNoise, MixedDistribution, distributions.DiagGaussianDistribution, distributions.CategoricalDistribution),
    *(distributions.MultiCategoricalDistribution, distributions.BernoulliDistribution),
)


@dataclass(frozen=True)
class Plain:
    """A plain policy's layers as two MLPs. `value` is None where the policy computes its values in another way."""

    actor: MLP
    value: MLP | None

    @staticmethod
    def of(network: Any) -> "Plain":
        has_value = type(network).predict_values is ActorCriticPolicy.predict_values
        value = MLP(*network.mlp_extractor.value_net, network.value_net) if has_value else None
        return Plain(MLP(*actor_layers(network)), value)


def why_not_plain(network: Any) -> str | None:
    """The reason why the policy is not plain, as a clause for a message. None if it is plain."""
    if has_images(network.observation_space) or isinstance(network.pi_features_extractor, ConvolutionalExtractor):
        return "the observations have images"
    if reason := why_not_separable(network):
        return reason
    if type(network.pi_features_extractor) not in STOCK_EXTRACTORS:
        return "the policy has an extractor of its own"
    for layer in actor_layers(network):
        if not (has_numpy_form(type(layer)) or (type(layer) is nn.Linear and layer.bias is not None)):
            return f"the policy has a layer of {type(layer).__name__}"
    return None


def why_not_separable(network: Any) -> str | None:
    """The reason why the actor is not just its `actor_layers` on the features extractor and any GRU, or None."""
    for name in _ACTOR_CALLS:
        if not _is_method_of(_stock_class(network), network, name):
            return f"the policy has its own {name}()"
    if type(network.action_dist) not in _DISTRIBUTIONS:
        return f"the policy's noise is a {type(network.action_dist).__name__}"
    if type(network.mlp_extractor) not in (MlpExtractor, RecurrentBody):
        return "the policy has an extractor of its own"
    modules = set(network.modules())
    if not is_flattening(network.pi_features_extractor, network.observation_space):  # then it is called, hooks and all
        modules -= {*network.pi_features_extractor.modules(), *network.vf_features_extractor.modules()}
    return "the policy has hooks" if any(map(_has_hooks, modules)) else None


def has_numpy_form(activation: Any) -> bool:
    """Whether the workers can run this activation. It is a class, or a function that makes a module."""
    kind = activation if isinstance(activation, type) else type(activation())
    return kind.__name__ in ACTIVATIONS and kind is getattr(nn, kind.__name__)


def in_numpy(layer: Any, copies: bool) -> tuple[Any, Any]:
    """A layer in the form that `Actor` takes: `(weight.T, bias)` as arrays, or `(function, options)`."""
    if isinstance(layer, nn.Linear):
        weight, bias = layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)
        return (weight.copy(order="C"), bias.copy()) if copies else (weight, bias)
    function, options = ACTIVATIONS[type(layer).__name__]
    return function, [getattr(layer, option) for option in options]


def actor_layers(network: ActorCriticPolicy) -> list[nn.Module]:
    return [*network.mlp_extractor.policy_net, network.action_net]


def predicts_as_sb3(network: Any) -> bool:
    """Whether the steps from `predict` to the action distribution, and on to the action, are those of a stock class."""
    stock = _stock_class(network)
    return type(network).predict is stock.predict and all(
        _is_method_of(stock, network, name) for name in _PREDICT_CALLS
    )


def _stock_class(network: Any) -> Any:
    return next(kind for kind in (QPolicy, StructuredPolicy, ActorCriticPolicy) if isinstance(network, kind))


def _is_method_of(kind: type, network: Any, name: str) -> bool:
    return getattr(getattr(network, name), "__func__", None) is getattr(kind, name)


def _has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward hooks other than curvrl's.

    It registers `print` as a temporary hook, since a hook's handle gives access to the module's other hooks.
    """
    with module.register_forward_hook(print) as after, module.register_forward_pre_hook(print) as before:
        hooks = [hook for handle in (before, after) for hook in (handle.hooks_dict_ref() or {}).values()]
    return any(getattr(hook, "func", hook) not in (print, normalise_input, blank_input) for hook in hooks)
