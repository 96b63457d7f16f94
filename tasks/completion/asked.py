"""A file that lists the cells to predict, matched to a long table's columns and labels."""

import decimal
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from curvrl.errors import require
from curvrl.tasks.completion.numbers import is_word, plain_number
from curvrl.tasks.completion.roles import plain_name
from curvrl.tasks.completion.sheet import Sheet

_SAMPLE = 2000
_EXACT = decimal.Context(prec=200)  # a float would confuse long ids


def find_labels(known: pd.Index, labels: np.ndarray) -> np.ndarray:
    """Each label's place, or -1. Failing an exact match, `7.0` finds `007` and `Ann` finds `ann`, if it is alone."""
    places = known.get_indexer([label.strip() for label in labels])
    if len(lost := np.flatnonzero(places < 0)):
        loose: dict[object, int] = {}
        for place, key in enumerate(map(_loosely, known)):
            loose[key] = -1 if key in loose else place
        places[lost] = [loose.get(_loosely(labels[line]), -1) for line in lost]
    return places


def find_lookalikes(known: pd.Index) -> tuple[str, str] | None:
    """Two labels that differ only in their spelling."""
    first: dict[object, str] = {}
    pairs = ((first.setdefault(_loosely(label), label), label) for label in known)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def read_asked(asked: Sheet, names: Sequence[str] | None, known: Sequence[pd.Index]) -> tuple[int, list[int]]:
    """The number of header rows, and the columns of the row and the column, which the table calls `names`."""
    first = asked.cells[0]
    own = [plain_name(cell) for cell in first]
    found = [own.index(name) if name and name in own else None for name in map(plain_name, names or ("", ""))]
    spare = [column for column in range(len(own)) if column not in found and first[column].strip()]
    if found[0] != found[1] and (None not in found or len(spare) == 1):
        return 1, [spare[0] if column is None else column for column in found]

    def count_known(lines: np.ndarray, keys: Sequence[int]) -> int:
        return sum(int((find_labels(own, lines[:, key]) >= 0).sum()) for own, key in zip(known, keys, strict=True))

    is_header = not any(count_known(asked.cells[:1], keys) for keys in ([0, 1], [1, 0]))
    top = int(is_header and not any(re.search(r"\d", cell) for cell in first[:2]) and is_word(first[1]))
    straight, swapped = (count_known(asked.cells[top : top + _SAMPLE], keys) for keys in ([0, 1], [1, 0]))
    # Without names there is no other way to ask for new ids, so only a total mismatch is refused.
    is_swapped = swapped > straight and (names is not None or straight == 0)
    advice = (
        f"Give it the header {','.join(names)!r}, in its order." if names else "Put the row, then the column first."
    )
    is_clear = not is_swapped and not (top and names and len(first) > 2)
    require(is_clear, f"Cannot tell which columns of {asked.path} hold the row and the column. {advice}")
    return top, [0, 1]


def _loosely(label: str) -> object:
    number = plain_number(label, "point") or plain_number(label, "comma")
    return _EXACT.create_decimal(number) if number else label.strip().casefold()
