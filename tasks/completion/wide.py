"""A matrix written as it is, with empty cells, and perhaps a header and labels."""

from collections.abc import Iterator, Sequence

import numpy as np

from curvrl.errors import UserError, require
from curvrl.tasks.completion.fit import Completion
from curvrl.tasks.completion.names import count_label_columns, has_header, numbers_its_lines
from curvrl.tasks.completion.numbers import Decimal
from curvrl.tasks.completion.quantities import are_codes, counts_lines, is_text
from curvrl.tasks.completion.roles import find_column
from curvrl.tasks.completion.sheet import Sheet
from curvrl.tasks.completion.values import number_format, suspected_code

_TOTAL_NAMES = ("total", "totals", "grand total", "sum")
_SAMPLE = 200  # cells of a column


class WideTable:
    """`header` and `labels` say whether the first row and column are names, or None. `keep` adds columns of labels."""

    def __init__(
        self, sheet: Sheet, header: bool | None, labels: bool | None, decimal: Decimal | None, keep: Sequence[str] = ()
    ) -> None:
        cells = sheet.cells
        require(len(cells) > 1, f"{sheet.path} has only one row.")
        top = int(has_header(sheet) if header is None else header)
        # A spreadsheet saves the empty columns around a table too. They have no name, and no value.
        used = [column for column in range(cells.shape[1]) if any(map(str.strip, cells[:, column]))]
        if not top:
            used = list(range(used[0], used[-1] + 1))
        left = count_label_columns(sheet, top, used) if labels is None else int(labels)
        bottom = len(cells) - (left > 0 and cells[-1, used[0]].strip(" :").lower() in _TOTAL_NAMES)

        def is_label(column: int) -> bool:
            own = cells[top:bottom, column]
            given = [cell for cell in own[:: -(-len(own) // _SAMPLE) or 1] if not sheet.codes.marks_gap(cell)]
            given = given or [cell for cell in own if not sheet.codes.marks_gap(cell)]
            return is_text(given) or (labels is not False and are_codes(cells[0, column] if top else "", given))

        kept = {find_column(sheet, name) for name in keep}
        numeric = [column for column in used[left:] if column not in kept and not is_label(column)]
        for column in [own for own in numeric if labels is not False and counts_lines(cells[top:bottom, own])]:
            if numbers_its_lines(sheet, top, column, [other for other in numeric if other != column]):
                numeric.remove(column)
        require(numeric, f"{sheet.path} has no column of numbers.")
        self.matrix, self._texts = (part[: bottom - top] for part in sheet.numbers(top, numeric, decimal))
        self._sheet = sheet
        self._top = top
        self._left = left
        self._used = used
        self._numeric = numeric
        others = len(used) - len(numeric)
        self.description = (
            f"a wide table with {'a' if top else 'no'} header and {others or 'no'} column{'s' * (others > 1)} of labels"
            + ("" if bottom == len(cells) else ", whose last row is a total that stays as it is")
        )
        self.notes = []
        if carried := sorted({*used[left:]} - {*numeric}):
            named = ", ".join(repr(cells[0, own][:40]) if top else str(own + 1) for own in carried[:10])
            self.notes.append(
                f"These columns hold no quantity, and stay as they are: {named}{', ...' * (len(carried) > 10)}."
            )
        if not others and (np.diff(sheet.lines[top:]) > 1).any():
            self.notes.append("Blank lines are left out, so the rows below them move up.")
        if not top and len(used) < cells.shape[1]:
            self.notes.append("The empty columns beside the table are left out.")

    def require_gaps(self) -> None:
        if not np.isnan(self.matrix).any():
            code = suspected_code(self.matrix.ravel())
            advice = f"If {code} marks them, give --missing {code}" if code else "Name their code with --missing"
            raise UserError(
                f"No empty cells in {self._sheet.path}. {advice}; for lines of row, column and value, --layout long."
            )

    def name(self, axis: int, line: int) -> str:
        """A row or column of the matrix, as the user knows it."""
        sheet = self._sheet
        if axis == 0:
            label = " ".join(sheet.cells[self._top + line, self._used[: self._left]])
            place = sheet.place(self._top + line)
        else:
            label = sheet.cells[0, self._numeric[line]] if self._top else ""
            place = f"{sheet.path}, column {self._numeric[line] + 1}"
        return f"{place} ({label[:40]!r})" if label else place

    def completed_rows(self, completion: Completion) -> Iterator[Sequence[str]]:
        cells = self._sheet.cells
        filled = completion.filled()
        formats = [number_format(column) for column in filled.T]
        used = np.array(self._used)
        numeric = np.array(self._numeric)
        yield from cells[: self._top, used]
        for given, texts, values in zip(cells[self._top :], self._texts, filled, strict=False):
            row = given.copy()
            row[numeric] = [text or format(*own) for text, *own in zip(texts, values.tolist(), formats, strict=True)]
            yield row[used].tolist()
        yield from cells[self._top + len(filled) :, used]
