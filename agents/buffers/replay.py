"""Raw steps in a ring. Nothing in it depends on a discount, a statistic or a network."""

from typing import Any

import numpy as np

from curvrl.envs.pool.rollout import Rollout, is_cut
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.batches import each, row

MOST_BYTES = 2_000_000_000
_SEARCHED_AT_ONCE = 4096


class ReplayBuffer:
    """A row is an observation with the step that was taken from it, whose outcome lies `gaps` rows later.

    Rows are numbered for ever. Those with no gap only follow others: an episode's last observation, or a world's
    latest. They are overwritten oldest first, so no step outlives its outcome.

    Attributes:
        columns: an array, or a structure of them, for each thing that a row holds.
        first, total: the numbers of the oldest row that is there, and of the next.
        outdated: the number of the oldest rows, which are no longer sampled.
        recent: the rows of the last rollouts, time by world, oldest first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.clear()

    def clear(self, first: int = 0) -> None:
        """Drop all rows, and number the next one `first`."""
        self.capacity = 0
        self.first = self.total = first
        self.outdated = 0
        self.columns: dict[str, Any] = {}
        self.recent: list[np.ndarray] = []
        self.latest = np.zeros(0, int)  # each world's row, which its next step will fill

    def __len__(self) -> int:
        return self.total - self.first

    def read(self, name: str, rows: np.ndarray) -> Any:
        """None for what the environment does not have."""
        if name not in self.columns:
            return None
        places = rows % self.capacity
        return each(lambda column: column.take(places, 0), self.columns[name])

    def write(self, rows: np.ndarray, **values: Any) -> None:
        places = rows % self.capacity
        for name, given in values.items():
            if name not in self.columns:
                self.columns[name] = each(lambda part: _column(self.capacity, part, rows.ndim), given)
                if name == "masks":  # rows that came without any, such as demonstrations, allow all
                    self.columns[name].fill(True)
            each(lambda column, part: column.__setitem__(places, part), self.columns[name], given)

    def after(self, rows: np.ndarray) -> np.ndarray:
        """The rows of their outcomes; themselves where they are no steps."""
        return rows + self.columns["gaps"].take(rows % self.capacity)

    def usable_after(self, rows: np.ndarray) -> np.ndarray:
        """As `after`, but without the steps whose outcome has an unknown mask, and so cannot be valued."""
        following = self.after(rows)
        if "masks" not in self.columns:
            return following
        is_usable = self.read("masks", following).any(-1) | self.read("terminated", rows)
        return np.where(is_usable, following, rows)

    def unrewarded_start(self) -> int:
        """The number of rows before the first reward that is not 0."""
        for start in range(self.first, self.total, _SEARCHED_AT_ONCE):
            rewards = self.read("rewards", np.arange(start, min(start + _SEARCHED_AT_ONCE, self.total)))
            if rewards.any():
                return start + int(rewards.nonzero()[0][0]) - self.first
        return len(self)

    def add(self, rollout: Rollout, recent: int, **more: np.ndarray) -> None:
        """Keep it and `recent` rollouts before it whole, whatever the size. `more` are further columns of its steps."""
        steps, worlds = rollout.rewards.shape
        ends = tuple(np.array([ending[axis] for ending in rollout.endings], int) for axis in (0, 1))
        goes_on = self._goes_on_in(rollout)
        self.recent = self.recent[-recent:] if recent else []
        start = self.total - worlds * goes_on
        rows = start + np.arange((steps + 1) * worlds).reshape(-1, worlds)
        finals = rows[-1, 0] + np.arange(len(ends[0]))
        rows[-1] += len(finals)
        observations = rollout.observations
        states = rollout.states * ~np.vstack([np.zeros(worlds, bool), rollout.dones | rollout.idle])[..., None]
        told = {"actions": rollout.actions, "log_probs": rollout.log_probs, "rewards": rollout.rewards, **more}
        told |= {} if rollout.masks is None else {"masks": rollout.masks}
        self.extend(
            int(rows[-1, -1]) + 1,
            min([start, *(own[0, 0] for own in self.recent)]),
            row_bytes(observations, states, *told.values()),
        )

        following = rows[1:].copy()
        terminated = rollout.dones.copy()
        following[ends] = finals
        terminated[ends] = [not is_cut(info) for _, _, info in rollout.endings]
        self.write(rows, observations=observations, states=states)
        self.write(rows[:-1], gaps=np.int32((following - rows[:-1]) * ~rollout.idle), terminated=terminated, **told)
        if len(finals):
            lasts = [info.get("terminal_observation") for _, _, info in rollout.endings]
            lasts = [
                row(each(lambda part, at=at: part[at], observations), own) if last is None else last
                for last, at, own in zip(lasts, *ends, strict=True)
            ]
            seen = each(lambda like, *parts: np.reshape(parts, (-1, *like.shape[2:])), observations, *lasts)
            self.write(finals, observations=seen, states=rollout.states[1:][ends])
        if rollout.masks is not None:  # a mask that allows nothing is one that is unknown
            self.write(np.concatenate([finals, rows[-1]]), masks=False)
            for final, (_, _, info) in zip(finals, rollout.endings, strict=True):
                if self.size and TERMINAL_MASK in info:  # only Q's targets read it
                    self.write(np.array([final]), masks=info[TERMINAL_MASK])
        self.recent.append(rows[:-1])
        self.latest = rows[-1]

    def extend(self, total: int, oldest: int, row_size: int) -> None:
        """Make blank rows up to `total`, and room for all from `oldest` on."""
        wanted = max(min(self.size, MOST_BYTES // row_size), total - oldest)
        if wanted > self.capacity:
            kept = np.arange(self.first, self.total)
            old = {name: self.read(name, kept) for name in self.columns}
            self.capacity = wanted + (wanted // 8 if wanted > self.size else 0)
            self.columns = {}
            self.write(kept, **old)
        new = np.arange(max(self.total, total - self.capacity), total)
        self.write(new, gaps=np.zeros(len(new), np.int32))
        if "masks" in self.columns:
            self.write(new, masks=True)
        self.total, self.first = total, max(self.first, total - self.capacity)

    def _goes_on_in(self, rollout: Rollout) -> bool:
        """Whether the worlds are where the last rollout left them."""
        if len(self.latest) != rollout.rewards.shape[1] or self.latest[-1] != self.total - 1:
            return False
        same: list[bool] = []
        left = self.read("observations", self.latest)
        each(lambda old, new: same.append(np.array_equal(old, new[0].astype(old.dtype))), left, rollout.observations)
        return all(same)


def row_bytes(*columns: Any, axes: int = 2) -> int:
    sizes = [8]
    each(lambda part: sizes.append(_column(1, part, axes).nbytes), columns)
    return sum(sizes)


def _column(length: int, like: np.ndarray, axes: int) -> np.ndarray:
    """Its pages are mapped as it fills. The networks compute in single precision."""
    return np.zeros((length, *like.shape[axes:]), np.float32 if like.dtype.kind == "f" else like.dtype)
