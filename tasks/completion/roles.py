"""Whether a table is long, and which of its columns hold the row, the column and the value."""

import re
from collections.abc import Sequence

import numpy as np

from curvrl.errors import UserError, require, unknown_name
from curvrl.tasks.completion.numbers import is_word, rough_value
from curvrl.tasks.completion.quantities import is_text
from curvrl.tasks.completion.sheet import Sheet

_VALUE_NAMES = ("value", "rating", "score")
_KEY_NAMES = ("user", "customer", "item", "movie", "film", "product", "row", "col", "column")
_SPARE_NAMES = ("", "unnamed0", "timestamp")  # pandas writes its index under no name
_COUNTER_NAMES = ("id", "index", "no", "nr")
_SAMPLE = 2000
_FEW = 50


def plain_name(cell: str) -> str:
    """A column's name, such that `User ID`, `user_id` and `users` are all `user`."""
    return re.sub(r"(?<=..)(ids?|s)$", "", re.sub(r"[\W_]", "", cell.casefold()))


def is_key_name(cell: str) -> bool:
    return plain_name(cell) in _KEY_NAMES


def is_long(sheet: Sheet) -> bool:
    """Whether two columns are labels that recur, and together name each line."""
    if sheet.cells.shape[1] < 3 or len(sheet.cells) < 3:
        return False
    (*keys, value), _ = _likely_roles(sheet)
    is_named = plain_name(sheet.cells[0, value]) in _VALUE_NAMES
    is_narrow = sheet.cells.shape[1] <= 4
    if (is_narrow and sheet.separator == "::") or (
        (is_named or is_narrow) and all(map(is_key_name, sheet.cells[0, keys]))
    ):
        return True
    body = sheet.cells[1:]
    sample = body[:: -(-len(body) // _SAMPLE)]
    for key in keys:
        labels = sum(bool(cell.strip()) and (rough_value(cell) or 0) % 1 == 0 for cell in sample[:, key])
        if labels < 0.9 * len(sample) or len(set(body[:, key])) > 0.75 * len(body):
            return False
    if is_named:
        return True
    rest = np.delete(sample[:, : _SAMPLE // 20], keys, axis=1).T
    numeric = [column for column in rest if any(rough_value(cell) is not None for cell in column)]
    ids = set(sample[:, keys].flat)
    if len(numeric) > 1 and all(2 * sum(cell in ids for cell in column) > len(column) for column in numeric):
        return False  # the same few ratings in every column
    has_gaps = any(sheet.codes.marks_gap(cell) for column in numeric for cell in column)
    are_words = 2 * sum(map(is_word, sample[:, keys[1]])) > len(sample)
    name_each_line = len(set(zip(*body[:, keys].T, strict=True))) >= 0.8 * len(body)
    if (are_words or name_each_line) and (len(numeric) <= 1 or not has_gaps):
        return True
    require(
        (has_gaps or len(numeric) > 2) and not name_each_line,
        f"{sheet.path} may be a matrix, or lines of row, column and value. Give --layout wide or long.",
    )
    return False


def find_roles(sheet: Sheet, given: Sequence[str] | None) -> list[int]:
    """The columns of the row, the column and the value. `given` has their names, or their numbers from 1."""
    if given is None:
        roles, is_sure = _likely_roles(sheet)
        require(is_sure, f"{sheet.path} has several columns that may hold ids. Give --columns ROW COLUMN VALUE.")
        return roles
    roles = [find_column(sheet, name) for name in given]
    require(len(set(roles)) == len(roles) == 3, "--columns takes three different columns: ROW COLUMN VALUE.")
    return roles


def find_column(sheet: Sheet, name: str) -> int:
    """By its name, or by its number from 1."""
    names = [cell.strip().casefold() for cell in sheet.cells[0]]
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    if names.count(name.casefold()) != 1:
        raise unknown_name("column", name, sheet.cells[0])
    return names.index(name.casefold())


def has_long_header(sheet: Sheet, roles: Sequence[int]) -> bool:
    first = sheet.cells[0]
    (*keys, value) = roles
    is_named = is_word(first[value]) and not sheet.codes.marks_gap(first[value])
    are_ids = all(rough_value(first[key]) is not None or first[key] in sheet.cells[1:, key] for key in keys)
    is_numbered = [cell.strip() for cell in first] == [str(column) for column in range(len(first))]  # as by pandas
    if (is_named and are_ids) or is_numbered:
        raise UserError(f"{sheet.place(0)} may be a header or values. Give --header or --no-header.")
    return is_named


def _likely_roles(sheet: Sheet) -> tuple[list[int], bool]:
    """The roles, and whether no other column could as well be the row or the column."""
    top = sheet.cells[0]
    names = [plain_name(cell) for cell in top]
    columns = list(range(len(names)))
    if all(is_word(cell) for cell in top if cell.strip()):
        for spare in (_SPARE_NAMES, _COUNTER_NAMES):
            kept = [column for column in columns if names[column] not in spare]
            is_counter = len(set(sheet.cells[:, columns[0]])) == len(sheet.cells)
            columns = kept if len(kept) >= 3 and (spare is _SPARE_NAMES or is_counter) else columns
    given = (
        (own, [cell for cell in sheet.cells[1:_FEW, own] if not sheet.codes.marks_gap(cell)]) for own in columns[2:]
    )
    third = next((own for own, cells in given if not is_text(cells)), columns[2])
    value = next((column for column in columns if names[column] in _VALUE_NAMES), third)
    keys = [column for column in columns if column != value]
    if len(named := [key for key in keys if is_key_name(top[key])]) == 2:
        return [*named, value], True
    return [*keys[:2], value], len(keys) == 2 or keys[2] > value
