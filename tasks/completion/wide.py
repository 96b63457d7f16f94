"""The wide layout: the matrix itself, with empty cells, and perhaps a header and label columns."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from curvrl.errors import UserError, require
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.names import count_label_columns, has_header, numbers_its_lines
from curvrl.tasks.completion.numbers import Decimal
from curvrl.tasks.completion.quantities import are_codes, counts_lines, is_text
from curvrl.tasks.completion.roles import find_column
from curvrl.tasks.completion.sheet import Sheet, is_total
from curvrl.tasks.completion.values import number_format, suspected_code

_SAMPLE_CELLS = 200  # cells examined in each column


class WideTable:
    """A wide table, parsed into a dense `matrix` with NaN in the gaps.

    `header` and `labels` say whether the first row and the first column hold names; None detects it. `keep` lists
    further columns to copy to the output unchanged.
    """

    def __init__(
        self, sheet: Sheet, header: bool | None, labels: bool | None, decimal: Decimal | None, keep: Sequence[str] = ()
    ) -> None:
        cells = sheet.cells
        require(len(cells) > 1, f"{sheet.path} has only one row.")
        if header is None:
            header = has_header(sheet)
        header_rows = 1 if header else 0
        # A spreadsheet saves the empty columns around a table too. They have no name, and no value.
        used_columns = [column for column in range(cells.shape[1]) if any(map(str.strip, cells[:, column]))]
        if not header_rows:
            used_columns = list(range(used_columns[0], used_columns[-1] + 1))
        leading_labels = 1 if labels else 0
        if labels is None:
            leading_labels = count_label_columns(sheet, header_rows, used_columns)
        has_total_row = leading_labels > 0 and is_total(cells[-1, used_columns[0]])
        data_end = len(cells) - 1 if has_total_row else len(cells)

        def is_label(column: int) -> bool:
            column_cells = cells[header_rows:data_end, column]
            stride = max(math.ceil(len(column_cells) / _SAMPLE_CELLS), 1)
            sample = [cell for cell in column_cells[::stride] if not sheet.codes.marks_gap(cell)]
            if not sample:
                sample = [cell for cell in column_cells if not sheet.codes.marks_gap(cell)]
            column_name = cells[0, column] if header_rows else ""
            return is_text(sample) or (labels is not False and are_codes(column_name, sample))

        keep_columns = {find_column(sheet, name) for name in keep}
        numeric_columns = [
            column for column in used_columns[leading_labels:] if column not in keep_columns and not is_label(column)
        ]
        counters = [
            column
            for column in numeric_columns
            if labels is not False and counts_lines(cells[header_rows:data_end, column])
        ]
        for column in counters:
            if numbers_its_lines(sheet, header_rows, column, [other for other in numeric_columns if other != column]):
                numeric_columns.remove(column)
        require(numeric_columns, f"{sheet.path} has no column of numbers.")
        self.matrix, self._texts = (
            part[: data_end - header_rows] for part in sheet.numbers(header_rows, numeric_columns, decimal)
        )
        self._sheet = sheet
        self._header_rows = header_rows
        self._leading_labels = leading_labels
        self._used_columns = used_columns
        self._numeric_columns = numeric_columns
        label_count = len(used_columns) - len(numeric_columns)
        header_text = "a header" if header_rows else "no header"
        plural = "s" if label_count > 1 else ""
        self.description = f"a wide table with {header_text} and {label_count or 'no'} column{plural} of labels"
        if has_total_row:
            self.description += ", whose last row is a total that stays as it is"
        self.notes = []
        if copied_columns := sorted({*used_columns[leading_labels:]} - {*numeric_columns}):
            listing = ", ".join(
                repr(cells[0, column][:40]) if header_rows else str(column + 1) for column in copied_columns[:10]
            )
            if len(copied_columns) > 10:
                listing += ", ..."
            self.notes.append(f"These columns hold no quantity, and stay as they are: {listing}.")
        if not label_count and (np.diff(sheet.lines[header_rows:]) > 1).any():
            self.notes.append("Blank lines are left out, so the rows below them move up.")
        if not header_rows and len(used_columns) < cells.shape[1]:
            self.notes.append("The empty columns beside the table are left out.")

    def require_gaps(self) -> None:
        """Raise UserError if the table has no empty cell to fill."""
        if not np.isnan(self.matrix).any():
            code = suspected_code(self.matrix.ravel())
            advice = f"If {code} marks them, give --missing {code}" if code else "Name their code with --missing"
            raise UserError(
                f"No empty cells in {self._sheet.path}. {advice}; for lines of row, column and value, --layout long."
            )

    def name(self, axis: int, line: int) -> str:
        """Describe row (`axis` 0) or column `line` by its position in the file and its label, for messages."""
        sheet = self._sheet
        if axis == 0:
            label = " ".join(sheet.cells[self._header_rows + line, self._used_columns[: self._leading_labels]])
            place = sheet.place(self._header_rows + line)
        else:
            label = sheet.cells[0, self._numeric_columns[line]] if self._header_rows else ""
            place = f"{sheet.path}, column {self._numeric_columns[line] + 1}"
        return f"{place} ({label[:40]!r})" if label else place

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        """Yield the rows of the output file: the input's, with the gaps filled in."""
        cells = self._sheet.cells
        filled = completion.filled()
        formats = [number_format(column) for column in filled.T]
        used = np.array(self._used_columns)
        numeric = np.array(self._numeric_columns)
        yield from cells[: self._header_rows, used]
        for input_row, texts, values in zip(cells[self._header_rows :], self._texts, filled, strict=False):
            row = input_row.copy()
            row[numeric] = [
                text or format(value, spec) for text, value, spec in zip(texts, values.tolist(), formats, strict=True)
            ]
            yield row[used].tolist()
        yield from cells[self._header_rows + len(filled) :, used]
