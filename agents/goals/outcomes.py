"""How the rewards and terminations that the agent really gets, through all wrappers, depend on the goal."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from curvrl.agents.goals.methods import Arguments, GoalMethod

_ROUNDING = 1e-4  # of float32 rewards and goals, relative to the largest reward
_MOST_EXPLAINED = 0.25  # the share of the rewards' variance that the goal may explain beyond `compute_reward`
_QUANTILE_BINS = 16
_PAIRS_PER_ROW = 16
_LEAST_ARRIVALS = 3  # terminations that show that reaching the goal ends an episode


class RewardFit(NamedTuple):
    """`reward = slope * compute_reward + extra`, where `extra` is whatever else the step was paid.

    Attributes:
        goal_variance: that of the first term.
        extras: those of the transitions that it was fitted to. None if they are all the same.
    """

    slope: float
    goal_variance: float
    extras: np.ndarray | None

    @staticmethod
    def of(goal_rewards: np.ndarray, rewards: np.ndarray, usual_slope: float) -> "RewardFit":
        """The slope is the usual one, unless the transitions show one that the extras cannot account for."""
        slope = _median_slope(goal_rewards, rewards, usual_slope)
        lowest, highest = np.quantile(rewards - slope * goal_rewards, [0.05, 0.95])
        if abs(slope - usual_slope) * np.ptp(goal_rewards) <= highest - lowest:
            slope = usual_slope
        extras = rewards - slope * goal_rewards
        extras_vary = np.ptp(extras) > _ROUNDING * np.abs(rewards).max()
        return RewardFit(slope, slope**2 * float(goal_rewards.var()), extras if extras_vary else None)

    def extras_depend_on(self, suspects: np.ndarray, controls: np.ndarray) -> bool:
        """Whether the columns of `suspects` explain much of the extras that the columns of `controls` do not."""
        if self.extras is None:
            return False
        unexplained = _unexplained_variance(self.extras, controls)
        gain = unexplained - _unexplained_variance(self.extras, np.hstack([controls, suspects]))
        return gain > _MOST_EXPLAINED * max(unexplained, self.goal_variance, _ROUNDING * float(self.extras.var()))


def _median_slope(x: np.ndarray, y: np.ndarray, default: float) -> float:
    """The Theil–Sen estimate, over some pairs of rows. Rows are in random order."""
    partners = (np.arange(len(x)) + np.arange(1, _PAIRS_PER_ROW + 1)[:, None]) % len(x)
    run = x[partners] - x
    rise = y[partners] - y
    differs = np.abs(run) > _ROUNDING * np.abs(x).max()
    return float(np.median(rise[differs] / run[differs])) if differs.any() else default


def _unexplained_variance(values: np.ndarray, columns: np.ndarray) -> float:
    """The residual variance of a least-squares fit by a sum of step functions, one of each column."""
    edges = np.quantile(columns, np.arange(1, _QUANTILE_BINS) / _QUANTILE_BINS, axis=0)
    edges = np.vstack([edges, _best_splits(values, columns)])
    steps = (columns[:, None] > edges).reshape(len(values), -1)
    design = np.column_stack([np.ones(len(values)), steps]).astype(float)
    weights, _, rank, _ = np.linalg.lstsq(design, values)
    degrees_of_freedom = len(values) - rank
    if degrees_of_freedom < len(values) / 2:  # too few rows to tell
        return math.nan
    return float(np.square(values - design @ weights).sum() / degrees_of_freedom)


def _best_splits(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each column, the threshold that best parts low `values` from high ones, as in a regression tree."""
    order = np.argsort(columns, axis=0)
    sums_below = np.cumsum((values - values.mean())[order], axis=0)[:-1]
    counts_below = np.arange(1, len(values))[:, None]
    gains = sums_below**2 / (counts_below * (len(values) - counts_below))
    return np.take_along_axis(columns, order, 0)[gains.argmax(0), range(columns.shape[1])]


@dataclass(frozen=True)
class GoalTermination:
    """Whether a step ends its episode because of its goal. Where possible, that is read off `compute_reward`.

    Attributes:
        goes_on_up_to, ends_from: values of `compute_reward`. Between them `method` decides, or else the episode ends.
        method: `compute_terminated`, if it agrees with the real terminations.
    """

    goes_on_up_to: float = math.inf
    ends_from: float = math.inf
    method: GoalMethod | None = None

    @staticmethod
    def from_method(method: GoalMethod, goal_rewards: np.ndarray, ends: np.ndarray) -> "GoalTermination":
        """From the two methods' answers to the same arguments. It spares a method that takes no batches most calls."""
        goes_on_up_to = goal_rewards[~ends].max(initial=-math.inf)
        ends_from = goal_rewards[ends].min(initial=math.inf)
        if method.takes_batches or goes_on_up_to >= ends_from:
            return GoalTermination(-math.inf, math.inf, method)
        return GoalTermination(goes_on_up_to, ends_from, method)

    @staticmethod
    def from_transitions(goal_rewards: np.ndarray, terminated: np.ndarray) -> "GoalTermination":
        """If every real step whose `compute_reward` is above some level has terminated, then any such step does."""
        level = goal_rewards[~terminated].max(initial=-math.inf)
        arrivals = np.count_nonzero(goal_rewards > level)
        return GoalTermination(level) if arrivals >= _LEAST_ARRIVALS else GoalTermination()

    def __call__(self, arguments: Arguments, goal_rewards: np.ndarray) -> np.ndarray:
        ends = goal_rewards > self.goes_on_up_to
        if self.method:
            is_in_doubt = ends & (goal_rewards < self.ends_from)
            ends[is_in_doubt] = self.method(arguments.rows(is_in_doubt)) != 0
        return ends
