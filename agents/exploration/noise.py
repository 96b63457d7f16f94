"""The noise with which a policy explores. It lasts from step to step, since a robot's inertia averages out the rest."""

import math

import numpy as np

from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule

_LONGEST_HOLD, _WIDEST_STD, _TURN = 128, 1.5, 4096  # the last: steps in which each world has had its turn to explore
_HOLDS = np.cumsum(np.arange(1, _LONGEST_HOLD + 1) ** -1.5)
_UNHELD = 0.9  # the share of an explorer's choices that last one step
_UNIFORM = 1e6  # times the Gumbel noise drowns any logit


class Noise:
    """Each step's noise, taken alone, has the policy's distribution, but in the worlds that explore.

    Those keep a wide or a blind draw for a random while (Dabney et al., Temporally-Extended ε-Greedy Exploration).
    """

    def __init__(self) -> None:
        self._slow = self._last = self._held = self._left = np.zeros(0)
        self._steps = 0

    def draw(
        self, policy: Policy, shape: tuple[int, int], schedule: Schedule, random: np.random.Generator
    ) -> np.ndarray:
        """Steps by worlds by what an `Actor` takes."""
        parts = policy.parts
        kinds = (random.normal, parts.quantities), (random.gumbel, parts.options), (random.logistic, parts.switches)
        noise = np.concatenate([draw(size=(*shape, size)) for draw, size in kinds], 2, dtype=np.float32)
        wide = self._held_draws(noise, bool(parts.options), schedule, random) if schedule.explorers else noise
        if any(schedule.noise_correlations):
            self._drift(noise[..., : parts.quantities], np.array(schedule.noise_correlations), random)
            self._keep(noise[..., parts.quantities :], max(schedule.noise_correlations), random)
        turns = (np.arange(shape[1]) / shape[1] + self._steps / _TURN) % 1
        explores, self._steps = (turns < schedule.explorers)[:, None], self._steps + shape[0]
        noise = np.where(explores, wide, noise)
        if not (policy.plain and policy.network.squash_output):
            return noise
        return np.dstack([noise, np.broadcast_to(explores * np.float32(_WIDEST_STD), (*shape, 1))])

    def _drift(self, noise: np.ndarray, correlations: np.ndarray, random: np.random.Generator) -> None:
        kept = correlations[:, None, None]
        if self._slow.shape != (shape := (len(kept), *noise.shape[1:])):
            self._slow = random.normal(size=shape)
        paths = np.sqrt(1 - kept**2) * random.normal(size=(len(noise), *shape))
        for step in paths if noise.size else ():
            step += kept * self._slow
            self._slow = step
        noise[:] = paths.sum(1) / math.sqrt(len(kept))

    def _keep(self, noise: np.ndarray, chance: float, random: np.random.Generator) -> None:
        for step, keeps in zip(noise, random.random((*noise.shape[:2], 1)) < chance, strict=True) if noise.size else ():
            if self._last.shape == step.shape:
                np.copyto(step, self._last, where=keeps)
            self._last = step

    def _held_draws(
        self, noise: np.ndarray, are_choices: bool, schedule: Schedule, random: np.random.Generator
    ) -> np.ndarray:
        held, lengths = noise.copy(), 1 + np.searchsorted(_HOLDS, _HOLDS[-1] * random.random(noise.shape[:2]))
        if are_choices:
            lengths = np.where(random.random(lengths.shape) < _UNHELD, 1, lengths)
            held *= _UNIFORM
        else:
            lengths = np.minimum(lengths, schedule.longest_hold)
        if self._held.shape != held.shape[1:]:
            self._held, self._left = held[0], lengths[0]
        for step, length in zip(held, lengths, strict=True):
            np.copyto(step, self._held, where=self._left[:, None] > 0)
            self._held, self._left = step, np.where(self._left > 0, self._left, length) - 1
        return held
