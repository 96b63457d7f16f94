"""What the update needs to know about the networks inside a Stable-Baselines3 policy."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from curvrl.curvature.mlp import MLP


def actor_mlp(policy: ActorCriticPolicy) -> MLP | None:
    """The actor as a plain MLP on flattened observations, where it is one."""
    if not _is_plain(policy) or policy.use_sde:
        return None
    free = [policy.log_std] if isinstance(policy.action_space, spaces.Box) else []
    return MLP.recognise(policy, [*policy.mlp_extractor.policy_net, policy.action_net], free)


def critic_mlp(policy: ActorCriticPolicy) -> MLP | None:
    if not _is_plain(policy):
        return None
    return MLP.recognise(policy, [*policy.mlp_extractor.value_net, policy.value_net])


def parameters_behind(outputs: Sequence[Tensor], policy: nn.Module) -> list[Tensor]:
    """The trainable parameters that `outputs` depend on, found from the graph since names can mislead."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    sums = [output.sum() for output in outputs if output.requires_grad]
    if not sums:
        return []
    slopes = torch.autograd.grad(sums, trainable, retain_graph=True, allow_unused=True)
    return [parameter for parameter, slope in zip(trainable, slopes, strict=True) if slope is not None]


def select(observations: PyTorchObs, rows: Tensor | slice) -> PyTorchObs:
    if isinstance(observations, dict):
        return {key: part[rows] for key, part in observations.items()}
    return observations[rows]


def _is_plain(policy: ActorCriticPolicy) -> bool:
    return (
        type(policy) is ActorCriticPolicy
        and type(policy.pi_features_extractor) is FlattenExtractor
        and isinstance(policy.observation_space, spaces.Box)
        and not is_image_space(policy.observation_space)
    )
