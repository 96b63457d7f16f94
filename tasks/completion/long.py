"""A matrix written as one row, column and value on each line. Its dense form is never built."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy.sparse

from curvrl.errors import UserError, require
from curvrl.tasks.completion.asked import find_labels, find_lookalikes, read_asked
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.numbers import Decimal
from curvrl.tasks.completion.roles import find_roles, has_long_header
from curvrl.tasks.completion.sheet import Sheet
from curvrl.tasks.completion.values import number_format


class LongTable:
    """`asked` lists the cells to predict, in place of the table's own. Its new labels add empty rows and columns."""

    def __init__(
        self,
        sheet: Sheet,
        header: bool | None,
        decimal: Decimal | None,
        asked: Sheet | None,
        columns: Sequence[str] | None = None,
    ) -> None:
        cells = sheet.cells
        require(cells.shape[1] >= 3, f"{sheet.path} needs three columns to be long: row, column and value.")
        *keys, value = roles = find_roles(sheet, columns)
        top = int(has_long_header(sheet, roles) if header is None else header)
        values, texts = (part[:, 0] for part in sheet.numbers(top, [value], decimal))
        seen = ~np.isnan(values)
        require(seen.any(), f"{sheet.path}, column {value + 1} has no observed value.")
        labels = [_labels(sheet, top, key) for key in keys]
        self.labels = [pd.Index(sorted(set(own)), object) for own in labels]
        places = [known.get_indexer(own) for known, own in zip(self.labels, labels, strict=True)]
        index = pd.Index(places[0] * len(self.labels[1]) + places[1])
        for again in np.flatnonzero(index.duplicated()):
            before = sheet.lines[top + np.argmax(index == index[again])]
            cell = ", ".join(cells[top + again, keys])[:80]
            raise UserError(f"{sheet.place(top + again)} repeats the cell {cell!r} of line {before}. Keep one.")
        self.description = f"a long table with {_describe(sheet, top, roles)}"
        pairs = filter(None, map(find_lookalikes, self.labels))
        self.notes = [f"{one[:40]!r} and {other[:40]!r} are taken for different labels." for one, other in pairs]

        if asked is None:
            self._top, self._places, self._shown = top, places, cells.copy()
            self._shown[top:, value] = texts
        else:
            self._top, asked_keys = read_asked(asked, cells[0, keys].tolist() if top else None, self.labels)
            require(len(asked.cells) > self._top, f"{asked.path} has only a header, and lists no cell.")
            self._places = [self._add(axis, _labels(asked, self._top, key)) for axis, key in enumerate(asked_keys)]
            self._shown = asked.cells
            self.notes += [*asked.notes, f"{asked.path} was read with {_describe(asked, self._top, asked_keys)}."]
        shape = (len(self.labels[0]), len(self.labels[1]))
        self.matrix = scipy.sparse.coo_array((values[seen], tuple(part[seen] for part in places)), shape)

    def name(self, axis: int, line: int) -> str:
        """A row or column of the matrix, as the user knows it."""
        return repr(self.labels[axis][line][:40])

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        predictions = completion.predict(*self._places)
        spelling = number_format(np.concatenate([self.matrix.data, predictions]))
        for names in self._shown[: self._top]:
            yield [*names, "prediction"]
        for cells, value in zip(self._shown[self._top :], predictions, strict=True):
            yield [*cells, format(value, spelling)]

    def _add(self, axis: int, labels: np.ndarray) -> np.ndarray:
        """The labels' places, with new ones after the known."""
        known = self.labels[axis]
        places = find_labels(known, labels)
        codes, new = pd.factorize(labels[places < 0])
        places[places < 0] = len(known) + codes
        self.labels[axis] = known.append(pd.Index(new, object))
        return places


def _labels(sheet: Sheet, top: int, key: int) -> np.ndarray:
    labels = np.array([cell.strip() for cell in sheet.cells[top:, key]], object)
    for row in np.flatnonzero(labels == ""):
        raise UserError(f"{sheet.place(top + row, key)}: the label is empty. Correct or remove the line.")
    return labels


def _describe(sheet: Sheet, top: int, columns: Sequence[int]) -> str:
    parts = [
        f"{role} in column {column + 1}" + (f" ({sheet.cells[0, column].strip()[:40]!r})" if top else "")
        for role, column in zip(("rows", "columns", "values"), columns, strict=False)
    ]
    return ", ".join(["a header" if top else "no header", *parts])
