"""Each method's mean curve with its band, as a plot and as a TensorBoard run."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter

from curvrl.common.events import OWN_EVENT_FILE, EventWriter
from curvrl.common.files import file_name
from curvrl.common.plots import COLOURS, literal, panels
from curvrl.runs.compare.curves import Curve
from curvrl.runs.compare.statistics import mean_band

MEAN_CURVES = "mean-curves"
_LINE_STYLES = ("-", "--", ":")
_POINTS = 300

#: The curves of each method in each environment.
Groups = Mapping[str, Mapping[str, Sequence[Curve]]]


def plot_curves(groups: Groups, axis: str, y_label: str, path: Path) -> None:
    """Plot a panel for each environment. A method has the same colour in every panel."""
    method_names = sorted({name for methods in groups.values() for name in methods})
    method_indices = {method: index for index, method in enumerate(method_names)}
    columns = min(len(groups), 2 if len(groups) == 4 else 3)
    with panels(path, -(-len(groups) // columns), columns, (6, 4)) as axes:
        for panel, (env, methods) in zip(axes, sorted(groups.items()), strict=False):
            for method, curves in sorted(methods.items()):
                style_index, colour_index = divmod(method_indices[method], len(COLOURS))
                points, mean, low, high = _band(curves, axis)
                label = literal(f"{method} (n={len(curves)})")
                marker = "o" if len(points) == 1 else None
                panel.plot(
                    points,
                    mean,
                    _LINE_STYLES[style_index % len(_LINE_STYLES)],
                    color=COLOURS[colour_index],
                    label=label,
                    marker=marker,
                )
                panel.fill_between(points, low, high, color=COLOURS[colour_index], alpha=0.15, linewidth=0)
            # With few seeds a band can be so wide that it would flatten the curves.
            all_values = np.concatenate([curve.values for curves in methods.values() for curve in curves])
            margin = 0.05 * (np.ptp(all_values) or 1)
            panel.set_ylim(all_values.min() - margin, all_values.max() + margin)
            panel.set(title=literal(env), xlabel=axis, ylabel=literal(y_label))
            panel.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
            if len(methods) <= len(COLOURS) * len(_LINE_STYLES):  # beyond that, two methods would look alike
                panel.legend().set_in_layout(False)
        for panel in axes[len(groups) :]:
            panel.remove()


def write_means(groups: Groups, tag: str, folder: Path) -> None:
    """Write each method's mean curve as a TensorBoard run, replacing an earlier comparison's and nothing else."""
    for path in [path for path in folder.glob("*/*/*") if is_mean_curve(path)]:
        path.unlink()
        with suppress(OSError):  # the folders stay if they hold other files
            path.parent.rmdir()
            path.parent.parent.rmdir()
    used_names = set()
    for env, methods in groups.items():
        for method, curves in methods.items():
            points = list(zip(*_band(curves, "steps"), strict=True))
            run_folder = folder / file_name(env) / file_name(method)[:120]
            while str(run_folder).lower() in used_names:
                run_folder = run_folder.with_name(f"{run_folder.name}+")
            used_names.add(str(run_folder).lower())
            if points:
                with closing(EventWriter(run_folder)) as events:
                    for step, mean, low, high in points:
                        events.add(int(step), {tag: mean, f"{tag}_low": low, f"{tag}_high": high})


def is_mean_curve(path: Path) -> bool:
    """Return whether `path` is an event file that `write_means` wrote."""
    is_in_place = path.parts[-4:-3] == (MEAN_CURVES,) and OWN_EVENT_FILE.fullmatch(path.name)
    return bool(is_in_place) and b"_high" in path.read_bytes()


def _band(curves: Sequence[Curve], axis: str) -> tuple[np.ndarray, ...]:
    """Return points on `axis` over the range that all seeds cover, with the mean and its band. Each is (points,)."""
    first = max(getattr(curve, axis)[0] for curve in curves)
    last = min(getattr(curve, axis)[-1] for curve in curves)
    points = np.unique(np.linspace(first, last, _POINTS if first <= last else 0))
    points = np.unique(points.round()) if axis == "steps" else points
    return points, *mean_band(np.array([curve.at(points, axis) for curve in curves]))
