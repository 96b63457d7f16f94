"""Hindsight experience replay (Andrychowicz et al.): goals are replaced by ones that the episode later reached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.envs.worlds.batches import column, require_finite

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
_MAX_STEPS_AHEAD = 64  # how far ahead a relabelled goal may lie
_REACHED_SHARE = 0.01  # a goal is reached within this share of the mean distance to the real goals


def has_goal_keys(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def later_goals(buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, the goal achieved by that step or by a later one of its episode, drawn uniformly."""
    chain = [buffer.after(rows)]
    while len(chain) < _MAX_STEPS_AHEAD and ((further := buffer.after(chain[-1])) > chain[-1]).any():
        chain.append(further)
    later_rows = np.array(chain)
    counts = 1 + np.count_nonzero(np.diff(later_rows, axis=0), axis=0)
    goal_rows = later_rows[rng.integers(counts), range(len(rows))]
    return buffer.columns["observations"][ACHIEVED][goal_rows % buffer.capacity]


def unmet(goals: np.ndarray, real: np.ndarray, achieved: np.ndarray) -> np.ndarray:
    """The relabelled `goals`, with the `real` goal in place of each one that is achieved already.

    While an object is seldom touched most are achieved, and those would only teach the actor to keep away from it.
    """

    def distance_to(targets: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.subtract(targets, achieved, dtype=float).reshape(len(targets), -1), axis=1)

    is_unmet = distance_to(goals) > _REACHED_SHARE * distance_to(real).mean()
    return np.where(is_unmet.reshape(-1, *[1] * (goals.ndim - 1)), goals, real)


@dataclass
class GoalRewardFunction:
    """Calls the environment's `compute_reward` and `compute_terminated` for relabelled goals.

    Attributes:
        ask: calls a method of the environment by name.
        action_repeat: multiplies each reward, since that of a real transition counts as many times.
        takes_batches: whether those methods are vectorised. None until the first call finds out.
    """

    ask: Callable[..., Any]
    can_terminate: bool
    action_repeat: int = 1
    takes_batches: bool | None = None

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The rewards and the terminations, each `(batch,)`. The terminations are None unless `can_terminate`."""
        if self.takes_batches is None:
            self.takes_batches = self._agrees_on_batches(achieved[:7], desired[:7], infos[:7])
        rewards = self._evaluate("compute_reward", np.float32, achieved, desired, infos)
        require_finite("reward from compute_reward", rewards)
        rewards = self.action_repeat * rewards
        if not self.can_terminate:
            return rewards, None
        return rewards, self._evaluate("compute_terminated", bool, achieved, desired, infos)

    def _evaluate(self, name: str, dtype: Any, *arguments: np.ndarray) -> np.ndarray:
        """Call the named method on the whole batch if it is vectorised, and else on each sample."""
        shape = (len(arguments[0]),)
        if not self.takes_batches:
            return column([self.ask(name, *sample) for sample in zip(*arguments, strict=True)], shape, dtype, name)
        return np.broadcast_to(np.ravel(self.ask(name, *arguments)).astype(dtype), shape)

    def _agrees_on_batches(self, *arguments: np.ndarray) -> bool:
        """Whether the methods give the same results on a batch as on its samples one by one.

        SB3 requires vectorised methods, but one that is not would give a wrong answer, not an error.
        """
        names = ["compute_reward", "compute_terminated"] if self.can_terminate else ["compute_reward"]
        for name in names:
            singly = self._evaluate(name, float, *arguments)
            try:
                batched = np.ravel(self.ask(name, *arguments))
            except Exception:  # the user's code may raise anything
                return False
            never_ends = name == "compute_terminated" and batched.size == 1 and not singly.any() and not batched[0]
            if not never_ends and not (batched.shape == singly.shape and np.allclose(batched, singly)):
                return False
        return True
