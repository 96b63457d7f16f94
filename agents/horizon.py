"""Fitting how far the discount and the advantages look ahead to a task."""

import math
from dataclasses import dataclass, field

import numpy as np

from curvrl.agents.recipe import Recipe
from curvrl.envs.pool.shard import Rollout

LONG_GAMMA = 0.999
_LONG = {"gamma": LONG_GAMMA, "gae_lambda": 0.98, "noise_correlation": 0.8}
_OPENINGS = 16  # in one window
_LATE = 4  # horizons into an episode
_SHORT_EPISODES = 64  # with so many before a first window is full, the horizon covers most of an episode
_CARRIED_OVER = 0.25
_WINDOWS = 2  # in a row
_ENDING_WEIGHT = 0.05


@dataclass
class Horizon:
    """It watches for two signs that the undiscounted return needs a longer horizon than the schedule's.

    Episodes may end far beyond it, as when a robot that has learned to run falls. And learning may raise the rewards
    of an episode's first horizon and not the later ones: the policy is spending what it starts with.

    Attributes:
        ending_age: the running mean length of the episodes that terminate.
        first_window: the first openings' mean reward, that mean's variance, and the mean reward of later steps.
        is_long: whether the second sign has been seen.
        short_lambda: what stands for `gae_lambda` until then, where the state changes quickly.
    """

    ending_age: float = 0.0
    first_window: list[float] = field(default_factory=list)
    is_long: bool = False
    is_watching: bool = True
    short_lambda: float | None = None

    def __post_init__(self) -> None:
        self._in_a_row = self._ended = self._late_count = 0
        self._late_sum, self._openings = 0.0, list[float]()
        self.forget()

    def forget(self) -> None:
        """All worlds start an episode."""
        self._ages, self._sums = np.zeros(1, int), np.zeros(1)

    def settings(self, recipe: Recipe, progress: float) -> Recipe:
        """The recipe with the `gamma`, `gae_lambda` and `noise_correlation` that hold now."""
        now = {"gamma": recipe.discount(progress), "noise_correlation": recipe.noise_correlation or 0}
        if recipe.gradient == "pathwise":  # whose critic has its own rule
            return recipe.model_copy(update=now)
        if recipe.adapt_horizon and self.is_long:
            now["gae_lambda"] = recipe.gae_lambda or 0
            return recipe.model_copy(update={name: own and max(own, _LONG[name]) for name, own in now.items()})
        now["noise_correlation"] = recipe.annealed(now["noise_correlation"], progress)
        if recipe.adapt_horizon and self.short_lambda is not None:
            now["gae_lambda"] = self.short_lambda
        if recipe.adapt_horizon:  # endings count late in a run: a robot that fears them from the start stands still
            now["gamma"] = max(now["gamma"], min(1 - 1 / max(progress**2 * self.ending_age / 2, 1), LONG_GAMMA))
        return recipe.model_copy(update=now)

    def watch(self, rollout: Rollout, gamma: float) -> bool:
        """Whether this is the rollout that makes it `is_long`. `gamma` is the run's first."""
        for _, _, info in rollout.endings:
            if "episode" in info and not info.get("TimeLimit.truncated"):
                self.ending_age += _ENDING_WEIGHT * (int(info["episode"]["l"]) - self.ending_age)
        if not self.is_watching or gamma >= LONG_GAMMA:
            return False
        span = round(1 / (1 - gamma))
        self._sort_by_age(rollout, span)
        if len(self._openings) >= _OPENINGS and self._late_count >= _OPENINGS * span:
            self._judge()
            self._late_sum, self._late_count, self._openings = 0.0, 0, []
        elif not self.first_window and self._ended >= _SHORT_EPISODES:
            self.is_watching = False
        return self.is_long

    def _sort_by_age(self, rollout: Rollout, span: int) -> None:
        counted = np.ones_like(rollout.dones) if rollout.idle is None else ~rollout.idle
        for rewards, dones, counts in zip(rollout.rewards, rollout.dones, counted, strict=True):
            ages, sums = self._ages + counts, self._sums + rewards
            self._openings += (sums[ages == span] / span).tolist()
            late = rewards[ages > _LATE * span]
            self._late_sum, self._late_count = self._late_sum + float(late.sum()), self._late_count + len(late)
            self._ages, self._sums = ages * ~dones, sums * ~dones
        self._ended += int(rollout.dones.sum())

    def _judge(self) -> None:
        opening, late = float(np.mean(self._openings)), self._late_sum / self._late_count
        variance = float(np.var(self._openings, ddof=1)) / len(self._openings)
        first_opening, first_variance, first_late = self.first_window = self.first_window or [opening, variance, late]
        gain = opening - first_opening
        is_spending = gain > 2 * math.sqrt(variance + first_variance) and late - first_late < _CARRIED_OVER * gain
        self._in_a_row = self._in_a_row + 1 if is_spending else 0
        if self._in_a_row >= _WINDOWS:
            self.is_long, self.is_watching = True, False
