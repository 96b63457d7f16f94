"""The check that a trained policy gets its observations in the units that it was trained on."""

import warnings

import numpy as np

from curvrl.agents.policy.moments import Moments
from curvrl.errors import require

_SAMPLES = 1000
_LARGEST_FACTOR = 100.0


class UnitCheck:
    """Objects if a new environment's observations are 100 times as large or as small as in any period of training.

    Args:
        refuses: whether to raise an error, and not only to warn.
    """

    def __init__(self, trained: Moments, refuses: bool) -> None:
        _, means, variances, _ = trained.periods.swapaxes(0, 1)
        magnitudes = np.sqrt(np.square(means) + variances)
        self._smallest = magnitudes.min(0)
        self._largest = magnitudes.max(0)
        self._refuses = refuses
        self._sum_of_squares = np.zeros(len(self._largest))
        self._count = 0

    @property
    def is_done(self) -> bool:
        return self._count >= _SAMPLES

    def add(self, observations: np.ndarray) -> None:
        """Take in `(batch, features)` observations, and judge the median feature once there are enough."""
        self._sum_of_squares += np.square(observations, dtype=float).sum(0)
        self._count += len(observations)
        magnitude = np.sqrt(self._sum_of_squares / self._count)
        is_known = (magnitude > 0) & (self._largest > 0)
        if not (self.is_done and is_known.any()):
            return
        nearest_trained = magnitude.clip(self._smallest, self._largest)
        factor = float(np.exp(np.median(np.log(magnitude[is_known] / nearest_trained[is_known]))))
        if 1 / _LARGEST_FACTOR < factor < _LARGEST_FACTOR:
            return
        message = (
            f"This environment's observations are {factor:.2g} times as large as those that the policy was trained on. "
            "Convert their units with gymnasium.wrappers.TransformObservation, or train a new agent."
        )
        require(not self._refuses, message)
        warnings.warn(message, stacklevel=2)
