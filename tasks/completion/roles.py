"""Detect whether a table is long, and which of its columns hold the row label, the column label and the value.

Those three columns are the "roles". The two that hold labels are the "keys".
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from curvrl.errors import UserError, require, unknown_name
from curvrl.tasks.completion.numbers import is_word, rough_value
from curvrl.tasks.completion.quantities import is_text
from curvrl.tasks.completion.sheet import Sheet

_VALUE_NAMES = ("value", "rating", "score")
_KEY_NAMES = ("user", "customer", "item", "movie", "film", "product", "row", "col", "column")
_IGNORED_NAMES = ("", "unnamed0", "timestamp")  # pandas writes its index under no name
_COUNTER_NAMES = ("id", "index", "no", "nr")
_SAMPLE_ROWS = 2000
_TEXT_SAMPLE_ROWS = 50


def plain_name(cell: str) -> str:
    """Normalise a column's name, so that `User ID`, `user_id` and `users` all become `user`."""
    return re.sub(r"(?<=..)(ids?|s)$", "", re.sub(r"[\W_]", "", cell.casefold()))


def is_key_name(cell: str) -> bool:
    """Whether the name is a usual one for a long table's label column, such as `user` or `item`."""
    return plain_name(cell) in _KEY_NAMES


def is_long(sheet: Sheet) -> bool:
    """Whether the table is long: two columns hold labels that repeat, and together identify each line.

    Raises UserError if the layout is ambiguous.
    """
    if sheet.cells.shape[1] < 3 or len(sheet.cells) < 3:
        return False
    (*keys, value_column), _ = _likely_roles(sheet)
    has_value_name = plain_name(sheet.cells[0, value_column]) in _VALUE_NAMES
    is_narrow = sheet.cells.shape[1] <= 4
    if is_narrow and sheet.separator == "::":
        return True
    if (has_value_name or is_narrow) and all(map(is_key_name, sheet.cells[0, keys])):
        return True
    body = sheet.cells[1:]
    stride = math.ceil(len(body) / _SAMPLE_ROWS)
    sample = body[::stride]
    for key in keys:
        # A label is a word or a whole number.
        label_count = sum(bool(cell.strip()) and (rough_value(cell) or 0) % 1 == 0 for cell in sample[:, key])
        if label_count < 0.9 * len(sample) or len(set(body[:, key])) > 0.75 * len(body):
            return False
    if has_value_name:
        return True
    other_columns = np.delete(sample[:, : _SAMPLE_ROWS // 20], keys, axis=1).T
    numeric = [column for column in other_columns if any(rough_value(cell) is not None for cell in column)]
    ids = set(sample[:, keys].flat)
    if len(numeric) > 1 and all(2 * sum(cell in ids for cell in column) > len(column) for column in numeric):
        return False  # the same few ratings in every column
    has_gaps = any(sheet.codes.marks_gap(cell) for column in numeric for cell in column)
    keys_are_words = 2 * sum(map(is_word, sample[:, keys[1]])) > len(sample)
    keys_identify_lines = len(set(zip(*body[:, keys].T, strict=True))) >= 0.8 * len(body)
    if (keys_are_words or keys_identify_lines) and (len(numeric) <= 1 or not has_gaps):
        return True
    require(
        (has_gaps or len(numeric) > 2) and not keys_identify_lines,
        f"{sheet.path} may be a matrix, or lines of row, column and value. Give --layout wide or long.",
    )
    return False


def find_roles(sheet: Sheet, given: Sequence[str] | None) -> list[int]:
    """Return the indices of the row-label, column-label and value columns.

    `given` is --columns: their names, or their numbers from 1. If it is None, they are detected.
    """
    if given is None:
        roles, is_sure = _likely_roles(sheet)
        require(is_sure, f"{sheet.path} has several columns that may hold ids. Give --columns ROW COLUMN VALUE.")
        return roles
    roles = [find_column(sheet, name) for name in given]
    require(len(set(roles)) == len(roles) == 3, "--columns takes three different columns: ROW COLUMN VALUE.")
    return roles


def find_column(sheet: Sheet, name: str) -> int:
    """Return the index of the column with this name, or with this number counting from 1."""
    names = [cell.strip().casefold() for cell in sheet.cells[0]]
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    if names.count(name.casefold()) != 1:
        raise unknown_name("column", name, sheet.cells[0])
    return names.index(name.casefold())


def has_long_header(sheet: Sheet, roles: Sequence[int]) -> bool:
    """Detect whether a long table's first row is a header. Raises UserError if that is ambiguous."""
    first_row = sheet.cells[0]
    (*keys, value_column) = roles
    value_is_word = is_word(first_row[value_column]) and not sheet.codes.marks_gap(first_row[value_column])
    keys_are_ids = all(
        rough_value(first_row[key]) is not None or first_row[key] in sheet.cells[1:, key] for key in keys
    )
    is_numbered = [cell.strip() for cell in first_row] == [
        str(column) for column in range(len(first_row))
    ]  # as by pandas
    if (value_is_word and keys_are_ids) or is_numbered:
        raise UserError(f"{sheet.place(0)} may be a header or values. Give --header or --no-header.")
    return value_is_word


def _likely_roles(sheet: Sheet) -> tuple[list[int], bool]:
    """Guess the roles. Also return whether the guess is certain, because no other column could as well be a key."""
    first_row = sheet.cells[0]
    names = [plain_name(cell) for cell in first_row]
    columns = list(range(len(names)))
    if all(is_word(cell) for cell in first_row if cell.strip()):
        remaining = [column for column in columns if names[column] not in _IGNORED_NAMES]
        if len(remaining) >= 3:
            columns = remaining
        remaining = [column for column in columns if names[column] not in _COUNTER_NAMES]
        first_is_unique = len(set(sheet.cells[:, columns[0]])) == len(sheet.cells)
        if len(remaining) >= 3 and first_is_unique:
            columns = remaining

    def holds_text(column: int) -> bool:
        return is_text([cell for cell in sheet.cells[1:_TEXT_SAMPLE_ROWS, column] if not sheet.codes.marks_gap(cell)])

    first_numeric = next((column for column in columns[2:] if not holds_text(column)), columns[2])
    value_column = next((column for column in columns if names[column] in _VALUE_NAMES), first_numeric)
    keys = [column for column in columns if column != value_column]
    if len(named_keys := [key for key in keys if is_key_name(first_row[key])]) == 2:
        return [*named_keys, value_column], True
    return [*keys[:2], value_column], len(keys) == 2 or keys[2] > value_column
