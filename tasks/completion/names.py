"""Heuristics that detect a wide table's header row and label columns, even where the names are numbers.

A "line" here is a row or a column: the same tests serve for the header and for the labels.
"""

import re
from collections.abc import Sequence

import numpy as np

from curvrl.errors import UserError
from curvrl.tasks.completion.numbers import is_gap, is_word, rough_value
from curvrl.tasks.completion.quantities import is_id_name, is_text
from curvrl.tasks.completion.sheet import Sheet
from curvrl.tasks.completion.values import rating_range

_SAMPLE_CELLS = 1000  # cells examined along a line
_SAMPLE_LINES = 20  # neighbouring lines that it is compared with
# In the first column these names mean labels. In any other column they may name a variable.
_LABEL_COLUMN_NAMES = (
    "",
    "index",
    "year",
    "no",
    "nr",
    "#",
    "code",
    "key",
    "name",
    "user",
    "userid",
    "item",
    "customer",
)


def has_header(sheet: Sheet) -> bool:
    """Detect whether the first row is a header. Raises UserError if that is ambiguous."""
    first_row = sheet.cells[0, :_SAMPLE_CELLS]
    body = sheet.without_codes(sheet.cells[1 : 1 + _SAMPLE_LINES, :_SAMPLE_CELLS])
    informative = [
        column for column, cell in enumerate(first_row) if not (column and _is_text_like_below(cell, body[:, column]))
    ]
    first_row = first_row[informative]
    body = body[:, informative]
    corner = first_row[0]
    names = [cell for cell in first_row[1:] if cell.strip()]
    word_count = sum(map(is_word, sheet.without_codes(first_row[1:])))
    if word_count:
        if 2 * word_count >= len(names):
            return True
        return is_word(names[-1]) and _is_counter_or_years(_parse_values(names[:-1]))  # such as 2023, 2024, Total
    corner_is_word = is_word(corner) and not sheet.codes.marks_gap(corner)
    if corner_is_word and _is_label_column_name(corner):
        return True
    has_word_labels = _mostly_words(sheet.without_codes(sheet.cells[1:_SAMPLE_CELLS, 0]))
    if has_word_labels != corner_is_word:  # the corner differs in kind from the cells below it
        return not any(map(is_gap, names)) and (corner_is_word or not corner.strip())
    compared = [column for column, cell in enumerate(first_row) if cell.strip() or "".join(body[:, column]).strip()]
    if rough_value(corner) is None:
        compared = compared[1:]
    verdict = _are_names(sheet, first_row[compared], body[:, compared], is_header=True)
    if verdict is None and (corner.strip() or not _is_monotonic(_parse_values(first_row[compared]))):
        raise UserError(f"{sheet.place(0)} may be a header or values. Give --header or --no-header.")
    return verdict is not False


def count_label_columns(sheet: Sheet, header_rows: int, used: list[int]) -> int:
    """Count the leading columns that hold labels. Raises UserError if the first one is ambiguous.

    `used` lists the indices of the table's columns in the sheet.
    """

    def column(index: int) -> np.ndarray:
        return sheet.cells[header_rows : header_rows + _SAMPLE_CELLS, used[index]]

    word_columns = 0
    while word_columns < len(used) and _mostly_words(sheet.without_codes(column(word_columns))):
        word_columns += 1
    if word_columns:
        return word_columns
    if header_rows and _is_label_column_name(sheet.cells[0, used[0]]):
        return 1
    other_columns = sheet.without_codes(
        sheet.cells[header_rows : header_rows + _SAMPLE_CELLS, used[1 : 1 + _SAMPLE_LINES]].T
    )
    verdict = _are_names(sheet, column(0), other_columns, is_header=False)
    if verdict is None:
        raise UserError(f"{sheet.path}, column {used[0] + 1} may be labels or values. Give --labels or --no-labels.")
    return 1 if verdict else 0


def numbers_its_lines(sheet: Sheet, header_rows: int, column: int, others: Sequence[int]) -> bool:
    """Whether a column of consecutive integers numbers the rows. It may be data if the `others` columns also count."""
    rows = sheet.cells[header_rows : header_rows + _SAMPLE_CELLS]
    other_columns = sheet.without_codes(rows[:, others[:_SAMPLE_LINES]].T)
    return _are_names(sheet, rows[:, column], other_columns, is_header=False) is True


def _is_text_like_below(first: str, below: np.ndarray) -> bool:
    """Whether a first-row cell is the same kind of text as the cells below, so that it could be a name or a value."""
    cells = [cell for cell in below if cell]
    has_digits = {any(map(str.isdigit, cell)) for cell in cells}
    return is_word(first) and is_text(cells) and any(map(str.isdigit, first)) in has_digits


def _is_label_column_name(name: str) -> bool:
    return name.strip().lower() in _LABEL_COLUMN_NAMES or is_id_name(name)


def _are_names(sheet: Sheet, line: np.ndarray, other_lines: np.ndarray, is_header: bool) -> bool | None:
    """Whether a line of numbers holds names (ids, years) and not values. Returns None if that is ambiguous.

    Args:
        line: (n,), the text of the first row if `is_header`, and otherwise of a column.
        other_lines: (lines, n), the text of the lines parallel to it.
    """
    values = _parse_values(line)
    other_values = _parse_values(other_lines)
    observed = other_values[~np.isnan(other_values)]
    if len(values) < 2 or not len(observed):
        return False
    if all(cell.strip().isdigit() for cell in line) and any(re.match(r"\s*0\d{3}", cell) for cell in line):
        return True  # no value is written as 01067
    is_outside = (values < observed.min()) | (values > observed.max())
    if _is_counter_or_years(values):
        stands_out = (observed % 1 != 0).any() or (observed < values.min()).all() or (observed > values.max()).all()
        is_table_of_counts = all(_is_monotonic(other_line[~np.isnan(other_line)]) for other_line in other_values)
        return True if stands_out or (len(values) >= 5 and not is_table_of_counts) else None
    is_code = np.isin(values, list(sheet.codes.numbers))  # a single missing-value code may be an id
    if np.isnan(values).any() or is_code.sum() > 1:
        return False
    is_distinct = len(set(values)) == len(values)
    values = values[~is_code]
    is_outside = is_outside[~is_code]
    other_values = other_values[:, ~is_code]
    are_whole = not (values % 1).any() and (values >= 0).all()
    is_far = (values < observed.min() - np.ptp(observed)) | (values > observed.max() + np.ptp(observed))
    if is_distinct and are_whole and rating_range(observed) and is_outside.any():
        if is_header and is_far.all():
            return True
        if is_far.any() or is_outside.sum() > 1:
            return None
    only_line_is_whole = are_whole and len(values) >= 3 and (observed % 1 != 0).mean() > 0.5
    if is_header:  # each column may have its own units, so a cell is compared with those below it
        low = np.fmin.reduce(other_values)
        high = np.fmax.reduce(other_values)
        is_far_from_column = (values < 2 * low - high) | (values > 2 * high - low)
        is_apart = len(other_values) >= 4 and is_far_from_column.mean() > 0.5
        is_doubtful = is_distinct and (is_apart or only_line_is_whole or (len(values) >= 6 and _is_monotonic(values)))
    else:
        look_like_codes = values.min() >= 1000 and len({len(cell.strip()) for cell in line}) == 1
        is_apart = is_outside.mean() > 0.5
        is_numbering = len(values) >= 8 and (_is_monotonic(values) or _is_counter_or_years(np.sort(values)))
        is_doubtful = (
            are_whole and (is_distinct or look_like_codes) and (is_apart or only_line_is_whole or is_numbering)
        )
    return None if is_doubtful else False


def _parse_values(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    """Parse cells into floats of the same shape, with NaN for anything that is not a number."""
    return np.array([rough_value(cell) for cell in np.ravel(cells)], float).reshape(np.shape(cells))


def _mostly_words(cells: np.ndarray) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(is_word, filled)) > len(filled)


def _is_counter_or_years(values: np.ndarray) -> bool:
    """Whether the values are consecutive integers, such as 0, 1, 2, or years in order."""
    if len(values) < 2 or (values % 1 != 0).any() or not _is_monotonic(values):
        return False
    are_years = (abs(values - 2000) <= 200).all()
    are_consecutive = len(values) > 2 and (np.diff(values) == 1).all()
    return bool(are_years or are_consecutive)


def _is_monotonic(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())
