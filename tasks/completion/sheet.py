"""A text file as a rectangle of cells that remember their lines."""

import codecs
import csv
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from curvrl.common.files import NotText, read_encoded
from curvrl.errors import UserError, require
from curvrl.tasks.completion.numbers import GAP_SPELLINGS, Codes, Decimal, is_gap, is_word, plain_number, rough_value

MAX_BYTES = 200_000_000
MAX_CELLS = 25_000_000
MAX_FILLED = 5_000_000
_SEPARATORS = ("\t", ";", "|", "::", ",")
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_UNIT = re.compile(r" ?(|-|\[\D*\]|\(\D*\)) ?")
_SAMPLE_ROWS = 100
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """`cells` has no titles and no blank rows. `notes` tell the user how it was read."""

    path: Path
    cells: np.ndarray
    lines: np.ndarray
    separator: str
    codes: Codes
    notes: list[str]

    def place(self, row: int | np.integer, column: int | None = None) -> str:
        return f"{self.path}, line {self.lines[row]}" + ("" if column is None else f", column {column + 1}")

    def without_codes(self, cells: np.ndarray) -> np.ndarray:
        """A sample of cells that hold values, with the gaps emptied. In a name, a code is no gap."""
        emptied = ["" if self.codes.marks_gap(cell) else cell for cell in cells.flat]
        return np.array(emptied, object).reshape(cells.shape)

    def numbers(self, first_row: int, columns: Sequence[int], decimal: Decimal | None) -> tuple[np.ndarray, np.ndarray]:
        """These columns as values with NaN in the gaps, and as plain text that keeps every digit."""
        block = self.cells[first_row:, columns]
        codes, distinct = pd.factorize(block.ravel())

        def first_place(code: int) -> str:
            row, column = divmod(int(np.argmax(codes == code)), len(columns))
            return f"{self.place(first_row + row, columns[column])}: {distinct[code][:40]!r}"

        def read_as(convention: Decimal) -> list[str | None]:
            return [
                "" if is_gap(cell) or cell.strip().lower() in self.codes.words else plain_number(cell, convention)
                for cell in distinct
            ]

        texts = read_as(decimal or "point")
        if decimal is None and (self.separator == ";" or any("," in cell for cell in distinct)):
            with_commas = read_as("comma")
            if None not in texts + with_commas and texts != with_commas:
                unclear = first_place(next(code for code, text in enumerate(texts) if text != with_commas[code]))
                raise UserError(f"{unclear} has a decimal or a thousands mark. Give --decimal point or comma.")
            texts = min(texts, with_commas, key=lambda reading: reading.count(None))
        if None in texts:
            code = texts.index(None)
            if is_word(distinct[code]):
                keep = " If the column holds no quantity, give --keep." * (len(columns) > 1)
                raise UserError(f"{first_place(code)} is not a number. Correct it, or name it with --missing.{keep}")
            raise UserError(f"{first_place(code)} does not use the file's decimal mark. Correct it.")
        values = np.array([float(text or "nan") for text in texts])
        values[np.isin(values, list(self.codes.numbers))] = np.nan
        plain = np.where(np.isnan(values), "", np.array(texts, object))
        return values[codes].reshape(block.shape), plain[codes].reshape(block.shape)


def read_sheet(path: Path, encoding: str | None = None, missing: Sequence[str] = ()) -> Sheet:
    text, encoding = _decode(path, encoding)
    codes = Codes(missing)
    try:
        separator = _find_separator(text)
        rows = list(_within_limits(_rows(text, separator), path, codes))
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as a table: {error}. Is a quote left open?") from None
    require(rows, f"{path} is empty.")
    footnotes = list(itertools.takewhile(lambda row: _is_footnote(row[1]), rows[:-_SAMPLE_ROWS:-1]))[: len(rows) - 1]
    del rows[len(rows) - len(footnotes) :]
    width = max(statistics.multimode(len(cells) for _, cells in rows[len(rows) // 2 :]))
    titles = _count_titles([cells for _, cells in rows[:_SAMPLE_ROWS]])
    doubt = " If its letters come out wrong, give --encoding." if encoding == "cp1252" else ""
    notes = [f"{path} was read in the encoding {encoding}.{doubt}"]
    notes += [f"Line {line} is taken for a title, and left out." for line, _ in rows[:titles]]
    rows = rows[titles:]
    notes += [f"Line {line} is taken for a footnote, and left out." for line, _ in footnotes]
    require(rows and width > 1, f"{path} holds no table. Separate its columns by commas, semicolons or tabs.")
    if len(rows) > 2 and any(map(is_word, rows[0][1][1:])) and all(map(_UNIT.fullmatch, rows[1][1])):
        notes.append(f"Line {rows.pop(1)[0]} is taken for the header's units, and left out.")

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
    return Sheet(path, np.array(table, object), np.array(lines), separator, codes, notes)


def _decode(path: Path, encoding: str | None) -> tuple[str, str]:
    advice = "Save it as CSV in UTF-8, or give --encoding with a name such as cp1250, shift-jis or utf-16-le."
    try:
        text, name = read_encoded(path, MAX_BYTES, encoding and codecs.lookup(encoding).name.removesuffix("-sig"))
    except LookupError:
        raise UserError(f"{encoding!r} is not an encoding of {path}. {advice}") from None
    except NotText as error:
        raise UserError(f"{error} {advice}") from None
    require("\0" not in text, f"{path} is not text in {name}. {advice}")
    return text, name


def _within_limits(rows: Iterator[_Row], path: Path, codes: Codes) -> Iterator[_Row]:
    """Stops at the first row past a limit. Gaps share their text, so that they take little memory."""
    gaps = {gap: gap for gap in (*GAP_SPELLINGS, *codes.given)}
    gaps |= {f" {gap}": f" {gap}" for gap in gaps}
    count = filled = 0
    for line, cells in rows:
        count += len(cells)
        filled += len(cells) - sum(map(gaps.__contains__, cells))
        if count > MAX_CELLS or filled > MAX_FILLED:
            limit = f"{MAX_CELLS:,} cells" if count > MAX_CELLS else f"{MAX_FILLED:,} cells that are not empty"
            raise UserError(f"{path} has more than the limit of {limit}. In Python, curvrl.tasks.complete has none.")
        yield line, list(map(gaps.get, cells, cells))


def _rows(text: str, separator: str) -> Iterator[_Row]:
    source = (line[0] for line in _LINE.finditer(text))
    if separator == " ":
        reader = csv.reader(map(str.strip, source), delimiter=" ", skipinitialspace=True)
    elif separator == "::":  # MovieLens's, which has no quoting
        reader = csv.reader((line.replace("::", "\t") for line in source), delimiter="\t", quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(source, delimiter=separator)
    line = 1
    for cells in reader:
        if "".join(cells).strip():
            yield line, cells
        line = reader.line_num + 1


def _find_separator(text: str) -> str:
    """Of those that split most rows, the one that leaves the most text in numbers. Spaces are the last resort."""
    numbers = {}
    for separator in _SEPARATORS:
        sample = [cells for _, cells in itertools.islice(_rows(text[:100_000], separator), _SAMPLE_ROWS)]
        if sample and statistics.median_high(map(len, sample)) > 1:
            numbers[separator] = sum(len(cell) for cells in sample for cell in cells if rough_value(cell) is not None)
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


def _is_footnote(cells: list[str]) -> bool:
    """Text alone on a line. Before separators it may be the label of an empty row, unless it reads as a remark."""
    is_remark = ": " in cells[0] or cells[0].startswith(("#", "*"))
    return is_word(cells[0]) and (len(cells) == 1 or (_used_length(cells) == 1 and is_remark))


def _used_length(cells: Sequence[str]) -> int:
    return next(len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip())
