"""Natural policy gradient and TRPO, as Stable-Baselines3 algorithms with a pluggable solver."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curvrl.agents.agent import NPG, TRPO

__all__ = ["NPG", "TRPO"]


def __getattr__(name: str) -> Any:
    # The commands read the recipe from this package, and must answer --help without loading torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("curvrl.agents.agent"), name)
