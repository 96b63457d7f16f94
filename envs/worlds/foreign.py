"""Requests to a user's VecEnv. SB3's PPO needs only its `reset` and `step`, so it may lack the other methods."""

import warnings
from typing import Any

#: What a missing or an unwritten method raises, also behind a wrapper.
_UNSUPPORTED = AttributeError, NotImplementedError


def has_attr(env: Any, name: str) -> bool:
    """As `VecEnv.has_attr`, and False if the VecEnv cannot say."""
    try:
        # An unwritten `get_attr` that returns None makes the base class claim every name.
        return env.has_attr(name) and not env.has_attr("a name that no environment has")
    except _UNSUPPORTED:
        return False


def seed_if_possible(env: Any, seed: int | None) -> None:
    try:
        env.seed(seed)
    except _UNSUPPORTED:
        if seed is not None:
            warnings.warn("This VecEnv takes no seed, so the same seed may give another run.", stacklevel=3)
