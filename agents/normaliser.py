"""Running statistics of observations, inside the policy, and of returns."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from curvrl.agents.support import fits_cnn

CLIP, EPSILON, _FIRST_COUNT = 10.0, 1e-8, 1e-4  # those of SB3's VecNormalize
EXTRACTORS = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class Normaliser(nn.Module):
    """Standardises and clips each Box that is not for a CNN, with one vector of statistics for them all."""

    mean: Tensor
    var: Tensor
    count: Tensor
    clip: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.sizes = measured_sizes(space)
        self._images = {key for key, part in _keyed(space) if is_image_space(part)}
        for name, value in statistics(np.zeros(size := sum(self.sizes.values())), np.ones(size), _FIRST_COUNT).items():
            self.register_buffer(name, value)

    @property
    def std(self) -> Tensor:
        return (self.var + EPSILON).sqrt()

    def forward(self, observations: Any) -> Any:
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        sizes = list(self.sizes.values())
        for key, mean, std in zip(self.sizes, self.mean.split(sizes), self.std.split(sizes), strict=True):
            part = parts[key]
            parts[key] = (
                ((part.reshape(-1, len(mean)) - mean) / std).clamp(-self.clip, self.clip).to(part).view_as(part)
            )
        return parts if isinstance(observations, dict) else parts[None]

    def update(self, observations: Any, full_pixel: float) -> None:
        """Take in arrays with any leading axes. SB3 divides images by `full_pixel` before they come here."""
        if self.count.isinf():
            return
        parts = observations if isinstance(observations, dict) else {None: observations}
        running = RunningMeanStd(float(self.count))
        running.mean, running.var = self.mean.numpy(force=True), self.var.numpy(force=True)
        units = {key: full_pixel if key in self._images else 1 for key in self.sizes}
        running.update(
            np.hstack([parts[key].reshape(-1, size) / units[key] for key, size in self.sizes.items()], dtype=float)
        )
        self.load_state_dict(statistics(running.mean, running.var, running.count, float(self.clip)))

    def pass_through(self) -> dict[str, Tensor]:
        """The state that leaves observations as they are, for good."""
        return statistics(np.zeros(len(self.mean)), np.full(len(self.mean), 1 - EPSILON), math.inf, math.inf)


def statistics(mean: np.ndarray, var: np.ndarray, count: float, clip: float = CLIP) -> dict[str, Tensor]:
    values = {"mean": mean, "var": var, "count": count, "clip": clip}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def statistics_of(outer: VecNormalize, space: spaces.Space) -> dict[str, Tensor] | None:
    """As our normaliser's state; empty where observations are left alone, and None where ours cannot stand in."""
    if not outer.norm_obs:
        return {}
    parts: Any = outer.obs_rms if isinstance(outer.obs_rms, dict) else {None: outer.obs_rms}
    sizes = measured_sizes(space)
    if {key: part.mean.size for key, part in parts.items()} != sizes:
        return None
    mean, var = (np.concatenate([getattr(parts[key], name).ravel() for key in sizes]) for name in ("mean", "var"))
    count = next(iter(parts.values())).count
    return statistics(mean, var + (outer.epsilon - EPSILON), count, outer.clip_obs)


def in_policy(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A normaliser's state under the names that it has in its policy's."""
    return {f"{extractor}.normaliser.{name}": value for extractor in EXTRACTORS for name, value in state.items()}


def measured_sizes(space: spaces.Space) -> dict[str | None, int]:
    """A small image is measured too: it is often a grid of codes, which SB3 would shrink to nearly nothing."""
    return {
        key: math.prod(part.shape) for key, part in _keyed(space) if isinstance(part, spaces.Box) and not fits_cnn(part)
    }


def _keyed(space: spaces.Space) -> Any:
    return space.items() if isinstance(space, spaces.Dict) else [(None, space)]


def attach(policy: ActorCriticPolicy) -> None:
    """Put a normaliser in front of the features extractors, through which each of SB3's methods goes."""
    if not measured_sizes(policy.observation_space):
        return
    normaliser = Normaliser(policy.observation_space)
    for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
        _put_before(extractor, normaliser)
    policy.features_extractor_class = partial(normalising, policy.features_extractor_class)  # type: ignore[assignment]
    policy.register_load_state_dict_pre_hook(_admit_plain_weights)


def normalising(kind: Callable[..., nn.Module], space: spaces.Space, **arguments: Any) -> nn.Module:
    """How SB3 rebuilds the extractor from a file of `policy.save`, which holds this name."""
    return _put_before(kind(space, **arguments), Normaliser(space))


def _put_before(extractor: nn.Module, normaliser: Normaliser) -> nn.Module:
    extractor.normaliser = normaliser
    extractor.register_forward_pre_hook(normalise_input)
    return extractor


def normalise_input(extractor: Any, inputs: tuple[Any, ...]) -> Any:
    return (extractor.normaliser(inputs[0]), *inputs[1:])


def _admit_plain_weights(policy: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A whole policy that was trained without statistics, such as PPO's, must go on seeing what it saw."""
    unused = in_policy(policy.features_extractor.normaliser.pass_through())
    if {name for name in policy.state_dict() if prefix + name not in state} == unused.keys():
        state.update({prefix + name: value for name, value in unused.items()})


class RewardScale:
    """Divides rewards by the spread of the discounted return, with the names that `VecNormalize` uses for it."""

    def __init__(self, gamma: float) -> None:
        self.gamma, self.ret_rms, self.returns = gamma, RunningMeanStd(), np.zeros(1)

    def normalize_reward(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards / np.sqrt(self.ret_rms.var + EPSILON)).clip(-CLIP, CLIP)


def follow_returns(scale: RewardScale | VecNormalize, rewards: np.ndarray, dones: np.ndarray) -> None:
    returns = np.empty(rewards.shape)
    for step, (reward, done) in enumerate(zip(rewards, dones, strict=True)):
        returns[step] = scale.returns * scale.gamma + reward
        scale.returns = returns[step] * ~done
    scale.ret_rms.update(returns.ravel())
