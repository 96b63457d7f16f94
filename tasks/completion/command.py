"""The `curvrl task complete` command: read a table, fit it, and write the completed table."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt

from curvrl.common.plots import panels
from curvrl.common.tables import write_csv
from curvrl.errors import require
from curvrl.tasks.completion.fit import Completion, UnknownUnits, fit_cells, unseen_lines
from curvrl.tasks.completion.long import LongTable
from curvrl.tasks.completion.observed import observed_cells
from curvrl.tasks.completion.roles import is_long
from curvrl.tasks.completion.sheet import Sheet, read_sheet
from curvrl.tasks.completion.values import checked_bounds, suspected_code
from curvrl.tasks.completion.wide import WideTable
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series

MAX_PARAMETERS = 5_000_000
_PLOT_FILE = "ridge.png"
_EVENTS_FOLDER = "ridge-search"
_MAX_NAMED = 3  # the most rows or columns without observations that a note lists
_Text = Annotated[str, BeforeValidator(str)]


class Complete(TaskSettings):
    """Fill in the empty cells of a matrix."""

    file: Path
    """A table with empty cells, or lines of row, column and value."""
    out: Path
    """The completed table, as CSV, or with tabs if its name ends in .tsv."""
    rank: PositiveInt = 5
    """The number of factors, beside the row and column offsets."""
    holdout: float = Field(0.1, ge=0, le=0.5)
    """The share of cells on which the error is measured."""
    missing: tuple[_Text, ...] | None = None
    """Codes that mark an empty cell, such as 99 or -999."""
    bounds: tuple[_Text, ...] | None = None
    """LOW HIGH, between which predictions stay; none leaves a side open. By default, ratings stay in their range."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark. By default UTF-8, or Windows-1252 if that fails."""
    layout: Literal["wide", "long"] | None = None
    """wide is a matrix, and long has one cell per line. By default it is detected, as are the next four."""
    header: bool | None = None
    """Whether the first row holds names."""
    labels: bool | None = None
    """Whether the first column of a wide table holds names."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark."""
    columns: tuple[_Text, ...] | None = None
    """ROW COLUMN VALUE: the columns of a long table, by name or by number from 1."""
    keep: tuple[_Text, ...] | None = None
    """More columns of a wide table that hold no quantity and stay as they are, by name or by number from 1."""
    cells: Path | None = None
    """For a long table, a file with the row and column of each cell to predict. By default, its own."""


def complete_file(settings: Complete, folder: Path, progress: Progress) -> Report:
    """Complete `settings.file` into `settings.out`, and log the ridge search to `folder`."""
    _check_output_path(settings, folder)
    bounds = None
    if settings.bounds:
        sides: Any = [None if side.lower() in ("none", "null") else side for side in settings.bounds]
        bounds = checked_bounds(sides)
    sheet = read_sheet(settings.file, settings.encoding, settings.missing or ())
    table: LongTable | WideTable
    if settings.layout == "long" or (settings.layout is None and _is_long(settings, sheet)):
        require(settings.labels is None, "--labels is for a wide table. A long one's labels are in its --columns.")
        asked = read_sheet(settings.cells, settings.encoding) if settings.cells else None
        table = LongTable(sheet, settings.header, settings.decimal, asked, settings.columns)
    else:
        require(
            settings.cells is None and settings.columns is None,
            f"--cells and --columns are for a long table, but {settings.file} is read as wide. Give --layout long.",
        )
        table = WideTable(sheet, settings.header, settings.labels, settings.decimal, settings.keep or ())
        table.require_gaps()
    parameter_count = sum(table.matrix.shape) * (min(settings.rank, *table.matrix.shape) + 1)
    require(
        parameter_count <= MAX_PARAMETERS,
        f"Rows plus columns, times the rank plus 1, are more than the limit of {MAX_PARAMETERS:,}. Lower --rank.",
    )

    observed = observed_cells(table.matrix)
    try:
        completion = fit_cells(observed, settings.rank, settings.holdout, settings.seed, bounds, progress)
    except UnknownUnits as error:
        raise UnknownUnits(error.axis, error.line, table.name(error.axis, error.line)) from None
    write_csv(settings.out, table.completed_rows(completion))
    _record_search(completion, folder)
    summary = {
        "rows": table.matrix.shape[0],
        "columns": table.matrix.shape[1],
        "ridge": completion.ridge,
        "holdout_rmse": completion.holdout_rmse,
        "mean_rmse": completion.mean_rmse,
    }
    notes = [*sheet.notes, f"{settings.file} was read as {table.description}.", *table.notes]
    notes += [*_data_warnings(table, observed, completion, bounds is None), f"The completed table is {settings.out}."]
    return Report(list(summary), [list(summary.values())], notes, summary)


def _is_long(settings: Complete, sheet: Sheet) -> bool:
    """Infer the layout: --columns implies long, --labels or --keep implies wide, and otherwise the cells decide."""
    return settings.columns is not None or (settings.labels is None and settings.keep is None and is_long(sheet))


def _check_output_path(settings: Complete, folder: Path) -> None:
    """Refuse an --out that is unwritable, an input or one of the logs, before a fit that may take minutes."""
    out = settings.out
    target = settings.out.resolve()
    is_input = out.exists() and any(
        path and path.exists() and out.samefile(path) for path in (settings.file, settings.cells)
    )
    require(not is_input, f"{out} is an input, and is never overwritten. Choose another --out.")
    require(out.is_file() or not out.exists(), f"{out} is a folder or a device. Give --out the name of a file.")
    logs = folder.resolve()
    is_log = target.parent == logs and target.name.lower() in (_PLOT_FILE, _EVENTS_FOLDER)
    require(not (is_log or logs.is_relative_to(target)), f"The logs need {out}. Choose another --out or --log-dir.")
    parent = next(parent for parent in target.parents if parent.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"Cannot write {out} in {parent}. Choose another --out.")


def _data_warnings(
    table: LongTable | WideTable, observed: Any, completion: Completion, has_default_bounds: bool
) -> list[str]:
    """Return notes on inferred or violated bounds, suspected missing-value codes, and empty rows and columns."""
    notes = []
    low, high = completion.bounds
    if has_default_bounds and np.isfinite(low):
        notes.append(f"The values look like ratings, so predictions stay from {low:g} to {high:g}. See --bounds.")
    if outside_count := int(((observed.data < low) | (observed.data > high)).sum()):
        notes.append(
            f"{outside_count:,} of the observed values lie outside --bounds, and stay as they are. See --missing."
        )
    if code := suspected_code(observed.data):
        notes.append(f"{code} lies far from the other values. If it marks gaps, give --missing {code}.")
    for axis, (kind, indices) in enumerate(zip(("row", "column"), unseen_lines(observed), strict=True)):
        if len(indices):
            listing = "; ".join(table.name(axis, index) for index in indices[:_MAX_NAMED])
            if len(indices) > _MAX_NAMED:
                listing += "; ..."
            plural = "s" if len(indices) > 1 else ""
            notes.append(
                f"{len(indices):,} unseen {kind}{plural}, with no observed value: {listing}. "
                f"Predictions there come from the offsets, as for the average {kind}."
            )
    return notes


def _record_search(completion: Completion, folder: Path) -> None:
    """Log and plot the validation error of each ridge that was tried."""
    ridges, errors = zip(*completion.search, strict=True)
    log_series(folder, _EVENTS_FOLDER, range(len(ridges)), {"train/ridge": ridges, "validation/rmse": errors})
    with panels(folder / _PLOT_FILE) as (panel,):
        panel.semilogx(ridges, errors, marker="o")
        panel.axvline(completion.ridge, color="grey")
        panel.set(xlabel="ridge", ylabel="validation RMSE, standardised")
