"""Natural policy gradient and TRPO, as Stable-Baselines3 algorithms with a pluggable solver."""

from curvrl.agents.algorithms import NPG, TRPO

__all__ = ["NPG", "TRPO"]
