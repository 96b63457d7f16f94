"""Figures that need no display and change none of matplotlib's global settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from curvrl.common.files import atomic_write

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE: Any = {
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":", "-."]) * cycler(color=COLOURS),
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.fontsize": "small",
}


@contextmanager
def panels(path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (5, 3.6)) -> Iterator[np.ndarray]:
    """Yield a flat array of `rows * columns` axes, each of `size` inches, and save the figure to `path` on exit."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((size[0] * columns, size[1] * rows), dpi=100, layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False).ravel()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:])


def literal(text: str) -> str:
    """Escape a user's text so that matplotlib neither typesets it as maths nor leaves it out of a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
