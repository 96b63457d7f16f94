"""The settings that follow from the action space by rule."""

import math
from typing import Any

from gymnasium import spaces

from curvrl.providers.registry import BUILT_IN

SAMPLES_PER_UPDATE = 2048
LOG_STD_INIT = -0.5


def target_kl(action_space: spaces.Space) -> float:
    return 0.01 * action_count(action_space)


def provider_options(provider: object, action_space: spaces.Space) -> dict[str, Any]:
    if not (isinstance(provider, str) and provider in BUILT_IN):
        return {}
    # The joint KL, and so the Fisher matrix, grows with the number of actions. The damping keeps pace.
    options = {"damping": round(0.1 * action_count(action_space), 6)}
    if provider.startswith("adacurv") and isinstance(action_space, spaces.Box):
        options |= {"beta1": 0.2, "beta2": 0.2}  # more momentum drives the noise down too soon
    return options


def action_count(action_space: spaces.Space) -> int:
    return math.prod(action_space.shape) if isinstance(action_space, spaces.Box) else 1
