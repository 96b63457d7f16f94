"""A ring buffer of raw transitions. Nothing in it depends on a discount, a statistic or a network."""

import pickle
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from curvrl.agents.buffers.frames import FrameColumn
from curvrl.envs.pool.rollout import Rollout, is_truncated
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.batches import map_arrays, row

MOST_BYTES = 2_000_000_000
_SEARCH_CHUNK_ROWS = 4096
_DICT_BYTES = 300  # of a small dict and its values, beyond their data


class ReplayBuffer:
    """Stores each observation once, in a row with the step taken from it. The next one lies `gaps` rows later.

    Row numbers only grow, and row `n` is stored at `n % capacity`. A row whose gap is 0 is no transition, only a next
    observation: an episode's last, or an environment's latest. Rows are overwritten oldest first, so no transition
    outlives its next observation.

    Args:
        mask_columns: where the entries of an environment's own action mask go in a stored one.

    Attributes:
        buffer_size: the number of rows to keep. It is 0 for the on-policy learner, which keeps only recent rollouts.
        columns: for each field of a row, an array or a nested structure of arrays. Frames are in a `FrameColumn`.
        first, total: the numbers of the oldest stored row, and of the next row to be added.
        outdated: how many of the oldest rows are no longer sampled.
        recent: the row numbers of the last rollouts, each `(steps, envs)`, oldest first.
    """

    def __init__(self, buffer_size: int, mask_columns: np.ndarray | slice = slice(None)) -> None:
        self._mask_columns = mask_columns
        self.buffer_size = buffer_size
        self.clear()

    def clear(self, first: int = 0) -> None:
        """Drop all rows, and number the next one `first`."""
        self.capacity = 0
        self._row_size = 0
        self.first = self.total = first
        self.outdated = 0
        self.columns: dict[str, Any] = {}
        self.recent: list[np.ndarray] = []
        self.latest = np.zeros(0, int)  # each environment's latest row, which its next step will fill

    def __len__(self) -> int:
        return self.total - self.first

    @property
    def is_full(self) -> bool:
        """Whether it is within a hundredth of its number of rows, or of `MOST_BYTES`."""
        return len(self) >= 0.99 * (self.capacity or 1) or self._stored_bytes() >= 0.99 * MOST_BYTES

    def size(self) -> int:
        """As in SB3, the number of stored transitions."""
        rows = np.arange(self.first, self.total)
        return int(np.count_nonzero(self.after(rows) > rows)) if len(rows) else 0

    def read(self, name: str, rows: np.ndarray) -> Any:
        """A column's values at these row numbers. None if there is no such column, such as masks or costs."""
        if name not in self.columns:
            return None
        slots = rows % self.capacity
        return map_arrays(lambda column: column.take(slots, 0), self.columns[name])

    def read_packed(self, name: str, rows: np.ndarray) -> Any:
        """As `read`, for a file: frames come as `FrameColumn.packed` gives them."""
        slots = rows % self.capacity
        return map_arrays(
            lambda column: column.packed(slots) if isinstance(column, FrameColumn) else column.take(slots, 0),
            self.columns[name],
        )

    def write(self, rows: np.ndarray, **values: Any) -> None:
        """Set the named columns at these row numbers, and create any column that is new."""
        slots = rows % self.capacity
        for name, value in values.items():
            if name not in self.columns:
                self.columns[name] = map_arrays(partial(self._new_column, name, axes=rows.ndim), value)
                if name == "masks":  # rows that came without any, such as demonstrations, allow all actions
                    self.columns[name].fill(True)
            map_arrays(lambda column, part: column.__setitem__(slots, part), self.columns[name], value)

    def after(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the next observations. A row that is no transition maps to itself."""
        return rows + self.columns["gaps"].take(rows % self.capacity)

    def usable_after(self, rows: np.ndarray) -> np.ndarray:
        """As `after`, but a row also maps to itself if its next action mask is unknown, so that it has no target."""
        next_rows = self.after(rows)
        if "masks" not in self.columns:
            return next_rows
        is_usable = self.read("masks", next_rows).any(-1) | self.read("terminated", rows)
        return np.where(is_usable, next_rows, rows)

    def unrewarded_start(self) -> int:
        """The number of rows before the first reward that is not 0."""
        for start in range(self.first, self.total, _SEARCH_CHUNK_ROWS):
            rewards = self.read("rewards", np.arange(start, min(start + _SEARCH_CHUNK_ROWS, self.total)))
            if rewards.any():
                return start + int(rewards.nonzero()[0][0]) - self.first
        return len(self)

    def add(self, rollout: Rollout, recent: int, **extra_columns: np.ndarray) -> None:
        """Add a rollout. It and the `recent` rollouts before it are kept whole, even if they exceed `buffer_size`.

        `extra_columns` are further `(steps, envs)` arrays to store with its transitions.
        """
        steps, n_envs = rollout.rewards.shape
        ends = tuple(np.array([ending[axis] for ending in rollout.endings], int) for axis in (0, 1))
        is_continuation = self._is_continued_by(rollout)
        self.recent = self.recent[-recent:] if recent else []
        # A rollout that continues the last one starts in the rows of that one's latest observations.
        start = self.total - n_envs if is_continuation else self.total
        rows = start + np.arange((steps + 1) * n_envs).reshape(-1, n_envs)
        # The terminal observations go before the latest ones, which must stay the last rows.
        terminal_rows = rows[-1, 0] + np.arange(len(ends[0]))
        rows[-1] += len(terminal_rows)
        observations = rollout.observations
        starts_episode = np.vstack([np.zeros(n_envs, bool), rollout.dones | rollout.idle])
        states = rollout.states * ~starts_episode[..., None]
        fields = {
            "actions": rollout.actions,
            "log_probs": rollout.log_probs,
            "rewards": rollout.rewards,
            **extra_columns,
        }
        if rollout.masks is not None:
            fields["masks"] = rollout.masks
        oldest_needed = min([start, *(earlier_rows[0, 0] for earlier_rows in self.recent)])
        self.extend(int(rows[-1, -1]) + 1, oldest_needed, self.row_bytes(observations, states, *fields.values()))

        next_rows = rows[1:].copy()
        terminated = rollout.dones.copy()
        next_rows[ends] = terminal_rows
        terminated[ends] = [not is_truncated(info) for _, _, info in rollout.endings]
        self.write(rows, observations=observations, states=states)
        if states.size and self.buffer_size:  # they say where a recurrent policy's replayed sequences start
            self.write(rows, ages=self._ages(starts_episode, rows[0] if is_continuation else None))
        gaps = np.int32((next_rows - rows[:-1]) * ~rollout.idle)
        self.write(rows[:-1], gaps=gaps, terminated=terminated, **fields)
        if len(terminal_rows):
            terminal_obs = []
            for step, env, info in rollout.endings:
                obs = info.get("terminal_observation")
                if obs is None:  # the observation before the last step stands in
                    obs = row(map_arrays(itemgetter(step), observations), env)
                terminal_obs.append(obs)
            stacked = map_arrays(
                lambda like, *parts: np.reshape(parts, (-1, *like.shape[2:])), observations, *terminal_obs
            )
            self.write(terminal_rows, observations=stacked, states=rollout.states[1:][ends])
        if rollout.masks is not None:  # an all-False mask marks an unknown one
            self.write(np.concatenate([terminal_rows, rows[-1]]), masks=False)
            for terminal_row, (_, _, info) in zip(terminal_rows, rollout.endings, strict=True):
                if self.buffer_size and np.any(info.get(TERMINAL_MASK)):  # only Q's targets read it
                    mask = np.ones(rollout.masks.shape[-1], bool)
                    mask[self._mask_columns] = info[TERMINAL_MASK]
                    self.write(np.array([terminal_row]), masks=mask)
        self.recent.append(rows[:-1])
        self.latest = rows[-1]
        self.drop_excess_frames(oldest_needed)

    def extend(self, total: int, oldest: int, row_size: int) -> None:
        """Append blank rows up to `total`, and grow the capacity if needed to hold all rows from `oldest` on."""
        needed = max(min(self.buffer_size, MOST_BYTES // row_size), total - oldest)
        if needed > self.capacity:
            stored_rows = np.arange(self.first, self.total)
            old_slots = stored_rows % max(self.capacity, 1)
            self.capacity = needed + (needed // 8 if needed > self.buffer_size else 0)
            new_slots = stored_rows % self.capacity
            self.columns = map_arrays(lambda column: _moved(column, self.capacity, old_slots, new_slots), self.columns)
        self._row_size = row_size
        new_rows = np.arange(max(self.total, total - self.capacity), total)
        self.write(new_rows, gaps=np.zeros(len(new_rows), np.int32))
        for column in self._frame_columns():
            column.release(new_rows % self.capacity)
        if "masks" in self.columns:
            self.write(new_rows, masks=True)
        if "infos" in self.columns:
            self.write(new_rows, infos=None)
        self.total = total
        self.first = max(self.first, total - self.capacity)

    def drop_excess_frames(self, oldest_needed: int) -> None:
        """Drop the oldest rows, up to `oldest_needed`, while their frames take the buffer past `MOST_BYTES`."""
        columns = self._frame_columns()
        excess = self._stored_bytes() - MOST_BYTES
        if not columns or excess <= 0:
            return
        slots = np.arange(self.first, max(oldest_needed, self.first)) % self.capacity
        freed = np.cumsum(sum(column.added_bytes[slots] for column in columns) + self._row_size)
        slots = slots[: np.searchsorted(freed, excess) + 1]
        for column in columns:
            column.release(slots)
        self.first += len(slots)

    def row_bytes(self, *columns: Any, axes: int = 2) -> int:
        """The bytes that one row of these columns takes, but for its frames. Their first `axes` axes count the rows."""
        sizes = [8]

        def add(part: np.ndarray) -> None:
            column = self._new_column("observations", part, axes, length=1)
            sizes.append(
                column.planes.nbytes if isinstance(column, FrameColumn) else column.nbytes + _object_bytes(part)
            )

        map_arrays(add, columns)
        return sum(sizes)

    def _new_column(self, name: str, like: np.ndarray, axes: int, length: int | None = None) -> Any:
        """A column of zeros, whose pages are mapped only as it fills. Floats are float32, as in the networks."""
        shape = like.shape[axes:]
        dtype = np.float32 if like.dtype.kind == "f" else like.dtype
        if self.buffer_size and name == "observations" and FrameColumn.suits(shape, dtype):
            return FrameColumn(length or self.capacity, shape, dtype)
        return np.zeros((length or self.capacity, *shape), dtype)

    def _stored_bytes(self) -> int:
        return len(self) * self._row_size + sum(column.nbytes for column in self._frame_columns())

    def _frame_columns(self) -> list[FrameColumn]:
        columns: list[Any] = []
        map_arrays(columns.append, self.columns.get("observations", ()))
        return [column for column in columns if isinstance(column, FrameColumn)]

    def _ages(self, starts_episode: np.ndarray, continued_rows: np.ndarray | None) -> np.ndarray:
        """Each observation's step in its episode, as `(steps + 1, envs)`. After an interruption it is 0 again."""
        first_ages = 0 if continued_rows is None else self.read("ages", continued_rows)
        steps = np.arange(len(starts_episode))[:, None]
        return (steps - np.maximum.accumulate(np.where(starts_episode, steps, -first_ages))).astype(np.int32)

    def _is_continued_by(self, rollout: Rollout) -> bool:
        """Whether this rollout starts from the observations at which the last one ended."""
        if len(self.latest) != rollout.rewards.shape[1] or self.latest[-1] != self.total - 1:
            return False
        equal: list[bool] = []
        latest = self.read("observations", self.latest)
        map_arrays(
            lambda old, new: equal.append(np.array_equal(old, new[0].astype(old.dtype))), latest, rollout.observations
        )
        return all(equal)


def _moved(column: Any, length: int, old_slots: np.ndarray, new_slots: np.ndarray) -> Any:
    """A column of another length, with the values of some slots in others."""
    if isinstance(column, FrameColumn):
        return column.moved(length, old_slots, new_slots)
    moved = np.zeros((length, *column.shape[1:]), column.dtype)
    moved[new_slots] = column[old_slots]
    return moved


def _object_bytes(column: np.ndarray) -> int:
    """Roughly the bytes behind each entry of a column of dicts, judged by the first."""
    return _DICT_BYTES + len(pickle.dumps(column.flat[0])) if column.dtype == object and column.size else 0
