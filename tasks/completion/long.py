"""A matrix written as one row, column and value on each line. Its dense form is never built."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy.sparse

from curvrl.errors import UserError, require
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.numbers import Decimal, is_gap, is_word, rough_value
from curvrl.tasks.completion.sheet import Sheet

_VALUE_NAMES = ("value", "rating", "score")
_SPARE_NAMES = ("", "timestamp")  # pandas writes its index under no name
_SAMPLE = 2000


class LongTable:
    """`asked` lists the cells to predict, in place of the table's own."""

    def __init__(self, sheet: Sheet, header: bool | None, decimal: Decimal | None, asked: Sheet | None) -> None:
        cells = sheet.cells
        require(cells.shape[1] >= 3, f"{sheet.path} needs three columns to be long: row, column and value.")
        *keys, value = _roles(sheet)
        top = int(is_word(cells[0, value]) if header is None else header)
        values, texts = (part[:, 0] for part in sheet.numbers(top, [value], decimal))
        seen = ~np.isnan(values)
        require(seen.any(), f"{sheet.path}, column {value + 1} has no observed value.")
        self._names = [pd.Index(sorted({cell.strip() for cell in cells[top:, key][seen]} - {""})) for key in keys]
        self._places = self._locate(sheet, top, keys)
        shape = (len(self._names[0]), len(self._names[1]))
        index = pd.Index(np.ravel_multi_index(self._places, shape))
        for again in np.flatnonzero(index.duplicated()):
            before = sheet.lines[top + np.argmax(index == index[again])]
            cell = ", ".join(cells[top + again, keys])[:80]
            raise UserError(f"{sheet.place(top + again)} repeats the cell {cell!r} of line {before}. Keep one.")
        self.matrix = scipy.sparse.coo_array((values[seen], tuple(part[seen] for part in self._places)), shape)
        self.description = (
            f"a long table: rows in column {keys[0] + 1}, columns in {keys[1] + 1}, values in {value + 1}"
        )

        self._shown = cells.copy()
        self._shown[top:, value] = texts
        self._top = top
        if asked is not None:
            known = [name.strip() in own for name, own in zip(asked.cells[0], self._names, strict=False)]
            self._top = int(not any(known))
            self._places, self._shown = self._locate(asked, self._top, [0, 1]), asked.cells

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        for names in self._shown[: self._top]:
            yield [*names, "prediction"]
        for cells, value in zip(self._shown[self._top :], completion.predict(*self._places), strict=True):
            yield [*cells, f"{value:.9g}"]

    def _locate(self, sheet: Sheet, top: int, keys: Sequence[int]) -> tuple[np.ndarray, ...]:
        places = []
        for kind, key, names in zip(("row", "column"), keys, self._names, strict=True):
            labels = [cell.strip() for cell in sheet.cells[top:, key]]
            places.append(names.get_indexer(labels))
            for row in np.flatnonzero(places[-1] < 0):
                fault = (
                    f"the {kind} {labels[row][:40]!r} has no observed value" if labels[row] else "the label is empty"
                )
                raise UserError(f"{sheet.place(top + row, key)}: {fault}. Correct or remove the line.")
        return tuple(places)


def is_long(sheet: Sheet) -> bool:
    """Whether the first two columns are labels that recur, and together name each line."""
    if sheet.cells.shape[1] < 3 or len(sheet.cells) < 3:
        return False
    *keys, value = _roles(sheet)
    body = sheet.cells[1:]
    sample = body[:: -(-len(body) // _SAMPLE)]
    for key in keys:
        labels = sum(bool(cell.strip()) and (rough_value(cell) or 0) % 1 == 0 for cell in sample[:, key])
        if labels < 0.9 * len(sample) or len(set(body[:, key])) > 0.75 * len(body):
            return False
    rest = np.delete(sample, keys, axis=1).T
    numeric = [column for column in rest if any(rough_value(cell) is not None for cell in column)]
    has_gaps = any(is_gap(cell) for column in numeric for cell in column)
    is_named = sheet.cells[0, value].strip().lower() in _VALUE_NAMES
    are_words = 2 * sum(map(is_word, sample[:, keys[1]])) > len(sample)
    name_each_line = len(set(zip(*body[:, keys].T, strict=True))) >= 0.8 * len(body)
    if is_named or ((are_words or name_each_line) and (len(numeric) <= 1 or not has_gaps)):
        return True
    require(
        has_gaps and not name_each_line,
        f"{sheet.path} may be a matrix, or lines of row, column and value. Give --layout wide or long.",
    )
    return False


def _roles(sheet: Sheet) -> tuple[int, int, int]:
    """The columns of the row, the column and the value."""
    names = [cell.strip().lower() for cell in sheet.cells[0]]
    value = next((column for column, name in enumerate(names) if name in _VALUE_NAMES), None)
    if value is None:
        return 0, 1, 2
    others = [column for column in range(len(names)) if column != value]
    keys = [column for column in others if names[column] not in _SPARE_NAMES]
    row, column, *_ = keys if len(keys) >= 2 else others
    return row, column, value
