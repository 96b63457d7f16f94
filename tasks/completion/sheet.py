"""A text file as a rectangle of cells that remember their lines."""

import csv
import io
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from curvrl.errors import UserError, require
from curvrl.files import read_text
from curvrl.tasks.completion.numbers import Decimal, is_gap, is_word, plain_number, rough_value

MAX_BYTES = 200_000_000
MAX_CELLS = 50_000_000
_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 100
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """`cells` has no titles and no blank rows. `notes` tell the user what was skipped."""

    path: Path
    cells: np.ndarray
    lines: np.ndarray
    separator: str
    notes: list[str]

    def place(self, row: int | np.integer, column: int | None = None) -> str:
        return f"{self.path}, line {self.lines[row]}" + ("" if column is None else f", column {column + 1}")

    def numbers(self, first_row: int, columns: Sequence[int], decimal: Decimal | None) -> tuple[np.ndarray, np.ndarray]:
        """These columns as values with NaN in the gaps, and as plain text that keeps every digit."""
        block = self.cells[first_row:, columns]
        codes, distinct = pd.factorize(block.ravel())

        def first_place(code: int) -> str:
            row, column = divmod(int(np.argmax(codes == code)), len(columns))
            return f"{self.place(first_row + row, columns[column])}: {distinct[code][:40]!r}"

        def read_as(convention: Decimal) -> list[str | None]:
            return ["" if is_gap(cell) else plain_number(cell, convention) for cell in distinct]

        texts = read_as(decimal or "point")
        if decimal is None and (self.separator == ";" or any("," in cell for cell in distinct)):
            with_commas = read_as("comma")
            if None not in texts + with_commas and texts != with_commas:
                unclear = first_place(next(code for code, text in enumerate(texts) if text != with_commas[code]))
                raise UserError(f"{unclear} has a decimal or a thousands mark. Give --decimal point or comma.")
            texts = min(texts, with_commas, key=lambda reading: reading.count(None))
        if None in texts:
            code = texts.index(None)
            cause = "is not a number" if is_word(distinct[code]) else "does not use the file's decimal mark"
            raise UserError(f"{first_place(code)} {cause}. Correct it, or leave the cell empty.")
        values = np.array([float(text or "nan") for text in texts])
        return values[codes].reshape(block.shape), np.array(texts, object)[codes].reshape(block.shape)


def read_sheet(path: Path) -> Sheet:
    text = read_text(path, MAX_BYTES)
    try:
        separator = _find_separator(text)
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as a table: {error}. Is a quote left open?") from None
    require(rows, f"{path} is empty.")
    width = max(statistics.multimode(len(cells) for _, cells in rows[len(rows) // 2 :]))
    titles = _count_titles([cells for _, cells in rows[:_SAMPLE_ROWS]])
    notes = [f"Line {line} is taken for a title, and left out." for line, _ in rows[:titles]]
    rows = rows[titles:]
    require(rows and width > 1, f"{path} holds no table. Separate its columns by commas, semicolons or tabs.")

    first = rows[0][1]
    if len(first) == width - 1 and all(map(is_word, first)) and all(len(cells) == width for _, cells in rows[1:]):
        first.insert(0, "")  # R writes no name above the labels
    width = max(width, _used_length(first))
    require(len(rows) * width <= MAX_CELLS, f"{path} has more than the limit of {MAX_CELLS:,} cells.")
    for line, cells in rows:
        if len(cells) != width:
            require(
                _used_length(cells) <= width,
                f"{path}, line {line} has {len(cells)} cells where the table has {width}. "
                "Put quotes around a cell that holds the separator.",
            )
            cells[:] = (cells + [""] * width)[:width]
    lines, table = zip(*rows, strict=True)
    return Sheet(path, np.array(table, object), np.array(lines), separator, notes)


def _rows(text: str, separator: str) -> Iterator[_Row]:
    source = io.StringIO(text, newline="")
    reader = csv.reader(
        map(str.strip, source) if separator == " " else source, delimiter=separator, skipinitialspace=separator == " "
    )
    line = 1
    for cells in reader:
        if "".join(cells).strip():
            yield line, cells
        line = reader.line_num + 1


def _find_separator(text: str) -> str:
    """Of those that split most rows, the one that leaves the most numbers. Spaces are the last resort."""
    numbers = {}
    for separator in _SEPARATORS:
        sample = [cells for _, cells in itertools.islice(_rows(text[:100_000], separator), _SAMPLE_ROWS)]
        if sample and statistics.median_high(map(len, sample)) > 1:
            numbers[separator] = sum(rough_value(cell) is not None for cells in sample for cell in cells)
    return max(numbers, key=numbers.__getitem__, default=" ")


def _count_titles(rows: Sequence[list[str]]) -> int:
    width = max(map(_used_length, rows[len(rows) // 2 :]))

    def is_short(cells: list[str]) -> bool:
        opening = next(cell for cell in cells if cell.strip())
        return len(cells) == 1 or (_used_length(cells) < width and is_word(opening))

    def is_wordy(cells: list[str]) -> bool:
        return all(rough_value(cell) is None for cell in cells)

    short = list(itertools.takewhile(is_short, rows))
    if len(short) < len(rows) and is_wordy(rows[len(short)]) and any(map(is_word, rows[len(short)][1:])):
        return len(short)  # a header follows them
    # Otherwise a short row may be the header, or data whose last cells are empty.
    sure = itertools.takewhile(
        lambda cells: len(cells) == 1 or (is_wordy(cells) and _used_length(cells) < max(width - 1, 2)), short
    )
    return len(list(sure))


def _used_length(cells: Sequence[str]) -> int:
    return next(len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip())
