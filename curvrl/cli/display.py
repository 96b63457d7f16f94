"""Terminal output for the commands.

Results go to standard output and everything else to standard error. Text is never interpreted as rich markup.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from curvrl.common.processes import diverted
from curvrl.common.tables import format_cell


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> Table:
    rich_table = Table(caption=Text(caption) if caption else None, box=None, pad_edge=False)
    for name in header:
        rich_table.add_column(Text(name), overflow="fold")
    for row in rows:
        rich_table.add_row(*(Text(format_cell(cell)) for cell in row))
    return rich_table


def wide_console() -> Console:
    """Return a console on standard output that is wide enough not to wrap rows when it is a file or a pipe."""
    return Console(width=None if sys.stdout.isatty() else 240)


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send what an environment or a library prints, from Python or from C, to standard error."""
    with diverted(1, to=2), redirect_stdout(sys.stderr):
        yield
