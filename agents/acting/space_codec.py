"""Spaces as plain values and arrays, for files."""

from typing import Any

import numpy as np
from gymnasium import spaces

#: For each kind of space that holds no others, the arguments that define it.
SPACE_ARGUMENTS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


def encode_space(space: Any) -> dict[str, Any]:
    """A space as plain values and arrays, which `decode_space` turns back into it."""
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: encode_space(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [encode_space(part) for part in space]}
    kind = next(kind for kind in SPACE_ARGUMENTS if isinstance(space, getattr(spaces, kind)))
    values = {name: getattr(space, name) for name in SPACE_ARGUMENTS[kind]}
    is_usual = kind == "MultiBinary" or (kind == "Discrete" and space.dtype == np.int64)
    return {kind: values if is_usual else values | {"dtype": str(space.dtype)}}


def decode_space(encoded: dict[str, Any]) -> spaces.Space:
    ((kind, values),) = encoded.items()
    if kind == "Dict":
        return spaces.Dict([(key, decode_space(part)) for key, part in values.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(decode_space, values))
    return getattr(spaces, kind)(**{name: values[name] for name in (*SPACE_ARGUMENTS[kind], "dtype") if name in values})
