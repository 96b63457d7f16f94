"""Telling a table's header and labels from its values, also where they are numbers."""

import re
from collections.abc import Sequence

import numpy as np

from curvrl.errors import UserError
from curvrl.tasks.completion.numbers import is_gap, is_word, rough_value
from curvrl.tasks.completion.quantities import is_id_name, is_text
from curvrl.tasks.completion.sheet import Sheet
from curvrl.tasks.completion.values import rating_range

_SAMPLE = 1000  # cells along a line
_OTHERS = 20  # lines beside it
# These name the labels in the first column, but may be a variable in another.
_FIRST_NAMES = ("", "index", "year", "no", "nr", "#", "code", "key", "name", "user", "userid", "item", "customer")


def has_header(sheet: Sheet) -> bool:
    top = sheet.cells[0, :_SAMPLE]
    body = sheet.without_codes(sheet.cells[1 : 1 + _OTHERS, :_SAMPLE])
    telling = [column for column, cell in enumerate(top) if not (column and _is_more_text(cell, body[:, column]))]
    top = top[telling]
    body = body[:, telling]
    corner = top[0]
    names = [cell for cell in top[1:] if cell.strip()]
    words = sum(map(is_word, sheet.without_codes(top[1:])))
    if words:
        return 2 * words >= len(names) or (is_word(names[-1]) and _counts(_values(names[:-1])))  # 2023, 2024, Total
    is_named = is_word(corner) and not sheet.codes.marks_gap(corner)
    if is_named and _names_labels(corner):
        return True
    if _mostly_words(sheet.without_codes(sheet.cells[1:_SAMPLE, 0])) != is_named:
        return not any(map(is_gap, names)) and (is_named or not corner.strip())
    kept = [column for column, cell in enumerate(top) if cell.strip() or "".join(body[:, column]).strip()]
    kept = kept[1:] if rough_value(corner) is None else kept
    verdict = _are_names(sheet, top[kept], body[:, kept], is_header=True)
    if verdict is None and (corner.strip() or not _in_order(_values(top[kept]))):
        raise UserError(f"{sheet.place(0)} may be a header or values. Give --header or --no-header.")
    return verdict is not False


def count_label_columns(sheet: Sheet, top: int, used: list[int]) -> int:
    def column(index: int) -> np.ndarray:
        return sheet.cells[top : top + _SAMPLE, used[index]]

    count = next((own for own in range(len(used)) if not _mostly_words(sheet.without_codes(column(own)))), len(used))
    if count or (top and _names_labels(sheet.cells[0, used[0]])):
        return count or 1
    others = sheet.without_codes(sheet.cells[top : top + _SAMPLE, used[1 : 1 + _OTHERS]].T)
    verdict = _are_names(sheet, column(0), others, is_header=False)
    if verdict is None:
        raise UserError(f"{sheet.path}, column {used[0] + 1} may be labels or values. Give --labels or --no-labels.")
    return int(verdict)


def numbers_its_lines(sheet: Sheet, top: int, column: int, others: Sequence[int]) -> bool:
    """Whether a column that counts the lines is no quantity, as it would be in a table of such counts."""
    rows = sheet.cells[top : top + _SAMPLE]
    return _are_names(sheet, rows[:, column], sheet.without_codes(rows[:, others[:_OTHERS]].T), is_header=False) is True


def _is_more_text(first: str, below: np.ndarray) -> bool:
    """Text over text of its own kind may be a name or a value, and so tells nothing."""
    cells = [cell for cell in below if cell]
    has_digits = {any(map(str.isdigit, cell)) for cell in cells}
    return is_word(first) and is_text(cells) and any(map(str.isdigit, first)) in has_digits


def _names_labels(name: str) -> bool:
    return name.strip().lower() in _FIRST_NAMES or is_id_name(name)


def _are_names(sheet: Sheet, line: np.ndarray, others: np.ndarray, is_header: bool) -> bool | None:
    """Whether a line of numbers names the lines that run beside it. None where it cannot be told."""
    values = _values(line)
    rest = _values(others)
    seen = rest[~np.isnan(rest)]
    if len(values) < 2 or not len(seen):
        return False
    if all(cell.strip().isdigit() for cell in line) and any(re.match(r"\s*0\d{3}", cell) for cell in line):
        return True  # no value is written as 01067
    is_outside = (values < seen.min()) | (values > seen.max())
    if _counts(values):
        stands_out = (seen % 1 != 0).any() or (seen < values.min()).all() or (seen > values.max()).all()
        is_table_of_counts = all(_in_order(other[~np.isnan(other)]) for other in rest)
        return True if stands_out or (len(values) >= 5 and not is_table_of_counts) else None
    coded = np.isin(values, list(sheet.codes.numbers))  # one may be an id
    if np.isnan(values).any() or coded.sum() > 1:
        return False
    is_distinct = len(set(values)) == len(values)
    values = values[~coded]
    is_outside = is_outside[~coded]
    rest = rest[:, ~coded]
    are_whole = not (values % 1).any() and (values >= 0).all()
    is_far = (values < seen.min() - np.ptp(seen)) | (values > seen.max() + np.ptp(seen))
    if is_distinct and are_whole and rating_range(seen) and is_outside.any():
        if is_header and is_far.all():
            return True
        if is_far.any() or is_outside.sum() > 1:
            return None
    are_alone_whole = are_whole and len(values) >= 3 and (seen % 1 != 0).mean() > 0.5
    if is_header:  # each column may have its own units, so a cell is compared with those below it
        low = np.fmin.reduce(rest)
        high = np.fmax.reduce(rest)
        is_apart = len(rest) >= 4 and ((values < 2 * low - high) | (values > 2 * high - low)).mean() > 0.5
        is_doubtful = is_distinct and (is_apart or are_alone_whole or (len(values) >= 6 and _in_order(values)))
    else:
        look_like_codes = values.min() >= 1000 and len({len(cell.strip()) for cell in line}) == 1
        is_apart = is_outside.mean() > 0.5
        is_numbering = len(values) >= 8 and (_in_order(values) or _counts(np.sort(values)))
        is_doubtful = are_whole and (is_distinct or look_like_codes) and (is_apart or are_alone_whole or is_numbering)
    return None if is_doubtful else False


def _values(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.array([rough_value(cell) for cell in np.ravel(cells)], float).reshape(np.shape(cells))


def _mostly_words(cells: np.ndarray) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(is_word, filled)) > len(filled)


def _counts(values: np.ndarray) -> bool:
    """Whether these are numbers of the kind that names things: 0, 1, 2, or years in order."""
    if len(values) < 2 or (values % 1 != 0).any() or not _in_order(values):
        return False
    return bool((abs(values - 2000) <= 200).all() or (len(values) > 2 and (np.diff(values) == 1).all()))


def _in_order(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())
