"""Read a delimited text file into a rectangular array of strings, keeping line numbers for error messages."""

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
_Row = tuple[int, list[str]]  # the line number and the cells


@dataclass(frozen=True)
class Sheet:
    """The text of a table, without titles, footnotes and blank rows.

    Attributes:
        cells: (rows, columns), the text of each cell.
        lines: (rows,), each row's line number in the file.
        codes: the user's missing-value codes.
        notes: messages that tell the user how the file was read.
    """

    path: Path
    cells: np.ndarray
    lines: np.ndarray
    separator: str
    codes: Codes
    notes: list[str]

    def place(self, row: int | np.integer, column: int | None = None) -> str:
        """Describe the position of a row or a cell in the file, for messages."""
        return f"{self.path}, line {self.lines[row]}" + ("" if column is None else f", column {column + 1}")

    def without_codes(self, cells: np.ndarray) -> np.ndarray:
        """Return a copy of `cells` with gaps and missing-value codes replaced by empty strings.

        Use it on values only: in a header or a label, a code is not a gap.
        """
        emptied = ["" if self.codes.marks_gap(cell) else cell for cell in cells.flat]
        return np.array(emptied, object).reshape(cells.shape)

    def numbers(self, first_row: int, columns: Sequence[int], decimal: Decimal | None) -> tuple[np.ndarray, np.ndarray]:
        """Parse `columns` from `first_row` on. If `decimal` is None, the decimal mark is detected.

        Returns:
            Two arrays of shape (rows, len(columns)): the floats, with NaN in the gaps, and the same numbers as plain
            text that keeps every digit.
        """
        block = self.cells[first_row:, columns]
        text_ids, distinct = pd.factorize(block.ravel())  # each distinct text is parsed only once

        def first_place(text_id: int) -> str:
            row, column = divmod(int(np.argmax(text_ids == text_id)), len(columns))
            return f"{self.place(first_row + row, columns[column])}: {distinct[text_id][:40]!r}"

        def read_as(convention: Decimal) -> list[str | None]:
            """Return each distinct text as a plain number, as "" for a gap, or as None if it cannot be parsed."""
            return [
                "" if is_gap(cell) or cell.strip().lower() in self.codes.words else plain_number(cell, convention)
                for cell in distinct
            ]

        texts = read_as(decimal or "point")
        if decimal is None and (self.separator == ";" or any("," in cell for cell in distinct)):
            with_commas = read_as("comma")
            if None not in texts + with_commas and texts != with_commas:
                unclear = first_place(
                    next(text_id for text_id, text in enumerate(texts) if text != with_commas[text_id])
                )
                raise UserError(f"{unclear} has a decimal or a thousands mark. Give --decimal point or comma.")
            texts = min(texts, with_commas, key=lambda reading: reading.count(None))
        if None in texts:
            text_id = texts.index(None)
            if is_word(distinct[text_id]):
                keep_advice = " If the column holds no quantity, give --keep." if len(columns) > 1 else ""
                raise UserError(
                    f"{first_place(text_id)} is not a number. Correct it, or name it with --missing.{keep_advice}"
                )
            raise UserError(f"{first_place(text_id)} does not use the file's decimal mark. Correct it.")
        values = np.array([float(text or "nan") for text in texts])
        values[np.isin(values, list(self.codes.numbers))] = np.nan
        plain = np.where(np.isnan(values), "", np.array(texts, object))
        return values[text_ids].reshape(block.shape), plain[text_ids].reshape(block.shape)


def read_sheet(path: Path, encoding: str | None = None, missing: Sequence[str] = ()) -> Sheet:
    """Read a table, detecting its separator, and dropping titles, a row of units and footnotes."""
    text, encoding = _decode(path, encoding)
    codes = Codes(missing)
    try:
        separator = _find_separator(text)
        rows = list(_within_limits(_split_rows(text, separator), path, codes))
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as a table: {error}. Is a quote left open?") from None
    require(rows, f"{path} is empty.")
    last_rows_reversed = rows[:-_SAMPLE_ROWS:-1]
    footnotes = list(itertools.takewhile(lambda row: _is_footnote(row[1]), last_rows_reversed))
    footnotes = footnotes[: len(rows) - 1]  # at least one row stays
    del rows[len(rows) - len(footnotes) :]
    width = max(statistics.multimode(len(cells) for _, cells in rows[len(rows) // 2 :]))
    title_count = _count_titles([cells for _, cells in rows[:_SAMPLE_ROWS]])
    encoding_advice = " If its letters come out wrong, give --encoding." if encoding == "cp1252" else ""
    notes = [f"{path} was read in the encoding {encoding}.{encoding_advice}"]
    notes += [f"Line {line} is taken for a title, and left out." for line, _ in rows[:title_count]]
    rows = rows[title_count:]
    notes += [f"Line {line} is taken for a footnote, and left out." for line, _ in footnotes]
    require(rows and width > 1, f"{path} holds no table. Separate its columns by commas, semicolons or tabs.")
    if len(rows) > 2 and any(map(is_word, rows[0][1][1:])) and all(map(_UNIT.fullmatch, rows[1][1])):
        units_line, _ = rows.pop(1)
        notes.append(f"Line {units_line} is taken for the header's units, and left out.")

    first_row = rows[0][1]
    if (
        len(first_row) == width - 1
        and all(map(is_word, first_row))
        and all(len(cells) == width for _, cells in rows[1:])
    ):
        first_row.insert(0, "")  # R writes no name above the labels
    width = max(width, _used_length(first_row))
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


def is_total(label: str) -> bool:
    """Whether a label is one that spreadsheets give to a row of totals."""
    return label.strip(" :").lower() in ("total", "totals", "grand total", "sum")


def _decode(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the file's text and the name of its encoding."""
    advice = "Save it as CSV in UTF-8, or give --encoding with a name such as cp1250, shift-jis or utf-16-le."
    try:
        text, name = read_encoded(path, MAX_BYTES, encoding)
    except LookupError:
        raise UserError(f"{encoding!r} is not an encoding of {path}. {advice}") from None
    except NotText as error:
        raise UserError(f"{error} {advice}") from None
    require("\0" not in text, f"{path} is not text in {name}. {advice}")
    return text, name


def _within_limits(rows: Iterator[_Row], path: Path, codes: Codes) -> Iterator[_Row]:
    """Yield the rows, and raise UserError at the first one past a size limit.

    Equal gaps are replaced by one shared string object, so that they take little memory.
    """
    gaps = {gap: gap for gap in (*GAP_SPELLINGS, *codes.given)}
    gaps |= {f" {gap}": f" {gap}" for gap in gaps}
    cell_count = filled_count = 0
    for line, cells in rows:
        cell_count += len(cells)
        filled_count += len(cells) - sum(map(gaps.__contains__, cells))
        if cell_count > MAX_CELLS or filled_count > MAX_FILLED:
            limit = f"{MAX_CELLS:,} cells" if cell_count > MAX_CELLS else f"{MAX_FILLED:,} cells that are not empty"
            raise UserError(f"{path} has more than the limit of {limit}. In Python, curvrl.tasks.complete has none.")
        yield line, list(map(gaps.get, cells, cells))


def _split_rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the line number and the cells of each row that is not blank."""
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
    """Choose the separator that splits most rows and leaves the most characters in numeric cells.

    If none splits most rows, the separator is a space.
    """
    numeric_characters = {}
    for separator in _SEPARATORS:
        sample = [cells for _, cells in itertools.islice(_split_rows(text[:100_000], separator), _SAMPLE_ROWS)]
        if sample and statistics.median_high(map(len, sample)) > 1:
            numeric_characters[separator] = sum(
                len(cell) for cells in sample for cell in cells if rough_value(cell) is not None
            )
    return max(numeric_characters, key=numeric_characters.__getitem__, default=" ")


def _count_titles(rows: Sequence[list[str]]) -> int:
    """Count the leading rows that are titles above the table."""
    width = max(map(_used_length, rows[len(rows) // 2 :]))

    def is_short(cells: list[str]) -> bool:
        first_text = next(cell for cell in cells if cell.strip())
        return len(cells) == 1 or (_used_length(cells) < width and is_word(first_text))

    def has_no_numbers(cells: list[str]) -> bool:
        return all(rough_value(cell) is None for cell in cells)

    short_rows = list(itertools.takewhile(is_short, rows))
    if (
        len(short_rows) < len(rows)
        and has_no_numbers(rows[len(short_rows)])
        and any(map(is_word, rows[len(short_rows)][1:]))
    ):
        return len(short_rows)  # a header follows them
    # Otherwise a short row may be the header, or data whose last cells are empty.
    certain_titles = itertools.takewhile(
        lambda cells: len(cells) == 1 or (has_no_numbers(cells) and _used_length(cells) < max(width - 1, 2)), short_rows
    )
    return len(list(certain_titles))


def _is_footnote(cells: list[str]) -> bool:
    """Whether a row is a footnote: text alone on its line.

    Text followed by separators may be the label of an empty row, so it counts only if it reads as a remark.
    """
    is_remark = ": " in cells[0] or cells[0].startswith(("#", "*"))
    return is_word(cells[0]) and (len(cells) == 1 or (_used_length(cells) == 1 and is_remark))


def _used_length(cells: Sequence[str]) -> int:
    """Return the number of cells up to and including the last one that is not blank."""
    return next(len(cells) - trailing_blanks for trailing_blanks, cell in enumerate(reversed(cells)) if cell.strip())
