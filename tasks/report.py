"""The types that all tasks share: base settings, the progress callback and the report."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from curvrl.common.events import EventWriter
from curvrl.common.files import file_name
from curvrl.common.settings import Settings

#: A callback `progress(done, total)`.
Progress = Callable[[int, int], None]


class TaskSettings(Settings):
    seed: int = Field(0, ge=0, lt=2**32)
    """The same seed repeats the result."""


@dataclass(frozen=True)
class Report:
    """The result of a task: a table, and notes to print below it.

    --json prints `summary`, or the table's rows if `summary` is empty.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    summary: dict[str, Any] = field(default_factory=dict)


def log_series(folder: Path, run: str, steps: Sequence[int], series: dict[str, Sequence[float]]) -> None:
    """Write whole curves as one TensorBoard run."""
    with closing(EventWriter(folder / file_name(run))) as events:
        for step, *values in zip(steps, *series.values(), strict=True):
            events.add(step, dict(zip(series, values, strict=True)))
