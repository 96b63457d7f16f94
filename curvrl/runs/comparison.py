"""From runs to a table, plots and TensorBoard runs of the mean curves."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter
from pydantic import PositiveInt

from curvrl.errors import require, require_choice
from curvrl.events import EventWriter
from curvrl.files import file_name
from curvrl.plots import COLOURS, literal, panels
from curvrl.runs.curves import AGGREGATES, Curve, Groups, read_groups
from curvrl.runs.scores import ENOUGH_SEEDS, Row, add_threshold, choose_baseline, overall_rows, score_rows
from curvrl.runs.statistics import mean_band
from curvrl.settings import Settings
from curvrl.tables import escape_markdown, format_cell, markdown, write_csv

HEADER = ("environment", "method", "seeds", "final", "IQM (95%)", "steps to threshold", "P(improvement)", "verdict")
_POINTS = 300


class Comparison(Settings):
    folders: tuple[Path, ...]
    """Folders to search for runs."""
    out: Path
    """The folder for the table, the plots and the mean curves."""
    tag: str = "rollout/ep_rew_mean"
    """What to compare, such as eval/mean_reward or rollout/success_rate."""
    at: PositiveInt | None = None
    """The step of the final scores; shorter runs are left out. By default, the last that all runs reached."""
    threshold: float | None = None
    """The score to time. By default, the weakest method's final one."""
    baseline: str | None = None
    """The method that the others are held against. By default, the one with cg."""


def compare(request: Comparison) -> tuple[list[Row], list[str]]:
    """Write the comparison, and return its rows and notes."""
    groups, notes = read_groups(request.folders, request.tag)
    if request.baseline is not None:
        require_choice("baseline", request.baseline, sorted({method for own in groups.values() for method in own}))
    rows, finals = [], {}
    for env, methods in sorted(groups.items()):
        steps = _keep_comparable(env, methods, request.at, notes)
        finals[env] = {method: np.array([curve.at(steps) for curve in own]) for method, own in methods.items()}
        scores = {method: [finals[env][method]] for method in sorted(methods)}
        own_rows = score_rows(env, steps, scores, choose_baseline(list(methods), request.baseline))
        threshold = min(row.final_return for row in own_rows) if request.threshold is None else request.threshold
        for row in own_rows:
            add_threshold(row, methods[row.method], threshold)
        notes.append(f"{env}: final scores are at step {steps:,}, and the threshold is {format_cell(threshold)}.")
        rows += own_rows
    rows += overall_rows(finals, request.baseline)
    if any(row.seeds < ENOUGH_SEEDS for row in rows):
        notes.append(f"Too few seeds to tell methods apart: each needs at least {ENOUGH_SEEDS}.")

    out = request.out
    write_csv(out / "table.csv", [[field.name for field in dataclasses.fields(Row)], *map(dataclasses.astuple, rows)])
    text = markdown(HEADER, map(readable, rows)) + "".join(f"\n{escape_markdown(note)}\n" for note in notes)
    (out / "table.md").write_text(text, "utf-8")
    for axis in ("steps", "seconds"):
        plot_curves(groups, axis, request.tag, out / f"{axis}.png")
    _write_means(groups, request.tag, out / AGGREGATES)
    return rows, notes


def readable(row: Row) -> list[object]:
    def with_interval(value: float | None, low: float | None, high: float | None) -> str:
        return format_cell(value) + ("" if low is None else f" ({format_cell(low)} to {format_cell(high)})")

    never = "" if row.threshold is None else "not reached"
    return [
        *(row.environment, row.method, row.seeds, row.final_return),
        with_interval(row.iqm, row.iqm_low, row.iqm_high),
        never if row.steps_to_threshold is None else f"{row.steps_to_threshold:,}",
        with_interval(row.p_improvement, row.p_low, row.p_high),
        row.verdict,
    ]


def plot_curves(groups: Mapping[str, Mapping[str, Sequence[Curve]]], axis: str, quantity: str, path: Path) -> None:
    """A panel for each environment, in which a method keeps its colour."""
    methods = sorted({method for own in groups.values() for method in own})
    columns = min(len(groups), 2 if len(groups) == 4 else 3)
    with panels(path, -(-len(groups) // columns), columns, (6, 4)) as axes:
        for panel, (env, own) in zip(axes, sorted(groups.items()), strict=False):
            for method, curves in sorted(own.items()):
                lap, place = divmod(methods.index(method), len(COLOURS))
                points, mean, low, high = _band(curves, axis)
                label = literal(f"{method} (n={len(curves)})")
                marker = "o" if len(points) == 1 else None
                panel.plot(points, mean, ("-", "--", ":")[lap % 3], color=COLOURS[place], label=label, marker=marker)
                panel.fill_between(points, low, high, color=COLOURS[place], alpha=0.15, linewidth=0)
            # With few seeds a band can be so wide that it would flatten the curves.
            seen = np.concatenate([curve.values for curves in own.values() for curve in curves])
            margin = 0.05 * (np.ptp(seen) or 1)
            panel.set_ylim(seen.min() - margin, seen.max() + margin)
            panel.set(title=literal(env), xlabel=axis, ylabel=literal(quantity))
            panel.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
            panel.legend()
        for panel in axes[len(groups) :]:
            panel.remove()


def _keep_comparable(env: str, methods: dict[str, list[Curve]], at: int | None, notes: list[str]) -> int:
    """Choose the step of the final scores, and drop the runs that have no value there."""
    everything = [curve for curves in methods.values() for curve in curves]
    shortest = min(everything, key=lambda curve: curve.steps[-1])
    steps = at or int(shortest.steps[-1])
    if at is None and steps < 0.9 * max(curve.steps[-1] for curve in everything):
        notes.append(f"{shortest.folder} ends early, at step {steps:,}. Use --at to compare later, without it.")
    for method, curves in list(methods.items()):
        methods[method] = [curve for curve in curves if np.isfinite(curve.at(steps))]
        lacking = [curve.folder for curve in curves if np.isnan(curve.at(steps))]
        notes += [f"{folder} has no value at step {steps:,}, and is left out." for folder in lacking]
        if not methods[method]:
            del methods[method]
    require(methods, f"No run of {env} has a value at step {steps:,}. Choose another --at.")
    return steps


def _band(curves: Sequence[Curve], axis: str) -> tuple[np.ndarray, ...]:
    """Over the range that all the seeds cover."""
    first = max(getattr(curve, axis)[0] for curve in curves)
    last = min(getattr(curve, axis)[-1] for curve in curves)
    points = np.unique(np.linspace(first, last, _POINTS if first <= last else 0))
    points = np.unique(points.round()) if axis == "steps" else points
    return points, *mean_band(np.array([curve.at(points, axis) for curve in curves]))


def _write_means(groups: Groups, tag: str, folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    for env, methods in groups.items():
        for method, curves in methods.items():
            with closing(EventWriter(folder / file_name(env) / file_name(method))) as events:
                for step, mean, low, high in zip(*_band(curves, "steps"), strict=True):
                    events.add(int(step), {tag: mean, f"{tag}_low": low, f"{tag}_high": high})
