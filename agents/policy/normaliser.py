"""Observation normalisation. It lives inside the policy, so that every way of saving the policy includes it."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from curvrl.agents.models.encoders import ConvolutionalExtractor
from curvrl.agents.policy.moments import Moments
from curvrl.agents.policy.spaces import fits_cnn
from curvrl.agents.policy.units import UnitCheck

CLIP = 10.0
EXTRACTORS = ("features_extractor", "pi_features_extractor", "vf_features_extractor")
_ROUNDING = 2e-7  # the relative rounding error of a float32


class Normaliser(nn.Module):
    """Standardises and clips every part of the observation that is not for a CNN, with one vector of statistics.

    A feature that has never varied becomes 0, whatever its later value: the policy cannot have learned what it means.
    """

    mean: Tensor
    var: Tensor
    count: Tensor
    clip: Tensor
    _unit_check: UnitCheck | None = None

    def __init__(self, space: spaces.Space, skipped: Collection[str | None] = ()) -> None:
        super().__init__()
        # A small image is standardised too: it is often a grid of codes, which SB3 would shrink to nearly nothing.
        self.sizes = {key: spaces.flatdim(part) for key, part in keyed(space) if not (fits_cnn(part) or key in skipped)}
        self.moments = Moments(size := sum(self.sizes.values()))
        for name, value in statistics(np.zeros(size), np.ones(size), 0).items():
            self.register_buffer(name, value)

    def gain(self) -> Tensor:
        """1 / std for each feature, or 0 for one that is constant."""
        return torch.where(self.var > (_ROUNDING * self.mean).square(), self.var.rsqrt(), 0)

    def forward(self, observations: Any) -> Any:
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        sizes = list(self.sizes.values())
        for key, mean, gain in zip(self.sizes, self.mean.split(sizes), self.gain().split(sizes), strict=True):
            part = parts[key]
            clip = self.clip.to(parts[key])
            standardised = (part.reshape(-1, len(mean)) - mean.to(part)) * gain.to(part)
            parts[key] = standardised.clamp(-clip, clip).view_as(part)
        return parts if isinstance(observations, dict) else parts[None]

    def update(self, vectors: np.ndarray) -> None:
        """Add `(batch, features)` observations to the statistics, unless an infinite count has frozen them."""
        if self.count.isinf():
            return
        self._adopt_loaded_statistics()
        if self._unit_check and not self._unit_check.is_done:
            self._unit_check.add(vectors)
        if self.moments.add(vectors):
            self.mean.copy_(torch.from_numpy(self.moments.mean))
            self.var.copy_(torch.from_numpy(self.moments.var))
            self.count.fill_(self.moments.count.max())

    def check_units(self, refuses: bool) -> None:
        """Compare the next observations, which are of a new environment, with the statistics so far."""
        self._adopt_loaded_statistics()
        self._unit_check = UnitCheck(self.moments, refuses) if len(self.moments.periods) else None

    def load_moments(self, state: dict[str, Any] | None) -> None:
        """Restore the moments behind the current statistics from `state`. With None, start from those alone."""
        mean, var = (statistic.numpy(force=True).copy() for statistic in (self.mean, self.var))
        self.moments = Moments.of(0 if state or self.count.isinf() else float(self.count), mean, var)
        if state:
            self.moments.load_state_dict(state)
        self.moments.mean = mean
        self.moments.var = var

    def moments_state(self) -> dict[str, Any] | None:
        """The state of the moments, or None if the current statistics did not come from them."""
        return self.moments.state_dict() if self._matches_moments() else None

    def _adopt_loaded_statistics(self) -> None:
        if self.count and not self._matches_moments():
            self.load_moments(None)

    def _matches_moments(self) -> bool:
        return all(
            np.array_equal(getattr(self, name).numpy(force=True), getattr(self.moments, name))
            for name in ("mean", "var")
        )

    def pass_through(self) -> dict[str, Tensor]:
        """A state dict that leaves observations unchanged and is never updated."""
        return statistics(np.zeros(len(self.mean)), np.ones(len(self.mean)), math.inf, math.inf)


def statistics(mean: np.ndarray, var: np.ndarray, count: float, clip: float = CLIP) -> dict[str, Tensor]:
    """A normaliser's state dict with these values."""
    values = {"mean": mean, "var": var, "count": count, "clip": clip}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def in_policy(state: dict[str, Any]) -> dict[str, Any]:
    """A normaliser's state dict, under the keys that it has in its policy's state dict."""
    return {f"{extractor}.normaliser.{name}": value for extractor in EXTRACTORS for name, value in state.items()}


def keyed(space: spaces.Space) -> Any:
    """The `(key, space)` pairs of a Dict space, or `(None, space)` alone for any other."""
    return space.items() if isinstance(space, spaces.Dict) else [(None, space)]


def attach(policy: ActorCriticPolicy) -> None:
    """Put a normaliser in front of the features extractors, through which each of SB3's methods goes."""
    normaliser = _normaliser_for(policy.pi_features_extractor, policy.observation_space).to(policy.device)
    if not normaliser.sizes:
        return
    for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
        _put_before(extractor, normaliser)
    policy.features_extractor_class = partial(normalising, policy.features_extractor_class)  # type: ignore[assignment]
    policy.register_load_state_dict_pre_hook(_admit_plain_weights)


def normalising(kind: Callable[..., nn.Module], space: spaces.Space, **arguments: Any) -> nn.Module:
    """Make an extractor with a normaliser. Files of `policy.save` name this function, for SB3 to rebuild it."""
    extractor = kind(space, **arguments)
    return _put_before(extractor, _normaliser_for(extractor, space))


def normalise_input(extractor: Any, inputs: tuple[Any, ...]) -> Any:
    return (extractor.normaliser(inputs[0]), *inputs[1:])


def blank_input(keys: Collection[str], _: Any, inputs: tuple[Any, ...]) -> Any:
    """A hook that shows the actor's extractor zeros in the place of what only the critic may see."""
    return ({key: torch.zeros_like(part) if key in keys else part for key, part in inputs[0].items()}, *inputs[1:])


def _normaliser_for(extractor: nn.Module, space: spaces.Space) -> Normaliser:
    """Our CNNs standardise their images themselves."""
    return Normaliser(space, extractor.image_keys if isinstance(extractor, ConvolutionalExtractor) else ())


def _put_before(extractor: nn.Module, normaliser: Normaliser) -> nn.Module:
    extractor.normaliser = normaliser
    extractor.register_forward_pre_hook(normalise_input, prepend=True)
    return extractor


def _admit_plain_weights(policy: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A load hook that turns normalisation off for a whole policy that was trained without it, such as PPO's."""
    unused = in_policy(policy.features_extractor.normaliser.pass_through())
    if {name for name in policy.state_dict() if prefix + name not in state} == unused.keys():
        state.update({prefix + name: value for name, value in unused.items()})
