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
    """`scores` has, for each method, an array of seeds for each of the same environments. No baseline, no ranking."""
    rows = []
    for method, own in scores.items():
        seeds = min(map(len, own))
        mean = float(np.mean([part.mean() for part in own]))
        row = Row(environment, method, seeds, steps, mean, float(interquartile_mean(*own)))
        if seeds > 1:
            row.iqm_low, row.iqm_high = bootstrap_interval(interquartile_mean, own)
        if baseline is None:
            row.verdict = _TOO_FEW if seeds < ENOUGH_SEEDS else "not ranked"
        elif method != baseline:
            strata = [*own, *scores[baseline]]
            row.baseline, row.p_improvement = baseline, float(probability_of_improvement(*strata))
            row.verdict = _TOO_FEW
            if min(map(len, strata)) >= ENOUGH_SEEDS:
                row.p_low, row.p_high = bootstrap_interval(probability_of_improvement, strata)
                row.verdict = "better" if row.p_low > 0.5 else "worse" if row.p_high < 0.5 else "no clear difference"
        rows.append(row)
    return rows


def overall_rows(finals: Mapping[str, Mapping[str, np.ndarray]], baseline: str | None) -> list[Row]:
    """The methods that ran in every environment, each of which is scaled from its worst run to its best."""
    shared = [method for method in next(iter(finals.values()), ()) if all(method in own for own in finals.values())]
    if len(finals) < 2 or not shared:
        return []
    scaled: dict[str, list[np.ndarray]] = {method: [] for method in shared}
    for own in finals.values():
        everything = np.concatenate(list(own.values()))
        for method in shared:
            scaled[method].append((own[method] - everything.min()) / (np.ptp(everything) or 1))
    return score_rows(ALL_ENVIRONMENTS, None, scaled, choose_baseline(shared, baseline))


def choose_baseline(methods: Sequence[str], wanted: str | None) -> str:
    """The wanted method, or else the first with plain CG, or else the first."""
    if wanted is not None and wanted in methods:
        return wanted
    return min(methods, key=lambda method: ("cg" not in method.split(), method))


def add_threshold(row: Row, curves: Sequence[Curve], threshold: float) -> None:
    """Note where the mean of the seeds' curves first reaches `threshold`."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    # If each seed has steps of its own, reading every curve at all of them would cost the square of the seeds.
    stride = max(len(steps) // (4 * max(len(curve.steps) for curve in curves)), 1)
    steps = np.union1d(steps[::stride], [row.steps or 0])
    reached = steps[np.mean([curve.at(steps) for curve in curves], axis=0) >= threshold - 1e-9 * abs(threshold)]
    row.threshold = threshold
    if len(reached):
        row.steps_to_threshold = int(reached[0])
        row.seconds_to_threshold = float(np.mean([np.interp(reached[0], own.steps, own.seconds) for own in curves]))


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    return format_cell(value) + ("" if low is None else f" ({format_cell(low)} to {format_cell(high)})")
