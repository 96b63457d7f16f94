"""Natural policy gradient and TRPO, as Stable-Baselines3 algorithms with a pluggable solver."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curvrl.agents.agent import NPG, TRPO

__all__ = ["NPG", "TRPO"]


def __getattr__(name: str) -> Any:
    # The commands read the recipe from this package, and must answer --help without loading torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("curvrl.agents.agent"), name)


def _resolve_moved_name(name: str) -> Any:
    """Resolve a name that version 0.2 pickled through SB3's `policy.save`, under a module that no longer has it."""
    if name not in ("Adam", "TwoActivations", "normalising"):
        raise AttributeError(name)
    return importlib.import_module("curvrl.agents.files.migrate").moved_name(name)


for _name in (f"{__name__}.adam", f"{__name__}.normaliser"):
    sys.modules[_name] = ModuleType(_name)
for _name in (f"{__name__}.adam", f"{__name__}.normaliser", importlib.import_module(f"{__name__}.policy").__name__):
    vars(sys.modules[_name])["__getattr__"] = _resolve_moved_name
