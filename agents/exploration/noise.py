"""The noise with which a policy explores. It lasts from step to step, since a robot's inertia averages out the rest."""

import math

import numpy as np

from curvrl.agents.recipe.constants import COST_LIMIT
from curvrl.agents.recipe.schedule import Schedule
from curvrl.envs.pool.spaces import ActionParts

_DROWNS_ANY_LOGIT = 1e6  # times the Gumbel noise makes all legal actions equally likely


class Noise:
    """Each step's noise, taken alone, gives the policy's distribution, or with probability `epsilon` the uniform.

    A noise of 0 gives the deterministic action.
    """

    def __init__(self, time_limit: int | None) -> None:
        self._turn = min(time_limit or COST_LIMIT.deterministic_turn, COST_LIMIT.longest_turn)
        self._steps = 0
        self._processes = np.zeros(0)
        self._last_discrete = np.zeros(0)

    def draw(
        self, parts: ActionParts, shape: tuple[int, int], schedule: Schedule, rng: np.random.Generator
    ) -> np.ndarray:
        """`(steps, envs, outputs)`: normal for continuous actions, Gumbel for discrete and logistic for binary."""
        kinds = (rng.normal, parts.n_continuous), (rng.gumbel, parts.n_logits), (rng.logistic, parts.n_binary)
        noise = np.concatenate([draw(size=(*shape, size)) for draw, size in kinds], 2, dtype=np.float32)
        correlations = schedule.noise_correlations
        if any(correlations):
            self._correlate(noise[..., : parts.n_continuous], np.array(correlations), rng)
            self._repeat(noise[..., parts.n_continuous :], max(correlations), rng)
        if schedule.epsilon:
            noise[rng.random(shape) < schedule.epsilon, parts.n_continuous :] *= _DROWNS_ANY_LOGIT
        if schedule.deterministic_every:
            noise[self._is_deterministic(shape, schedule.deterministic_every)] = 0
        self._steps += len(noise)
        return noise

    def take_back(self, steps: int) -> None:
        """The last `steps` that were drawn will not be played."""
        self._steps -= steps

    def _is_deterministic(self, shape: tuple[int, int], every: int) -> np.ndarray:
        """Marks one environment in `every`. If there are fewer, they take turns."""
        steps, n_envs = shape
        turns = (self._steps + np.arange(steps)) // self._turn if n_envs < every else np.zeros(steps, int)
        return (turns[:, None] + np.arange(n_envs)) % every == 0

    def _correlate(self, noise: np.ndarray, correlations: np.ndarray, rng: np.random.Generator) -> None:
        """Replace `noise` by a sum of autoregressive processes with these correlations, of variance 1 in all."""
        correlations = correlations[:, None, None]
        shape = (len(correlations), *noise.shape[1:])
        if self._processes.shape != shape:
            self._processes = rng.normal(size=shape)
        paths = np.sqrt(1 - correlations**2) * rng.normal(size=(len(noise), *shape))
        for step in paths if noise.size else ():
            step += correlations * self._processes
            self._processes = step
        noise[:] = paths.sum(1) / math.sqrt(len(correlations))

    def _repeat(self, noise: np.ndarray, probability: float, rng: np.random.Generator) -> None:
        """Let each environment keep its last step's noise with this probability."""
        if not noise.size:
            return
        for step, repeats in zip(noise, rng.random((*noise.shape[:2], 1)) < probability, strict=True):
            if self._last_discrete.shape == step.shape:
                np.copyto(step, self._last_discrete, where=repeats)
            self._last_discrete = step
