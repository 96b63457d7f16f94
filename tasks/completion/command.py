"""From the user's file to the completed one."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from curvrl.errors import require
from curvrl.plots import panels
from curvrl.tables import write_csv
from curvrl.tasks.completion.fit import Completion, complete
from curvrl.tasks.completion.long import LongTable, is_long
from curvrl.tasks.completion.sheet import read_sheet
from curvrl.tasks.completion.wide import WideTable
from curvrl.tasks.report import Progress, Report, TaskSettings, log_series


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
    layout: Literal["wide", "long"] | None = None
    """By default it is worked out, as are the next three."""
    header: bool | None = None
    """Whether the first row holds names."""
    labels: bool | None = None
    """Whether the first column of a wide table holds names."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark."""
    cells: Path | None = None
    """For a long table, a file with the row and column of each cell to predict. By default, its own."""


def complete_file(settings: Complete, folder: Path, progress: Progress) -> Report:
    out = settings.out
    inputs = [path.resolve() for path in (settings.file, settings.cells) if path]
    require(out.resolve() not in inputs, f"{out} is an input, and is never overwritten. Choose another --out.")
    require(not out.is_dir(), f"{out} is a folder. Give --out the name of a file.")
    sheet = read_sheet(settings.file)
    table: LongTable | WideTable
    if settings.layout == "long" or (settings.layout is None and is_long(sheet)):
        asked = read_sheet(settings.cells) if settings.cells else None
        table = LongTable(sheet, settings.header, settings.decimal, asked)
    else:
        require(settings.cells is None, "--cells is for a long table. A wide one gets all its empty cells filled.")
        table = WideTable(sheet, settings.header, settings.labels, settings.decimal)

    completion = complete(table.matrix, settings.rank, holdout=settings.holdout, seed=settings.seed, progress=progress)
    write_csv(out, table.completed_rows(completion))
    _record_search(completion, folder)
    summary = {
        "rows": table.matrix.shape[0],
        "columns": table.matrix.shape[1],
        "ridge": completion.ridge,
        "holdout_rmse": completion.holdout_rmse,
        "mean_rmse": completion.mean_rmse,
    }
    notes = [*sheet.notes, f"{settings.file} was read as {table.description}. The completed table is {out}."]
    return Report(list(summary), [list(summary.values())], notes, summary)


def _record_search(completion: Completion, folder: Path) -> None:
    ridges, errors = zip(*completion.search, strict=True)
    log_series(folder, "ridge-search", range(len(ridges)), {"train/ridge": ridges, "validation/rmse": errors})
    with panels(folder / "ridge.png") as (panel,):
        panel.semilogx(ridges, errors, marker="o")
        panel.axvline(completion.ridge, color="grey")
        panel.set(xlabel="ridge", ylabel="validation RMSE, standardised")
