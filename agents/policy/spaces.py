"""The spaces that the agents take, the flat ones that SB3's networks get in their place, and spaces as plain values."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from curvrl.envs.pool.spaces import CHOICES, ActionParts, Path, leaves, option_counts
from curvrl.errors import UserError, require

_SIMPLE = spaces.Box | spaces.MultiBinary | CHOICES
_SMALLEST_CNN_SIDE = 36  # pixels that the kernels of SB3's network need
_ARGUMENTS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


def check_spaces(observations: spaces.Space, actions: spaces.Space) -> None:
    for kind, space in (("observation", observations), ("action", actions)):
        require(leaves(space), f"The {kind} space is empty.")
        for path, part in leaves(space):
            where = f"The {kind} space" + (f"'s key {name_of(path)!r}" if path else "")
            if not isinstance(part, _SIMPLE):
                raise UserError(f"{where} is a {type(part).__name__}, which is no numbers. {_remedy(kind, space)}")
            is_bounded = kind == "observation" or not isinstance(part, spaces.Box) or part.is_bounded()
            require(is_bounded, f"{where} is {part}, but continuous actions need finite bounds.")


def require_same_spaces(saved: Any, present: Any, bounds_too: bool = True) -> None:
    """Both have an `observation_space` and an `action_space`, which must agree in all but a float's precision."""
    for kind in ("observation", "action"):
        old, new = (dict(leaves(getattr(own, f"{kind}_space"))) for own in (saved, present))
        require(
            list(old) == list(new), f"The policy's {kind}s have {_keys(old)}, but this environment's have {_keys(new)}."
        )
        for path in old:
            was = channels_first(old[path])
            now = channels_first(new[path])
            if not _is_same(was, now, bounds_too):
                where = f"{kind} {name_of(path)!r} is" if path else f"{kind}s are"
                raise UserError(
                    f"The policy's {where} {_outline(was)}, but this environment's space is {_outline(now)}."
                )


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def fits_cnn(space: spaces.Space) -> bool:
    # An image's shortest axis holds its channels, whether first or last.
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_SIDE


def has_images(observations: spaces.Space) -> bool:
    return any(is_image_space(part) for _, part in leaves(observations))


def channels_first(space: Any) -> Any:
    is_turned = is_image_space(space) and not is_image_space_channels_first(space)
    return VecTransposeImage.transpose_space(space) if is_turned else space


def network_observations(space: spaces.Space, is_stock: bool) -> spaces.Space:
    """One `Dict` at most, with keys that torch takes, and choices that count from 0.

    SB3's own extractor would give any image in a `Dict` to a CNN, so for that one the small ones are plain numbers.
    """
    parts = {}
    taken = nn.ModuleDict()
    for place, (path, part) in enumerate(leaves(space)):
        if isinstance(part, CHOICES):
            counts = option_counts(part)
            part = spaces.Discrete(counts[0]) if isinstance(part, spaces.Discrete) else spaces.MultiDiscrete(counts)
        elif not part.shape or (path and is_stock and is_image_space(part) and not fits_cnn(part)):
            part = spaces.Box(-np.inf, np.inf, part.shape or (1,))
        if not path:
            return channels_first(part)
        name = name_of(path)
        is_taken = not name or "." in name or hasattr(taken, name) or name in parts
        parts[f"{name.replace('.', '_')}#{place}" if is_taken else name] = channels_first(part)
    return spaces.Dict(list(parts.items()))


def network_actions(parts: ActionParts) -> spaces.Space:
    """A space whose actions are `parts`' rows."""
    space = parts.space
    if parts.is_mixed:
        rest = [*parts.counts, *[2] * parts.n_binary]
        return spaces.Box(*np.array([[*parts.low, *[0] * len(rest)], [*parts.high, *rest]], np.float32))
    if isinstance(space, spaces.Box) and space.shape and np.issubdtype(space.dtype, np.floating):
        return space
    if parts.n_continuous:
        return spaces.Box(parts.low, parts.high)
    if parts.n_binary:
        return spaces.MultiBinary(parts.n_binary)
    return spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(parts.counts)


def encode_space(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: encode_space(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [encode_space(part) for part in space]}
    kind = next(kind for kind in _ARGUMENTS if isinstance(space, getattr(spaces, kind)))
    values = {name: getattr(space, name) for name in _ARGUMENTS[kind]}
    is_usual = kind == "MultiBinary" or (kind == "Discrete" and space.dtype == np.int64)
    return {kind: values if is_usual else values | {"dtype": str(space.dtype)}}


def decode_space(encoded: dict[str, Any]) -> spaces.Space:
    ((kind, values),) = encoded.items()
    if kind == "Dict":
        return spaces.Dict([(key, decode_space(part)) for key, part in values.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(decode_space, values))
    return getattr(spaces, kind)(**{name: values[name] for name in (*_ARGUMENTS[kind], "dtype") if name in values})


def _is_same(old: Any, new: Any, bounds_too: bool) -> bool:
    kind = next((kind for kind in _ARGUMENTS if isinstance(old, getattr(spaces, kind))), "")
    if (
        not isinstance(new, getattr(spaces, kind))
        or old.shape != new.shape
        or (old.dtype.kind == "f") != (new.dtype.kind == "f")
    ):
        return False
    if kind == "Box" and not bounds_too:
        return True
    with np.errstate(over="ignore"):
        pairs = [[np.float32(getattr(own, name)).ravel() for own in (old, new)] for name in _ARGUMENTS[kind]]
    return all(np.allclose(one, other, rtol=1e-6, atol=0) for one, other in pairs)


def _keys(parts: dict[Path, Any]) -> str:
    return "no keys" if () in parts else "the keys " + ", ".join(map(name_of, parts))


def _outline(space: spaces.Space) -> str:
    return " ".join(str(space).split())[:200]


def _remedy(kind: str, space: spaces.Space) -> str:
    if kind == "action" or not isinstance(space, spaces.Dict):
        return f"Write a wrapper that turns the {kind} into numbers."
    if {"image", "mission"} <= space.keys():
        return "For MiniGrid, use the wrapper minigrid.wrappers:ImgObsWrapper."
    usable = [key for key, part in space.items() if all(isinstance(own, _SIMPLE) for _, own in leaves(part))]
    return f"Keep {usable} with the wrapper gymnasium.wrappers:FilterObservation."
