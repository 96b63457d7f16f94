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
_LINES = ("-", "--", ":")
_POINTS = 300

#: The curves of each method in each environment.
Groups = Mapping[str, Mapping[str, Sequence[Curve]]]


def plot_curves(groups: Groups, axis: str, quantity: str, path: Path) -> None:
    """A panel for each environment, in which a method keeps its colour."""
    places = {method: place for place, method in enumerate(sorted({name for own in groups.values() for name in own}))}
    columns = min(len(groups), 2 if len(groups) == 4 else 3)
    with panels(path, -(-len(groups) // columns), columns, (6, 4)) as axes:
        for panel, (env, own) in zip(axes, sorted(groups.items()), strict=False):
            for method, curves in sorted(own.items()):
                lap, place = divmod(places[method], len(COLOURS))
                points, mean, low, high = _band(curves, axis)
                label = literal(f"{method} (n={len(curves)})")
                marker = "o" if len(points) == 1 else None
                panel.plot(points, mean, _LINES[lap % len(_LINES)], color=COLOURS[place], label=label, marker=marker)
                panel.fill_between(points, low, high, color=COLOURS[place], alpha=0.15, linewidth=0)
            # With few seeds a band can be so wide that it would flatten the curves.
            seen = np.concatenate([curve.values for curves in own.values() for curve in curves])
            margin = 0.05 * (np.ptp(seen) or 1)
            panel.set_ylim(seen.min() - margin, seen.max() + margin)
            panel.set(title=literal(env), xlabel=axis, ylabel=literal(quantity))
            panel.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
            if len(own) <= len(COLOURS) * len(_LINES):  # beyond that, two methods would look alike
                panel.legend().set_in_layout(False)
        for panel in axes[len(groups) :]:
            panel.remove()


def write_means(groups: Groups, tag: str, folder: Path) -> None:
    """Replace an earlier comparison's curves, and leave anything else in the folder."""
    for path in [path for path in folder.glob("*/*/*") if is_mean_curve(path)]:
        path.unlink()
        with suppress(OSError):  # they hold other files
            path.parent.rmdir()
            path.parent.parent.rmdir()
    taken = set()
    for env, methods in groups.items():
        for method, curves in methods.items():
            points = list(zip(*_band(curves, "steps"), strict=True))
            own = folder / file_name(env) / file_name(method)[:120]
            while str(own).lower() in taken:
                own = own.with_name(f"{own.name}+")
            taken.add(str(own).lower())
            if points:
                with closing(EventWriter(own)) as events:
                    for step, mean, low, high in points:
                        events.add(int(step), {tag: mean, f"{tag}_low": low, f"{tag}_high": high})


def is_mean_curve(path: Path) -> bool:
    is_in_place = path.parts[-4:-3] == (MEAN_CURVES,) and OWN_EVENT_FILE.fullmatch(path.name)
    return bool(is_in_place) and b"_high" in path.read_bytes()


def _band(curves: Sequence[Curve], axis: str) -> tuple[np.ndarray, ...]:
    """Over the range that all the seeds cover."""
    first = max(getattr(curve, axis)[0] for curve in curves)
    last = min(getattr(curve, axis)[-1] for curve in curves)
    points = np.unique(np.linspace(first, last, _POINTS if first <= last else 0))
    points = np.unique(points.round()) if axis == "steps" else points
    return points, *mean_band(np.array([curve.at(points, axis) for curve in curves]))
