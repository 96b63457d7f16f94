"""Tables as CSV and Markdown, escaped so that a user's text is never read as a formula or as markup."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from curvrl.common.files import atomic_write

#: Text that a spreadsheet would run as a formula. Numbers, dashes, phone numbers and @handles are harmless and exempt.
_FORMULA = re.compile(r"\s*(?:=|@(?![\w.]*$)|[+-](?![\d .,()-]*$|[\d.]+[eE][+-]?\d+$))")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write comma-separated values, or tab-separated ones for a .tsv file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in rows)
        text.detach()


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(escape_markdown(format_cell(cell)) for cell in row) for row in itertools.chain([header], rows)]
    lines.insert(1, " | ".join(["---"] * len(header)))
    return "".join(f"| {line} |\n" for line in lines)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]$&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
    return "" if cell is None else str(cell)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
