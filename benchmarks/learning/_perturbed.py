"""Providers whose measured setting is off by a factor, and observations whose scales differ widely."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from torch import Tensor

from curvrl.curvature import Curvature
from curvrl.providers import SHP, AdaCurv, Direction

_MOST_SHRINKAGE = 0.99


@dataclass(kw_only=True, eq=False)
class ScaledShrinkage(AdaCurv):
    """AdaCurv whose shrinkage intensity is `factor` times the one that it has measured."""

    factor: float = 1.0

    def _rho_and_damping(self, curvature: Curvature) -> tuple[float, float]:
        rho, _ = super()._rho_and_damping(curvature)
        if not rho:
            return rho, self.damping
        rho = min(self.factor * rho, _MOST_SHRINKAGE)
        mean_eigenvalue = float(self._state["eigenvalues"].sum()) / len(curvature.params)
        return rho, max(rho * mean_eigenvalue, self.damping)


@dataclass(kw_only=True, eq=False)
class ScaledRate(SHP):
    """SHP whose every solve starts at `factor` times the rate that it has measured. It still retries if it diverges."""

    factor: float = 1.0

    def direction(self, gradient: Tensor, curvature: Curvature) -> Direction:
        direction = super().direction(gradient, curvature)
        if "h_max" in direction.stats:
            self._state["rate"] = self.factor / (2 * (direction.stats["h_max"] + self.damping))
        return direction


class BadlyScaled(gym.ObservationWrapper):
    """Multiplies the observation's entries by factors from 0.01 to 100, in a fixed shuffled order."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        (size,) = env.observation_space.shape
        self._factors = np.random.default_rng(0).permutation(np.logspace(-2, 2, size, dtype=np.float32))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return self._factors * observation
