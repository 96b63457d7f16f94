"""The spaces that the agents can train on."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from curvrl.errors import require

_KINDS = "Box, Discrete, or a one-dimensional MultiDiscrete or MultiBinary, with choices that start at 0"


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    require(_is_simple(action_space), f"The action space must be {_KINDS}, but is {action_space}.")
    if isinstance(action_space, spaces.Box):
        require(
            action_space.is_bounded() and action_space.dtype is not None and action_space.dtype.kind == "f",
            f"Continuous actions must be floats with finite bounds, but the space is {action_space}.",
        )
    require(
        all(_is_simple(part) or isinstance(part, spaces.MultiBinary) for part in parts(observation_space)),
        f"The observation space must be {_KINDS}, or a flat Dict of them, but is {observation_space}. "
        "gymnasium.wrappers.FlattenObservation turns most spaces into a Box.",
    )


def has_images(observation_space: spaces.Space) -> bool:
    return any(is_image_space(part) for part in parts(observation_space))


def stored_space(space: spaces.Space) -> spaces.Space:
    """What the rollout buffer holds. It casts to its space's type, which would round normalised integers."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stored_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating) and not is_image_space(space):
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def parts(space: spaces.Space) -> list[spaces.Space]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def _is_simple(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1 and not np.any(space.start)
    return isinstance(space, spaces.Box) or (isinstance(space, spaces.MultiBinary) and np.ndim(space.n) == 0)
