"""Opponents for PettingZoo's tic-tac-toe and Connect Four. Each chooses at random among its best moves."""

from functools import cache
from typing import Any

import numpy as np

Cells = frozenset[int]


class Minimax:
    """Looks `depth` moves ahead in a game of `length` in a row, and values only wins and losses.

    Args:
        has_gravity: whether an action is a column, in which the piece falls. Otherwise it is a cell.
    """

    def __init__(self, shape: tuple[int, int], length: int, depth: int, has_gravity: bool, seed: int = 0) -> None:
        self._height, self._width = shape
        self._depth = depth
        self._has_gravity = has_gravity
        self._rng = np.random.default_rng(seed)
        lines = [
            frozenset((row + step * down) * self._width + column + step * right for step in range(length))
            for row, column in np.ndindex(shape)
            for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
            if row + (length - 1) * down < self._height and 0 <= column + (length - 1) * right < self._width
        ]
        self._lines_through = [[line for line in lines if cell in line] for cell in range(self._height * self._width)]
        self._move_values = cache(self._move_values)

    def __call__(self, observation: dict[str, Any]) -> int:
        mine, theirs = (frozenset(np.flatnonzero(observation["observation"][..., side]).tolist()) for side in (0, 1))
        values = self._move_values(mine, theirs, self._depth)
        cell = self._rng.choice([cell for cell, value in values.items() if value == max(values.values())])
        return int(cell % self._width if self._has_gravity else cell)

    def _move_values(self, mine: Cells, theirs: Cells, depth: int) -> dict[int, int]:
        """1, 0 or -1 for each cell that the mover can take."""
        values = {}
        for cell in self._open_cells(mine | theirs):
            after = mine | {cell}
            if any(line <= after for line in self._lines_through[cell]):
                values[cell] = 1
            else:
                replies = self._move_values(theirs, after, depth - 1) if depth > 1 else {}
                values[cell] = -max(replies.values(), default=0)
        return values

    def _open_cells(self, taken: Cells) -> list[int]:
        size = self._height * self._width
        free = [cell for cell in range(size) if cell not in taken]
        if not self._has_gravity:
            return free
        return [cell for cell in free if cell + self._width >= size or cell + self._width in taken]


def perfect_tic_tac_toe() -> Minimax:
    return Minimax((3, 3), 3, depth=9, has_gravity=False)


def shallow_connect_four() -> Minimax:
    """It takes a win that is there, and never allows one if it can help it."""
    return Minimax((6, 7), 4, depth=2, has_gravity=True)
