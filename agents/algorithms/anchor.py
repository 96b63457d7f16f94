"""What keeps an inherited actor near its own first actions, while a young Q would lead it astray."""

from dataclasses import dataclass

import numpy as np

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.recipe.schedule import Schedule

_FIRST_WEIGHT, _SAMPLES = 20.0, 20_000  # as a multiple of Q's slopes; and how soon it is gone, in a run that long


@dataclass
class Anchor:
    """The rows of the replay that it played while it waited. Both are 0 where there are none."""

    start: int = 0
    end: int = 0

    def rows(self, buffer: ReplayBuffer, count: int, schedule: Schedule, random: np.random.Generator) -> np.ndarray:
        """Up to `count` of those steps."""
        if schedule.is_waiting:
            self.start, self.end = self.start if self.end else int(buffer.recent[-1].min()), buffer.total
        if not (buffer.first <= self.start < self.end <= buffer.total and self._weight(buffer, schedule)):
            self.start = self.end = 0
            return np.zeros(0, int)
        rows = random.integers(self.start, self.end, count)
        return rows[buffer.after(rows) > rows]

    def pull(self, misses: np.ndarray, slopes: np.ndarray, buffer: ReplayBuffer, schedule: Schedule) -> np.ndarray:
        """Slopes toward the replayed actions (Fujimoto and Gu, A Minimalist Approach to Offline RL)."""
        ratio = np.square(slopes).mean() / max(np.square(misses).mean(), 1e-12)
        return self._weight(buffer, schedule) * np.sqrt(ratio) * misses

    def _weight(self, buffer: ReplayBuffer, schedule: Schedule) -> float:
        return _FIRST_WEIGHT * max(1 - max((buffer.total - self.end) / _SAMPLES, schedule.progress), 0) ** 2
