"""The long layout: one row label, column label and value on each line. The dense matrix is never built."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy.sparse

from curvrl.errors import UserError, require
from curvrl.tasks.completion.asked import find_labels, find_lookalikes, read_asked
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.numbers import Decimal
from curvrl.tasks.completion.roles import find_roles, has_long_header
from curvrl.tasks.completion.sheet import Sheet, is_total
from curvrl.tasks.completion.values import number_format


class LongTable:
    """A long table, parsed into a sparse `matrix` and the `labels` of its rows and columns.

    The cells to predict are those of `asked` (the --cells file) if it is given, and otherwise the table's own.
    Labels that only `asked` has add empty rows and columns to the matrix.
    """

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
        total_notes = []
        if is_total(cells[-1, 0]) and cells[-1, 0] not in cells[:-1, 0]:
            total_notes = [f"{sheet.place(len(cells) - 1)} is a total, and is left out."]
            cells = cells[:-1]
            sheet = dataclasses.replace(sheet, cells=cells, lines=sheet.lines[:-1])
        *key_columns, value_column = roles = find_roles(sheet, columns)
        if header is None:
            header = has_long_header(sheet, roles)
        header_rows = 1 if header else 0
        values, texts = (part[:, 0] for part in sheet.numbers(header_rows, [value_column], decimal))
        is_observed = ~np.isnan(values)
        require(is_observed.any(), f"{sheet.path}, column {value_column + 1} has no observed value.")
        labels = [_read_labels(sheet, header_rows, key) for key in key_columns]
        self.labels = [pd.Index(sorted(set(axis_labels)), object) for axis_labels in labels]
        indices = [known.get_indexer(axis_labels) for known, axis_labels in zip(self.labels, labels, strict=True)]
        flat_index = pd.Index(indices[0] * len(self.labels[1]) + indices[1])
        duplicates = np.flatnonzero(flat_index.duplicated())
        if len(duplicates):
            duplicate = duplicates[0]
            first_line = sheet.lines[header_rows + np.argmax(flat_index == flat_index[duplicate])]
            cell = ", ".join(cells[header_rows + duplicate, key_columns])[:80]
            raise UserError(
                f"{sheet.place(header_rows + duplicate)} repeats the cell {cell!r} of line {first_line}. Keep one."
            )
        self.description = f"a long table with {_describe(sheet, header_rows, roles)}"
        lookalikes = filter(None, map(find_lookalikes, self.labels))
        self.notes = total_notes + [
            f"{label[:40]!r} and {lookalike[:40]!r} are taken for different labels." for label, lookalike in lookalikes
        ]

        if asked is None:
            self._header_rows = header_rows
            self._query_indices = indices
            self._output_cells = cells.copy()
            self._output_cells[header_rows:, value_column] = texts
        else:
            key_names = cells[0, key_columns].tolist() if header_rows else None
            self._header_rows, asked_keys = read_asked(asked, key_names, self.labels)
            require(len(asked.cells) > self._header_rows, f"{asked.path} has only a header, and lists no cell.")
            self._query_indices = [
                self._index_or_append(axis, _read_labels(asked, self._header_rows, key))
                for axis, key in enumerate(asked_keys)
            ]
            self._output_cells = asked.cells
            self.notes += [
                *asked.notes,
                f"{asked.path} was read with {_describe(asked, self._header_rows, asked_keys)}.",
            ]
        shape = (len(self.labels[0]), len(self.labels[1]))
        self.matrix = scipy.sparse.coo_array((values[is_observed], tuple(part[is_observed] for part in indices)), shape)

    def name(self, axis: int, line: int) -> str:
        """Return the quoted label of row (`axis` 0) or column `line`, for messages."""
        return repr(self.labels[axis][line][:40])

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        """Yield the rows of the output file: the input's, each with a prediction appended."""
        predictions = completion.predict(*self._query_indices)
        format_spec = number_format(np.concatenate([self.matrix.data, predictions]))
        for names in self._output_cells[: self._header_rows]:
            yield [*names, "prediction"]
        for cells, value in zip(self._output_cells[self._header_rows :], predictions, strict=True):
            yield [*cells, format(value, format_spec)]

    def _index_or_append(self, axis: int, labels: np.ndarray) -> np.ndarray:
        """Return the index of each label along `axis`, appending unknown ones to `self.labels`."""
        known = self.labels[axis]
        indices = find_labels(known, labels)
        codes, new_labels = pd.factorize(labels[indices < 0])
        indices[indices < 0] = len(known) + codes
        self.labels[axis] = known.append(pd.Index(new_labels, object))
        return indices


def _read_labels(sheet: Sheet, header_rows: int, column: int) -> np.ndarray:
    """Return a column's labels without surrounding whitespace. An empty label is an error."""
    labels = np.array([cell.strip() for cell in sheet.cells[header_rows:, column]], object)
    empty = np.flatnonzero(labels == "")
    if len(empty):
        raise UserError(
            f"{sheet.place(header_rows + empty[0], column)}: the label is empty. Correct or remove the line."
        )
    return labels


def _describe(sheet: Sheet, header_rows: int, columns: Sequence[int]) -> str:
    """Tell the user whether a header was found, and which column has which role."""
    parts = [
        f"{role} in column {column + 1}" + (f" ({sheet.cells[0, column].strip()[:40]!r})" if header_rows else "")
        for role, column in zip(("rows", "columns", "values"), columns, strict=False)
    ]
    return ", ".join(["a header" if header_rows else "no header", *parts])
