"""A matrix written as it is, with empty cells, and perhaps a header and labels."""

from collections.abc import Iterator, Sequence

import numpy as np

from curvrl.errors import UserError, require
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.numbers import Decimal, is_gap, is_word, rough_value
from curvrl.tasks.completion.sheet import Sheet

_SAMPLE = 1000
_TOTAL_NAMES = ("total", "totals", "grand total", "sum")
_LABEL_NAMES = ("id", "index", "year", "no", "nr", "#")


class WideTable:
    """`header` and `labels` say whether the first row and column are names; None works it out."""

    def __init__(self, sheet: Sheet, header: bool | None, labels: bool | None, decimal: Decimal | None) -> None:
        cells = sheet.cells
        require(len(cells) > 1, f"{sheet.path} has only one row.")
        top = int(_has_header(sheet) if header is None else header)
        # A spreadsheet saves the empty columns around a table too. Under a header, they have no name.
        used = [column for column in range(cells.shape[1]) if not top or "".join(cells[:, column]).strip()]
        left = _count_label_columns(sheet, top, used) if labels is None else int(labels)
        bottom = len(cells) - (left > 0 and cells[-1, used[0]].strip(" :").lower() in _TOTAL_NAMES)
        numeric = [column for column in used[left:] if not (top and _is_text(cells[top:bottom, column]))]
        require(numeric, f"{sheet.path} has no column of numbers.")
        self.matrix, self._texts = (part[: bottom - top] for part in sheet.numbers(top, numeric, decimal))
        self._cells, self._top, self._used, self._numeric = cells, top, used, numeric
        others = len(used) - len(numeric)
        self.description = (
            f"a wide table with {'a' if top else 'no'} header and {others or 'no'} column{'s' * (others > 1)} of labels"
            + ("" if bottom == len(cells) else ", whose last row is a total that stays as it is")
        )

        seen = ~np.isnan(self.matrix)
        for row in np.flatnonzero(~seen.any(axis=1)):
            name = f" ({' '.join(cells[top + row, used[:left]])[:40]!r})" if left else ""
            raise UserError(f"{sheet.place(top + row)}{name} has no observed value. Remove the row.")
        for column in np.array(numeric)[~seen.any(axis=0)]:
            name = f" ({cells[0, column][:40]!r})" if top else ""
            raise UserError(f"{sheet.path}, column {column + 1}{name} has no observed value. Remove the column.")

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        cells = self._cells.copy()
        for row, texts, values in zip(cells[self._top :], self._texts, completion.filled(), strict=False):
            row[self._numeric] = [text or f"{value:.9g}" for text, value in zip(texts, values, strict=True)]
        yield from cells[:, self._used]


def _is_text(cells: np.ndarray) -> bool:
    """Whether a column holds names or remarks, as opposed to numbers with a unit or a typing error."""
    filled = [cell.strip() for cell in cells if not is_gap(cell)]
    return len(filled) > 0 and all(cell[0].isalpha() for cell in filled)


def _has_header(sheet: Sheet) -> bool:
    cells = sheet.cells[:_SAMPLE]
    corner, names = cells[0, 0], [cell for cell in cells[0, 1:] if cell.strip()]
    words = sum(map(is_word, names))
    if words:
        return 2 * words >= len(names) or (is_word(names[-1]) and _counts(names[:-1]))  # 2023, 2024, Total
    labelled = _mostly_words(cells[1:, 0])
    if labelled != is_word(corner):
        return not any(map(is_gap, names)) and (is_word(corner) or not corner.strip())
    first = 0 if rough_value(corner) is not None else 1
    verdict = _are_names(cells[0, first:], cells[1:, first:])
    if verdict is None and corner.strip():
        raise UserError(f"{sheet.place(0)} may be a header or values. Give --header or --no-header.")
    return verdict is not False


def _count_label_columns(sheet: Sheet, top: int, used: list[int]) -> int:
    body = sheet.cells[top : top + _SAMPLE, used]
    count = next((column for column in range(len(used)) if not _mostly_words(body[:, column])), len(used))
    name = sheet.cells[0, used[0]].strip() if top else None
    if count or name == "":
        return count or 1
    if name and (name.lower() in _LABEL_NAMES or name.endswith(("_id", "Id", "ID", " id"))):
        return 1
    verdict = _are_names(body[:, 0], body[:, 1:].T) if _counts(body[:, 0]) else False
    if verdict is None:
        raise UserError(f"{sheet.path}, column {used[0] + 1} may be labels or values. Give --labels or --no-labels.")
    return int(verdict)


def _mostly_words(cells: np.ndarray) -> bool:
    filled = [cell for cell in cells if not is_gap(cell)]
    return 2 * sum(map(is_word, filled)) > len(filled)


def _counts(cells: Sequence[str] | np.ndarray) -> bool:
    """Whether these are numbers of the kind that names things: 0, 1, 2, or years in order."""
    values = np.array([rough_value(cell) for cell in cells], float)
    if len(values) < 2 or (values % 1 != 0).any() or not _in_order(values):
        return False
    return bool((abs(values - 2000) <= 200).all() or (len(values) > 2 and (np.diff(values) == 1).all()))


def _are_names(line: np.ndarray, others: np.ndarray) -> bool | None:
    """Whether a line of numbers names the lines that run beside it. None where it cannot be told."""
    values = np.array([rough_value(cell) for cell in line], float)
    if not _counts(line):
        return None if len(values) >= 6 and _in_order(values) else False
    rest = np.array([[rough_value(cell) for cell in other] for other in others[:20]], float)
    seen = rest[~np.isnan(rest)]
    stands_out = (seen % 1 != 0).any() or (seen < values.min()).all() or (seen > values.max()).all()
    is_table_of_counts = all(_in_order(other[~np.isnan(other)]) for other in rest)
    return True if stands_out or (len(values) >= 5 and not is_table_of_counts) else None


def _in_order(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())
