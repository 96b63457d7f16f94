"""Match the --cells file, which lists the cells to predict, to a long table's columns and labels."""

import decimal
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from curvrl.errors import require
from curvrl.tasks.completion.numbers import is_word, plain_number
from curvrl.tasks.completion.roles import plain_name
from curvrl.tasks.completion.sheet import Sheet

_SAMPLE_ROWS = 2000
_EXACT = decimal.Context(prec=200)  # a float would confuse long ids


def find_labels(known: pd.Index, labels: np.ndarray) -> np.ndarray:
    """Return the index of each label in `known`, or -1 if it is not there.

    Without an exact match, a loose one counts if it is unique: `7.0` finds `007`, and `Ann` finds `ann`.
    """
    indices = known.get_indexer([label.strip() for label in labels])
    if len(unmatched := np.flatnonzero(indices < 0)):
        index_by_key: dict[object, int] = {}
        for index, key in enumerate(map(_loose_key, known)):
            index_by_key[key] = -1 if key in index_by_key else index
        indices[unmatched] = [index_by_key.get(_loose_key(labels[position]), -1) for position in unmatched]
    return indices


def find_lookalikes(known: pd.Index) -> tuple[str, str] | None:
    """Return two labels that differ only in letter case or number format, such as `03` and `3`, or None."""
    label_by_key: dict[object, str] = {}
    for label in known:
        first_label = label_by_key.setdefault(_loose_key(label), label)
        if first_label != label:
            return first_label, label
    return None


def read_asked(asked: Sheet, names: Sequence[str] | None, known: Sequence[pd.Index]) -> tuple[int, list[int]]:
    """Find the header and the two label columns of the --cells file.

    Args:
        asked: the --cells file.
        names: the names of the long table's two label columns, or None if it has no header.
        known: the long table's row labels and column labels.

    Returns:
        The number of header rows (0 or 1), and the indices of the columns with the row labels and the column labels.
    """
    first_row = asked.cells[0]
    asked_names = [plain_name(cell) for cell in first_row]
    table_names = [plain_name(name) for name in names or ("", "")]
    matched = [asked_names.index(name) if name and name in asked_names else None for name in table_names]
    unmatched = [column for column in range(len(asked_names)) if column not in matched and first_row[column].strip()]
    # Both names match, or one does and a single column is left for the other.
    if matched[0] != matched[1] and (None not in matched or len(unmatched) == 1):
        return 1, [unmatched[0] if column is None else column for column in matched]

    def count_known(lines: np.ndarray, keys: Sequence[int]) -> int:
        """Count the known labels in `lines`, reading the columns `keys` as row labels and column labels."""
        indices = (find_labels(labels, lines[:, key]) for labels, key in zip(known, keys, strict=True))
        return sum(int((axis_indices >= 0).sum()) for axis_indices in indices)

    has_known_label = any(count_known(asked.cells[:1], keys) for keys in ([0, 1], [1, 0]))
    has_digit = any(re.search(r"\d", cell) for cell in first_row[:2])
    header_rows = 1 if not has_known_label and not has_digit and is_word(first_row[1]) else 0
    known_in_order, known_if_swapped = (
        count_known(asked.cells[header_rows : header_rows + _SAMPLE_ROWS], keys) for keys in ([0, 1], [1, 0])
    )
    # If the table has no header, the user cannot confirm the order by name, yet may be asking for new ids.
    # So the order is then refused only if no label at all matches.
    is_swapped = known_if_swapped > known_in_order and (names is not None or known_in_order == 0)
    advice = (
        f"Give it the header {','.join(names)!r}, in its order." if names else "Put the row, then the column first."
    )
    is_clear = not is_swapped and not (header_rows and names and len(first_row) > 2)
    require(is_clear, f"Cannot tell which columns of {asked.path} hold the row and the column. {advice}")
    return header_rows, [0, 1]


def _loose_key(label: str) -> object:
    """Return a key that ignores spelling: the label's exact value if it is a number, or else its case-folded text."""
    number = plain_number(label, "point") or plain_number(label, "comma")
    return _EXACT.create_decimal(number) if number else label.strip().casefold()
