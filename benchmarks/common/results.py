"""The results: a line of JSON for each measurement, so that a benchmark can go on where it stopped."""

import json
import platform
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curvrl.common.processes import usable_cores
from curvrl.common.tables import markdown

Row = dict[str, Any]
#: The fields that say how a row was measured, and not what.
PROVENANCE = ("commit", "defaults", "processor", "cores")
_PRODUCT_FOLDERS = ("curvrl", "agents", "envs", "tasks")


@dataclass(frozen=True)
class Results:
    """The rows of one file that were measured with `defaults`, and that have the fields in `labels`."""

    path: Path
    defaults: str
    commit: str
    labels: Row

    def rows(self, **key: Any) -> list[Row]:
        """The rows that agree with `key`."""
        # The round trip turns tuples into lists, as they are in the file.
        wanted = json.loads(json.dumps({**self.labels, **key, "defaults": self.defaults}))
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        return [row for row in map(json.loads, lines) if wanted.items() <= row.items()]

    def once(self, measure: Callable[..., Row], /, **key: Any) -> Row:
        """The row for `key`. If there is none yet, it is made from `measure(**key)` and appended to the file."""
        if not self.rows(**key):
            figures = measure(**key)
            provenance = (self.commit, self.defaults, _processor(), usable_cores())
            row = {**self.labels, **key, **figures, **dict(zip(PROVENANCE, provenance, strict=True))}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        return self.rows(**key)[0]


def commit_of(checkout: Path) -> str:
    """The checkout's commit, with "-dirty" if curvrl's code has been edited since. "unknown" without a repository."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, text=True).stdout.strip()

    commit = git("rev-parse", "HEAD")[:7] or "unknown"
    return f"{commit}-dirty" if git("status", "--porcelain", "--", *_PRODUCT_FOLDERS) else commit


def show(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    print(markdown(header, lines))


def show_rows(rows: Sequence[Row]) -> None:
    """Print rows as a table, with a column for each field but those of their provenance."""
    if not rows:
        return
    names = list(dict.fromkeys(name for row in rows for name in row if name not in PROVENANCE))
    show(names, [[row.get(name) for name in names] for row in rows])


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    named = description.exists() and re.search(r"model name\s*: (.*)", description.read_text())
    return named[1] if named else platform.processor()
