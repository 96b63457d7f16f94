"""Statistics for a few seeds on a few environments, after Agarwal et al. (2021).

A sample is a list with one array for each environment, whose last axis is the seeds.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

RESAMPLES = 2000


def interquartile_mean(*scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all the runs."""
    return stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def probability_of_improvement(*scores: np.ndarray) -> np.ndarray:
    """The chance that a run of one method beats a run of another, in a random environment. Ties count half.

    `scores` are the first method's in each environment, and then the second's.
    """
    half = len(scores) // 2
    chances = []
    # The Mann-Whitney U statistic, from ranks: comparing every pair would take quadratic time.
    for first, second in zip(scores[:half], scores[half:], strict=True):
        count = first.shape[-1]
        ranks = stats.rankdata(np.concatenate([first, second], axis=-1), axis=-1)[..., :count]
        chances.append((ranks.sum(axis=-1) - count * (count + 1) / 2) / (count * second.shape[-1]))
    return np.mean(chances, axis=0)


def bootstrap_interval(statistic: Callable[..., np.ndarray], strata: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval, resampling the seeds of each stratum separately."""
    rng = np.random.default_rng(0)
    resamples = [rng.choice(scores, (RESAMPLES, len(scores))) for scores in strata]
    low, high = np.percentile(statistic(*resamples), (2.5, 97.5))
    return float(low), float(high)


def mean_band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of `curves` (seeds, points) over seeds, and the ends of its 95% Student's t interval.

    With one seed the interval has no width.
    """
    mean = curves.mean(axis=0)
    seeds = len(curves)
    margin = stats.t.ppf(0.975, seeds - 1) * stats.sem(curves, axis=0) if seeds > 1 else 0.0
    return mean, mean - margin, mean + margin
