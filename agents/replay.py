"""Raw transitions of a few steps each, in one ring of bounded size, and its files."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from curvrl.agents.experience import time_limits
from curvrl.common.files import atomic_write
from curvrl.envs.pool.shard import Rollout
from curvrl.errors import UserError

MOST_BYTES = 2_000_000_000
_LONG = 300_000  # rows, from which on the newest quarter gives half of a sample
_FILE = re.compile(r"replay-(\d+)-(\d+)\.npy")


class Transitions(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # discounted and summed, up to the following observation
    discounts: np.ndarray  # of the following observation's value; 0 after a termination
    following: np.ndarray


class Replay:
    """A row is an observation, an action, a reward, a discount, and how many rows later its following observation is.

    That is 0 in rows that only follow others. Rows are overwritten oldest first, so none outlives its follower.
    """

    def __init__(self, observed: int, actions: int, size: int) -> None:
        width = observed + actions + 3
        self._rows = np.zeros((min(size, MOST_BYTES // (4 * width)), width), np.float32)  # paged in as it fills
        self._observed = observed
        self.first = self.total = self._saved = 0  # counts of all rows that were ever added

    def __len__(self) -> int:
        return min(self.total - self.first, len(self._rows))

    def add(self, rollout: Rollout, gamma: float, span: int) -> None:
        """A transition takes `span` steps, or fewer where its episode or the rollout ends."""
        steps, worlds = rollout.rewards.shape
        cuts, last = time_limits(rollout)
        places = np.arange(steps * worlds).reshape(steps, worlds)
        after, goes_on = places + worlds, ~rollout.dones
        after[cuts], has_value = (steps + 1) * worlds + np.arange(len(cuts[0])), goes_on.copy()
        has_value[cuts] = True
        rewards, discounts, following = rollout.rewards.copy(), gamma * has_value, after.copy()
        for _ in range(span - 1):  # one step more: this step, and then the next one's transition
            longer = goes_on[:-1]
            rewards[:-1] = rollout.rewards[:-1] + longer * gamma * rewards[1:]
            discounts[:-1] = np.where(longer, gamma * discounts[1:], gamma * has_value[:-1])
            following[:-1] = np.where(longer, following[1:], after[:-1])
        gaps = (following - places) * (True if rollout.idle is None else ~rollout.idle)

        observations = np.concatenate([*rollout.observations[:-1], last])
        rows = np.zeros((len(observations), self._rows.shape[1]), np.float32)
        rows[:, : self._observed] = observations.reshape(len(rows), -1)
        columns = [column.reshape(places.size, -1) for column in (rollout.actions, rewards, discounts, gaps)]
        rows[: places.size, self._observed :] = np.hstack(columns)
        self._append(rows)

    def sample(self, count: int, random: np.random.Generator) -> Transitions:
        """The longer the replay, the more it favours new rows, which would otherwise drown in it."""
        places, power = np.zeros(0, int), 1 + min(len(self) / _LONG, 1)
        while len(places) < count:
            ages = (len(self) * random.random(2 * count) ** power).astype(int)
            drawn = (self.total - 1 - ages) % len(self._rows)
            places = np.concatenate([places, drawn[self._rows[drawn, -1] > 0]])[:count]
        rows, seen = self._rows[places], self._observed
        following = self._rows[(places + rows[:, -1].astype(int)) % len(self._rows), :seen]
        return Transitions(rows[:, :seen], rows[:, seen:-3], rows[:, -3], rows[:, -2], following)

    def save(self, folder: Path) -> None:
        """Write the rows that are new, and remove our files whose rows are all gone or belong to a lost future."""
        start = max(self._saved, self.total - len(self))
        for first, end, path in _files(folder):
            if end <= self.total - len(self._rows) or first >= self._saved:
                path.unlink()
        if start < self.total:
            with atomic_write(folder / f"replay-{start}-{self.total}.npy") as file:
                np.save(file, self._rows[np.arange(start, self.total) % len(self._rows)])
        self._saved = self.total

    def load(self, folder: Path) -> None:
        """Fill the ring from the unbroken row of files that ends at `total`."""
        starts, chain, reached = {end: (first, path) for first, end, path in _files(folder)}, [], self.total
        while reached in starts:
            reached, path = starts[reached]
            chain.append(path)
        self.first = self.total = reached
        for path in reversed(chain):
            try:
                self._append(np.load(path))
            except (EOFError, ValueError) as error:
                raise UserError(f"{path} is damaged. Delete it, and the run goes on with less replay.") from error
        self._saved = self.total

    def skip_to(self, total: int) -> None:
        """Be empty, as if `total` rows had come and gone."""
        self.first = self.total = self._saved = total

    def _append(self, rows: np.ndarray) -> None:
        self._rows[np.arange(self.total, self.total + len(rows)) % len(self._rows)] = rows
        self.total += len(rows)


def _files(folder: Path) -> list[tuple[int, int, Path]]:
    return [(int(named[1]), int(named[2]), path) for path in folder.iterdir() if (named := _FILE.fullmatch(path.name))]
