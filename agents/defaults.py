"""The settings that follow from the action space by rule."""

import math
from typing import Any

from gymnasium import spaces

SAMPLES_PER_UPDATE = 2048
NOISE_CORRELATION = 0.0
ENT_COEF = 0.0


def target_kl(action_space: spaces.Space) -> float:
    return 0.01 * _size(action_space)


def provider_options(provider: object, action_space: spaces.Space) -> dict[str, Any]:
    """The joint KL, and so the Fisher matrix, grows with the number of actions. The damping keeps pace."""
    if provider in ("cg", "shp"):
        return {"damping": round(0.1 * _size(action_space), 6)}
    if provider in ("adacurv-adam", "adacurv-amsgrad", "adacurv-adagrad"):
        return {"damping": round(0.1 * _size(action_space), 6)}
    return {}


def _size(action_space: spaces.Space) -> int:
    return math.prod(action_space.shape) if isinstance(action_space, spaces.Box) else 1
