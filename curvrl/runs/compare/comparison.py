"""The `compare` command's work: it reads runs and writes a table, plots and TensorBoard runs of the mean curves."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from curvrl.common.files import atomic_write
from curvrl.common.settings import Settings
from curvrl.common.tables import escape_markdown, format_cell, markdown, write_csv
from curvrl.errors import require
from curvrl.runs.compare.curves import RETURN_TAG, Curve
from curvrl.runs.compare.grouping import find_baseline, read_runs
from curvrl.runs.compare.mean_curves import MEAN_CURVES, plot_curves, write_means
from curvrl.runs.compare.naming import UNNAMED, Run
from curvrl.runs.compare.scores import (
    ENOUGH_SEEDS,
    Row,
    add_threshold,
    choose_baseline,
    overall_rows,
    score_rows,
    with_interval,
)

HEADER = ("environment", "method", "seeds", "final", "IQM (95%)", "steps to threshold", "P(improvement)", "verdict")
RUNS_HEADER = ("environment", "method", "seed", "last step", "folder")
_COLUMNS = [field.name for field in dataclasses.fields(Row)]


class Comparison(Settings):
    folders: tuple[Path, ...]
    """Folders to search for runs."""
    out: Path
    """The folder for the table, the plots and the mean curves."""
    env: tuple[str, ...] = ()
    """The environment of the runs that name none, or ID=FOLDER for those in a folder, which may have * in it."""
    group: tuple[str, ...] = ()
    """NAME=FOLDER makes the runs there the seeds of one method. Repeat the name for more folders."""
    tag: str = RETURN_TAG
    """What to compare, such as eval/mean_reward or rollout/success_rate."""
    at: PositiveInt | None = None
    """The step of the final scores; shorter runs are left out. By default, the last that all runs reached."""
    threshold: float | None = None
    """The score to time. By default, the weakest method's final one."""
    baseline: str | None = None
    """The method that the others are held against. By default, the one with cg."""


def compare(request: Comparison) -> tuple[list[Row], list[Run], list[str]]:
    """Write the comparison, and return its rows, the runs behind them and its notes."""
    out = request.out
    _require_safe_to_overwrite(out)
    notes: list[str] = []
    runs = read_runs(request.folders, request.tag, request.env, request.group, notes)
    baseline = None if request.baseline is None else find_baseline(runs, request.baseline, notes)
    groups: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        groups[run.env][run.method].append(run.curve)

    rows = []
    final_scores = {}
    for env, methods in sorted(groups.items()):
        steps = _keep_comparable(env, methods, request.at, notes)
        final_scores[env] = {
            method: np.array([curve.at(steps) for curve in curves]) for method, curves in methods.items()
        }
        scores = {method: [final_scores[env][method]] for method in sorted(methods)}
        env_baseline = None if env == UNNAMED else choose_baseline(list(methods), baseline)
        env_rows = score_rows(env, steps, scores, env_baseline)
        note = f"{env}: final scores are at step {steps:,}"
        if env_baseline is not None or request.threshold is not None:
            threshold = min(row.final_return for row in env_rows) if request.threshold is None else request.threshold
            for row in env_rows:
                add_threshold(row, methods[row.method], threshold)
            note += f", and the threshold is {format_cell(threshold)}"
        if env_baseline is None:
            note += ". These runs may be of different environments, so they are not ranked. Name theirs with --env ID"
        elif baseline not in (None, env_baseline):
            note += f". It has no {baseline}, so its baseline is {env_baseline}"
        notes.append(f"{note}.")
        rows += env_rows
    named_env_scores = {env: by_method for env, by_method in final_scores.items() if env != UNNAMED}
    rows += overall_rows(named_env_scores, baseline)
    if any(row.seeds < ENOUGH_SEEDS for row in rows):
        notes.append(f"Too few seeds to tell methods apart: each needs at least {ENOUGH_SEEDS}.")
    used_curve_ids = {id(curve) for methods in groups.values() for curves in methods.values() for curve in curves}
    runs = [run for run in runs if id(run.curve) in used_curve_ids]

    write_csv(out / "table.csv", [_COLUMNS, *map(dataclasses.astuple, rows)])
    parts = [markdown(HEADER, map(readable, rows)), *(f"{escape_markdown(note)}\n" for note in notes)]
    with atomic_write(out / "table.md") as file:
        file.write("\n".join([*parts, markdown(RUNS_HEADER, map(origin, runs))]).encode(errors="replace"))
    for axis in ("steps", "seconds"):
        plot_curves(groups, axis, request.tag, out / f"{axis}.png")
    write_means(groups, request.tag, out / MEAN_CURVES)
    return rows, runs, notes


def readable(row: Row) -> list[object]:
    """Format a row as the cells under `HEADER`."""
    never = "" if row.threshold is None else "not reached"
    return [
        *(row.environment, row.method, row.seeds, row.final_return),
        with_interval(row.iqm, row.iqm_low, row.iqm_high),
        never if row.steps_to_threshold is None else f"{row.steps_to_threshold:,}",
        with_interval(row.p_improvement, row.p_low, row.p_high),
        row.verdict,
    ]


def origin(run: Run) -> list[object]:
    """Format a run as the cells under `RUNS_HEADER`."""
    folder = run.curve.folder
    shown_path = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    return [run.env, run.method, run.seed, f"{run.curve.steps[-1]:,.0f}", shown_path]


def _require_safe_to_overwrite(out: Path) -> None:
    """Refuse to overwrite any file in `out` that is not from an earlier comparison.

    Its tables are recognised by their headers, and its plots by a recognised table.csv beside them.
    """
    require(not out.is_file(), f"{out} is a file. Choose another --out.")

    def starts_with(name: str, header: Sequence[str], separator: str) -> bool:
        if not (out / name).is_file():
            return False
        with (out / name).open("rb") as file:
            return separator.join(header).encode() in file.readline(1000)

    has_report = starts_with("table.csv", _COLUMNS, ",")
    is_from_comparison = dict.fromkeys(("table.csv", "steps.png", "seconds.png"), has_report)
    is_from_comparison["table.md"] = starts_with("table.md", HEADER, " | ")
    for name, may_overwrite in is_from_comparison.items():
        is_free = may_overwrite or not os.path.lexists(out / name)
        require(is_free, f"{out / name} is not from a comparison, and is never overwritten. Choose another --out.")


def _keep_comparable(env: str, methods: dict[str, list[Curve]], at: int | None, notes: list[str]) -> int:
    """Choose the step of the final scores, and drop the runs that have no value there."""
    all_curves = [curve for curves in methods.values() for curve in curves]
    shortest = min(all_curves, key=lambda curve: curve.steps[-1])
    steps = at or int(shortest.steps[-1])
    if at is None and steps < 0.9 * max(curve.steps[-1] for curve in all_curves):
        notes.append(f"{shortest.folder} ends early, at step {steps:,}. Use --at to compare later, without it.")
    for method, curves in list(methods.items()):
        methods[method] = [curve for curve in curves if np.isfinite(curve.at(steps))]
        lacking = [curve.folder for curve in curves if np.isnan(curve.at(steps))]
        notes += [f"{folder} has no value at step {steps:,}, and is left out." for folder in lacking]
        if not methods[method]:
            del methods[method]
    require(methods, f"No run of {env} has a value at step {steps:,}. Choose another --at.")
    return steps
