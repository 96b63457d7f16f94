"""The spaces and policies that the agents can train, and the spaces as plain values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from curvrl.errors import UserError, require

_KINDS = "Box, Discrete, or a one-dimensional MultiDiscrete or MultiBinary"
_SMALLEST_CNN_SIDE = 36  # pixels that the kernels of SB3's network need
_FLATTEN = "the wrapper gymnasium.wrappers:FlattenObservation"


def check_spaces(observations: spaces.Space, actions: spaces.Space) -> None:
    require(_is_simple(actions), f"The action space must be {_KINDS}, but is {actions}.")
    if isinstance(actions, spaces.Box):
        require(
            actions.is_bounded() and actions.dtype is not None and actions.dtype.kind == "f" and actions.shape,
            f"Continuous actions must be a vector of floats with finite bounds, but the space is {actions}.",
        )
    require(
        all(_is_simple(part) or isinstance(part, spaces.MultiBinary) for part in parts(observations)),
        f"The observation space must be {_KINDS}, or a flat Dict of them, but is {_outline(observations)}. "
        + _remedy(observations),
    )
    require(
        all(part.shape or not isinstance(part, spaces.Box) for part in parts(observations)),
        f"The observation space has a Box of shape (). Give it the shape (1,), or use {_FLATTEN}.",
    )
    for key in observations if isinstance(observations, spaces.Dict) else ():
        try:
            nn.ModuleDict({key: nn.Identity()})
        except (KeyError, TypeError):
            raise UserError(
                f"torch takes no {key!r} as a key of the observation. Rename it, or use {_FLATTEN}."
            ) from None


def check_policy(policy: Any) -> None:
    name = getattr(policy, "__name__", str(policy))
    require(
        "Lstm" not in name and not hasattr(policy, "_process_sequence"),
        f"{name} is recurrent, which curvrl does not support. Give MlpPolicy a memory instead: wrap the environment "
        "in gymnasium.wrappers.FrameStackObservation(env, 4) or SB3's VecFrameStack, or pass --frame-stack 4.",
    )
    require(
        not isinstance(policy, type) or issubclass(policy, ActorCriticPolicy),
        f"{name} is no ActorCriticPolicy of SB3's. Use MlpPolicy, CnnPolicy or MultiInputPolicy, "
        "which also obey an environment's action_masks().",
    )


def require_same_shapes(saved: Any, present: Any) -> None:
    """Both have an `observation_space` and an `action_space`, whose bounds may differ."""
    for kind in ("observation", "action"):
        old, new = (_outline(each_part(channels_first, getattr(own, f"{kind}_space"))) for own in (saved, present))
        require(old == new, f"The saved policy's {kind}s are {old}, but this environment's are {new}.")


def fits_cnn(space: spaces.Space) -> bool:
    # An image's shortest axis holds its channels, whether first or last.
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_SIDE


def policy_name(observations: spaces.Space) -> str:
    if not isinstance(observations, spaces.Dict):
        return "CnnPolicy" if fits_cnn(observations) else "MlpPolicy"
    require(
        all(fits_cnn(part) for part in parts(observations) if is_image_space(part)),
        f"Images in a Dict need {_SMALLEST_CNN_SIDE} pixels a side. For smaller ones, use {_FLATTEN}.",
    )
    return "MultiInputPolicy"


def has_images(observations: spaces.Space) -> bool:
    return any(is_image_space(part) for part in parts(observations))


def parts(space: spaces.Space) -> list[spaces.Space]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def each_part(change: Callable[[Any], spaces.Space], space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, change(part)) for key, part in space.items()])
    return change(space)


def stored(space: spaces.Space) -> spaces.Space:
    """What the rollout buffer holds. It casts to its space's type, which would round normalised integers."""
    if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating) and not is_image_space(space):
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def channels_first(space: Any) -> spaces.Space:
    is_turned = is_image_space(space) and not is_image_space_channels_first(space)
    return VecTransposeImage.transpose_space(space) if is_turned else space


def from_zero(space: spaces.Space) -> spaces.Space:
    """SB3's networks count choices from 0."""
    if not np.any(getattr(space, "start", 0)):
        return space
    return spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(space.nvec)  # type: ignore[attr-defined]


def encode_space(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: encode_space(part) for key, part in space.items()}}
    arguments = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}
    kind = next((kind for kind in arguments if isinstance(space, getattr(spaces, kind))), "MultiBinary")
    values = {name: getattr(space, name) for name in arguments.get(kind, ("n",))}
    return {kind: values | {"dtype": str(space.dtype)} if kind in ("Box", "MultiDiscrete") else values}


def decode_space(encoded: dict[str, Any]) -> spaces.Space:
    ((kind, values),) = encoded.items()
    if kind == "Dict":
        return spaces.Dict([(key, decode_space(part)) for key, part in values.items()])
    return getattr(spaces, kind)(**values)


def _is_simple(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1
    return isinstance(space, spaces.Box) or (isinstance(space, spaces.MultiBinary) and np.ndim(space.n) == 0)


def _outline(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_outline(part)}' for key, part in space.items())})"
    if isinstance(space, spaces.Box):
        return f"a Box of shape {space.shape}"
    return str(space) if _is_simple(space) else type(space).__name__


def _remedy(space: spaces.Space) -> str:
    def flattens(part: spaces.Space) -> bool:
        try:
            return isinstance(spaces.flatten_space(part), spaces.Box)
        except NotImplementedError:
            return False

    if flattens(space):
        return f"Use {_FLATTEN}."
    usable = [key for key, part in space.items() if flattens(part)] if isinstance(space, spaces.Dict) else []
    if "image" in usable and "mission" in space.keys():  # type: ignore[attr-defined]  # noqa: SIM118
        return "For MiniGrid, use the wrapper minigrid.wrappers:ImgObsWrapper."
    if usable:
        return f"Keep {usable} with the wrapper gymnasium.wrappers:FilterObservation, and then use {_FLATTEN}."
    return "Write an ObservationWrapper that turns it into numbers."
