"""Checks of the environment's spaces, and the flat spaces that SB3's networks get instead."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from curvrl.agents.acting.space_codec import SPACE_ARGUMENTS
from curvrl.agents.models.images import ImageShape
from curvrl.envs.pool.spaces import DISCRETE_SPACES, ActionParts, Path, discrete_sizes, leaves, name_of
from curvrl.errors import UserError, require

STOCK_EXTRACTORS = (FlattenExtractor, CombinedExtractor)
_NUMERIC_SPACES = spaces.Box | spaces.MultiBinary | DISCRETE_SPACES
_SMALLEST_CNN_SIDE = 36  # pixels that the kernels of SB3's network need


def check_spaces(observations: spaces.Space, actions: spaces.Space) -> None:
    for kind, space in (("observation", observations), ("action", actions)):
        require(leaves(space), f"The {kind} space is empty.")
        for path, part in leaves(space):
            where = f"The {kind} space" + (f"'s key {name_of(path)!r}" if path else "")
            if not isinstance(part, _NUMERIC_SPACES):
                raise UserError(f"{where} is a {type(part).__name__}, which is not numeric. {_remedy(kind, space)}")
            is_bounded = kind == "observation" or not isinstance(part, spaces.Box) or part.is_bounded()
            require(is_bounded, f"{where} is {part}, but continuous actions need finite bounds.")


def require_same_spaces(saved: Any, present: Any, bounds_too: bool = True, has_normaliser_space: bool = False) -> None:
    """Require the `observation_space` and `action_space` of both objects to agree, up to float precision.

    With `has_normaliser_space`, the saved observation space is a bypassed `NormalizeObservation`'s. It hides the bounds
    and the dtype of the raw observations, so any `Box` of its shape agrees with it.
    """
    for kind in ("observation", "action"):
        old, new = (dict(leaves(getattr(holder, f"{kind}_space"))) for holder in (saved, present))
        require(
            list(old) == list(new), f"The policy's {kind}s have {_keys(old)}, but this environment's have {_keys(new)}."
        )
        for path in old:
            old_space = channels_first(old[path])
            new_space = channels_first(new[path])
            are_boxes = isinstance(old_space, spaces.Box) and isinstance(new_space, spaces.Box)
            if kind == "observation" and has_normaliser_space and are_boxes and old_space.shape == new_space.shape:
                continue
            if not _is_same(old_space, new_space, bounds_too):
                where = f"{kind} {name_of(path)!r} is" if path else f"{kind}s are"
                raise UserError(
                    f"The policy's {where} {_outline(old_space)}, "
                    f"but this environment's space is {_outline(new_space)}."
                )


def fits_cnn(space: spaces.Space) -> bool:
    # An image's shortest axis holds its channels, whether first or last.
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_SIDE


def has_images(observations: spaces.Space) -> bool:
    return any(is_image_space(part) for _, part in leaves(observations))


def has_grids(observations: spaces.Space) -> bool:
    """Whether any part is an image to curvrl's CNNs. They take more than SB3 calls one, such as a grid of booleans."""
    return any(ImageShape.of_space(part) for _, part in leaves(observations))


def is_flattening(extractor: nn.Module, observations: spaces.Space) -> bool:
    """Whether the features extractor does no more than flatten the observations."""
    return type(extractor) in STOCK_EXTRACTORS and not has_images(observations)


def channels_first(space: Any) -> Any:
    is_channels_last = is_image_space(space) and not is_image_space_channels_first(space)
    return VecTransposeImage.transpose_space(space) if is_channels_last else space


def network_observations(space: spaces.Space, is_stock: bool) -> spaces.Space:
    """The network's observation space: at most one `Dict`, with keys that torch accepts, and discrete values from 0.

    SB3's extractor would give any image in a `Dict` to a CNN, so if `is_stock`, small images become plain Boxes.
    """
    parts = {}
    reserved = nn.ModuleDict()
    for index, (path, part) in enumerate(leaves(space)):
        if isinstance(part, DISCRETE_SPACES):
            counts = discrete_sizes(part)
            part = spaces.Discrete(counts[0]) if isinstance(part, spaces.Discrete) else spaces.MultiDiscrete(counts)
        elif not part.shape or (path and is_stock and is_image_space(part) and not fits_cnn(part)):
            part = spaces.Box(-np.inf, np.inf, part.shape or (1,))
        if not path:
            return channels_first(part)
        name = name_of(path)
        is_taken = not name or "." in name or hasattr(reserved, name) or name in parts
        parts[f"{name.replace('.', '_')}#{index}" if is_taken else name] = channels_first(part)
    return spaces.Dict(list(parts.items()))


def network_actions(parts: ActionParts) -> spaces.Space:
    """The network's action space, whose actions are the flat rows that `parts` describes."""
    space = parts.space
    if parts.is_mixed:
        counts = [*parts.counts, *[2] * parts.n_binary]
        return spaces.Box(*np.array([[*parts.low, *[0] * len(counts)], [*parts.high, *counts]], np.float32))
    if isinstance(space, spaces.Box) and space.shape and np.issubdtype(space.dtype, np.floating):
        return space
    if parts.n_continuous:
        return spaces.Box(parts.low, parts.high)
    if parts.n_binary:
        return spaces.MultiBinary(parts.n_binary)
    return spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(parts.counts)


def _is_same(old: Any, new: Any, bounds_too: bool) -> bool:
    kind = next((kind for kind in SPACE_ARGUMENTS if isinstance(old, getattr(spaces, kind))), "")
    if (
        not isinstance(new, getattr(spaces, kind))
        or old.shape != new.shape
        or (old.dtype.kind == "f") != (new.dtype.kind == "f")
    ):
        return False
    if kind == "Box" and not bounds_too:
        return True
    with np.errstate(over="ignore"):
        pairs = [[np.float32(getattr(space, name)).ravel() for space in (old, new)] for name in SPACE_ARGUMENTS[kind]]
    return all(np.allclose(old_values, new_values, rtol=1e-6, atol=0) for old_values, new_values in pairs)


def _keys(parts: dict[Path, Any]) -> str:
    return "no keys" if () in parts else "the keys " + ", ".join(map(name_of, parts))


def _outline(space: spaces.Space) -> str:
    return " ".join(str(space).split())[:200]


def _remedy(kind: str, space: spaces.Space) -> str:
    """Advice for a space that is not numeric."""
    if kind == "action" or not isinstance(space, spaces.Dict):
        return f"Write a wrapper that turns the {kind} into numbers."
    if {"image", "mission"} <= space.keys():
        return "For MiniGrid, use the wrapper minigrid.wrappers:ImgObsWrapper."
    usable = [key for key, part in space.items() if all(isinstance(leaf, _NUMERIC_SPACES) for _, leaf in leaves(part))]
    return f"Keep {usable} with the wrapper gymnasium.wrappers:FilterObservation."
