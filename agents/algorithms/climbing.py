"""How the actor climbs Q: quantities along its slopes, and choices toward its best. Both keep some entropy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvrl.agents.recipe.schedule import Schedule
from curvrl.dense.stack import Stack
from curvrl.envs.pool.actor import LOG_STD_MIDDLE, LOG_STD_REACH, log_std_of

_UNIT_ENTROPY = math.log(math.tau * math.e) / 2
_FIRST_ENTROPY_WEIGHT, _ENTROPY_RATE = 0.1, 0.05
_ENTROPY_SHARES = (0.6, 0.15)  # of the largest that choices can have, at the run's start and end


@dataclass
class Climb:
    """
    Attributes:
        most_entropy: the highest that quantities are steered to.
        sharpness: the inverse temperature of the choices, for values in their own unit.
    """

    entropy_weight: float = _FIRST_ENTROPY_WEIGHT
    most_entropy: float = 1.0
    sharpness: float = 1.0

    def slopes(
        self,
        qs: Sequence[Stack],
        unit: float,
        outputs: np.ndarray,
        features: np.ndarray,
        schedule: Schedule,
        random: np.random.Generator,
    ) -> np.ndarray:
        """Those of `Q(s, tanh(μ + σε))` plus a weighted entropy, by the actor's outputs."""
        count = outputs.shape[1] // 2
        means, log_stds = outputs[:, :count], log_std_of(outputs[:, count:])
        noise = np.exp(log_stds) * random.standard_normal(means.shape, np.float32)
        actions = np.tanh(drawn := means + noise)
        inputs = np.hstack([features, actions])
        steepness = np.mean([q.slopes(inputs)[:, -count:] for q in qs], 0) / unit
        log_slopes = 2 * (math.log(2) - np.abs(drawn) - np.log1p(np.exp(-2 * np.abs(drawn))))  # of tanh
        weight = self._steer(float((log_stds + log_slopes).mean()) + _UNIT_ENTROPY, schedule)
        of_means = steepness * (1 - actions**2) - 2 * weight * actions
        return np.hstack(
            [of_means, (of_means * noise + weight) * (1 - ((log_stds - LOG_STD_MIDDLE) / LOG_STD_REACH) ** 2)]
        )

    def chances(
        self, qs: Sequence[Stack], unit: float, features: np.ndarray, masks: np.ndarray | None, schedule: Schedule
    ) -> np.ndarray:
        """Q's Boltzmann policy, for the actor to imitate. Climbing `Σ π Q` itself would saturate the logits."""
        values = np.mean([q(features) for q in qs], 0)
        legal = np.ones(values.shape, bool) if masks is None else masks
        regrets = np.where(legal, np.where(legal, values, -np.inf).max(1, keepdims=True) - values, 0) / unit
        share = np.interp(schedule.progress if schedule.recipe.anneal else 0.5, (0, 1), _ENTROPY_SHARES)
        wanted = share * np.log(legal.sum(1)).mean()
        for _ in range(2):
            chances = softmax(np.where(legal, -self.sharpness * regrets, -np.inf))
            entropy = float(-(chances * np.log(chances + 1e-30)).sum(1).mean())
            self.sharpness = float(
                np.clip(self.sharpness * np.clip((entropy + 1e-9) / (wanted + 1e-9), 0.5, 2), 1e-3, 1e6)
            )
        return chances

    def _steer(self, entropy: float, schedule: Schedule) -> float:
        if (
            schedule.is_waiting
        ):  # a policy that was handed over is not made any noisier, and its weight must not wind up
            self.most_entropy = max(entropy, schedule.recipe.target_entropy)
            self.entropy_weight = min(self.entropy_weight, _FIRST_ENTROPY_WEIGHT / 10)
        else:  # the weight rises while the policy has less entropy than it should
            shortfall = min(max(min(schedule.target_entropy, self.most_entropy) - entropy, -1), 1)
            self.entropy_weight = max(self.entropy_weight * math.exp(_ENTROPY_RATE * shortfall), 1e-6)
        return self.entropy_weight


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
