"""The table of a comparison: each method's final scores, and whether it beats the baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curvrl.common.tables import format_cell
from curvrl.runs.compare.curves import Curve
from curvrl.runs.compare.statistics import bootstrap_interval, interquartile_mean, probability_of_improvement

#: With three seeds a side, even a clean win of every pair happens by chance one time in ten.
ENOUGH_SEEDS = 4
ALL_ENVIRONMENTS = "all (scaled 0 to 1)"
_TOO_FEW = "too few seeds to tell"


@dataclass
class Row:
    """One method's result in one environment. The fields are the columns of table.csv."""

    environment: str
    method: str
    seeds: int
    steps: int | None
    final_return: float
    iqm: float
    iqm_low: float | None = None
    iqm_high: float | None = None
    threshold: float | None = None
    steps_to_threshold: int | None = None
    seconds_to_threshold: float | None = None
    baseline: str | None = None
    p_improvement: float | None = None
    p_low: float | None = None
    p_high: float | None = None
    verdict: str = "baseline"


def score_rows(
    environment: str, steps: int | None, scores: Mapping[str, list[np.ndarray]], baseline: str | None
) -> list[Row]:
    """Return a row of statistics for each method. Without a baseline, the methods are not ranked.

    `scores` has, for each method, an array of shape (seeds,) for each of the same environments.
    """
    rows = []
    for method, method_scores in scores.items():
        seeds = min(map(len, method_scores))
        mean = float(np.mean([env_scores.mean() for env_scores in method_scores]))
        row = Row(environment, method, seeds, steps, mean, float(interquartile_mean(*method_scores)))
        if seeds > 1:
            row.iqm_low, row.iqm_high = bootstrap_interval(interquartile_mean, method_scores)
        if baseline is None:
            row.verdict = _TOO_FEW if seeds < ENOUGH_SEEDS else "not ranked"
        elif method != baseline:
            strata = [*method_scores, *scores[baseline]]
            row.baseline = baseline
            row.p_improvement = float(probability_of_improvement(*strata))
            row.verdict = _TOO_FEW
            if min(map(len, strata)) >= ENOUGH_SEEDS:
                row.p_low, row.p_high = bootstrap_interval(probability_of_improvement, strata)
                if row.p_low > 0.5:
                    row.verdict = "better"
                elif row.p_high < 0.5:
                    row.verdict = "worse"
                else:
                    row.verdict = "no clear difference"
        rows.append(row)
    return rows


def overall_rows(finals: Mapping[str, Mapping[str, np.ndarray]], baseline: str | None) -> list[Row]:
    """Return rows that aggregate over environments, for the methods that ran in all of them.

    Each environment's scores are scaled from 0 for its worst run to 1 for its best.
    """
    shared_methods = [
        method
        for method in next(iter(finals.values()), ())
        if all(method in by_method for by_method in finals.values())
    ]
    if len(finals) < 2 or not shared_methods:
        return []
    scaled: dict[str, list[np.ndarray]] = {method: [] for method in shared_methods}
    for by_method in finals.values():
        all_scores = np.concatenate(list(by_method.values()))
        for method in shared_methods:
            scaled[method].append((by_method[method] - all_scores.min()) / (np.ptp(all_scores) or 1))
    return score_rows(ALL_ENVIRONMENTS, None, scaled, choose_baseline(shared_methods, baseline))


def choose_baseline(methods: Sequence[str], wanted: str | None) -> str:
    """The wanted method, or else the first with plain CG, or else the first."""
    if wanted is not None and wanted in methods:
        return wanted
    return min(methods, key=lambda method: ("cg" not in method.split(), method))


def add_threshold(row: Row, curves: Sequence[Curve], threshold: float) -> None:
    """Record in `row` the step and the time at which the mean of the seeds' curves first reaches `threshold`."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    # Subsample: if each seed logs at different steps, evaluating every curve at all of them is quadratic in the seeds.
    stride = max(len(steps) // (4 * max(len(curve.steps) for curve in curves)), 1)
    steps = np.union1d(steps[::stride], [row.steps or 0])
    reached = steps[np.mean([curve.at(steps) for curve in curves], axis=0) >= threshold - 1e-9 * abs(threshold)]
    row.threshold = threshold
    if len(reached):
        row.steps_to_threshold = int(reached[0])
        row.seconds_to_threshold = float(
            np.mean([np.interp(reached[0], curve.steps, curve.seconds) for curve in curves])
        )


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    """Format a value as `value (low to high)`, or alone if it has no interval."""
    return format_cell(value) + ("" if low is None else f" ({format_cell(low)} to {format_cell(high)})")
