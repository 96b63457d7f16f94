"""Reads goals from the replay buffer. A batch of goals is an array, or a dict of such arrays, with a row for each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.envs.worlds.batches import map_arrays

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
_MAX_STEPS_AHEAD = 64  # how far ahead a relabelled goal may lie
_REACHED_SHARE = 0.01  # a goal is reached within this share of the mean distance to the real goals


@dataclass(frozen=True)
class FrameStacks:
    """The frame stacks between the environment and the agent, which stack the goals too.

    Attributes:
        new_axis: the frames that Gymnasium's `FrameStackObservation` puts on a new first axis, or 0.
        last_axis: the frames that SB3's `VecFrameStack` then joins along the last axis.
    """

    new_axis: int = 0
    last_axis: int = 1

    def newest(self, stacked: np.ndarray) -> np.ndarray:
        """Each row's newest frame, which is what the environment's own methods take."""
        if self.last_axis > 1:
            stacked = stacked[..., -(stacked.shape[-1] // self.last_axis) :]
        return stacked[:, -1] if self.new_axis else stacked

    def repeated(self, frames: np.ndarray) -> np.ndarray:
        """Each row as the agent observes it when it does not change."""
        if self.new_axis:
            frames = frames[:, None].repeat(self.new_axis, 1)
        return np.tile(frames, self.last_axis) if self.last_axis > 1 else frames


def has_goal_keys(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def stored_goals(buffer: ReplayBuffer, key: str, rows: np.ndarray, stacks: FrameStacks) -> Any:
    """The achieved or the desired goals of these rows' observations, without frame stacking."""
    slots = rows % buffer.capacity
    return map_arrays(lambda column: stacks.newest(column.take(slots, 0)), buffer.columns["observations"][key])


def later_rows(buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, that of its next observation or of a later one of its episode, drawn uniformly."""
    chain = [buffer.after(rows)]
    while len(chain) < _MAX_STEPS_AHEAD and ((further := buffer.after(chain[-1])) > chain[-1]).any():
        chain.append(further)
    candidates = np.array(chain)
    counts = 1 + np.count_nonzero(np.diff(candidates, axis=0), axis=0)
    return candidates[rng.integers(counts), range(len(rows))]


def distances(goals: Any, others: Any) -> np.ndarray:
    """The Euclidean distance between each pair of rows."""
    squares: list[np.ndarray] = []

    def add_part(part: np.ndarray, other: np.ndarray) -> None:
        squares.append(np.square(np.subtract(part, other, dtype=float)).reshape(len(part), -1).sum(1))

    map_arrays(add_part, goals, others)
    return np.sqrt(np.sum(squares, 0))


def is_unmet(goals: Any, real: Any, achieved: Any) -> np.ndarray:
    """Whether each relabelled goal is still away from the `achieved` one, on the scale of the `real` goals."""
    return distances(goals, achieved) > _REACHED_SHARE * distances(real, achieved).mean()


def select(goals: Any, indices: Any) -> Any:
    return map_arrays(lambda part: part[indices], goals)
