"""Steps as if they had aimed at a goal that their episode went on to reach (Andrychowicz et al.)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.envs.worlds.batches import column, require_finite

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
_FURTHEST = 64  # steps ahead
_NO_WAY = 0.01  # of the mean way to a real goal


def has_goal_keys(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def later_goals(buffer: ReplayBuffer, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each step, what its own or a later step of its episode achieved, each as likely."""
    chain = [buffer.after(rows)]
    while len(chain) < _FURTHEST and ((further := buffer.after(chain[-1])) > chain[-1]).any():
        chain.append(further)
    reached = np.array(chain)
    counts = 1 + np.count_nonzero(np.diff(reached, axis=0), axis=0)
    return buffer.columns["observations"][ACHIEVED][
        reached[random.integers(counts), range(len(rows))] % buffer.capacity
    ]


def unmet(goals: np.ndarray, real: np.ndarray, achieved: np.ndarray) -> np.ndarray:
    """The `real` ones in the place of goals that are achieved already.

    Most are, while an object is seldom touched, and all that those would teach an actor is to keep away from it.
    """
    way, real_way = (
        np.linalg.norm(np.subtract(own, achieved, dtype=float).reshape(len(own), -1), axis=1) for own in (goals, real)
    )
    return np.where((way > _NO_WAY * real_way.mean()).reshape(-1, *[1] * (goals.ndim - 1)), goals, real)


@dataclass
class GoalRewardFunction:
    """The environment's own verdicts. `ask` calls one of its methods by name.

    A reward counts `action_repeat` times, as that of a real transition does.
    """

    ask: Callable[..., Any]
    can_terminate: bool
    action_repeat: int = 1
    takes_batches: bool | None = None

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The rewards, and whether the episodes end if the environment can tell."""
        if self.takes_batches is None:
            self.takes_batches = self._agrees_on_batches(achieved[:7], desired[:7], infos[:7])
        rewards = self._all("compute_reward", np.float32, achieved, desired, infos)
        require_finite("reward from compute_reward", rewards)
        return self.action_repeat * rewards, self._all(
            "compute_terminated", bool, achieved, desired, infos
        ) if self.can_terminate else None

    def _all(self, name: str, kind: Any, *arguments: np.ndarray) -> np.ndarray:
        shape = (len(arguments[0]),)
        if not self.takes_batches:
            return column([self.ask(name, *own) for own in zip(*arguments, strict=True)], shape, kind, name)
        return np.broadcast_to(np.ravel(self.ask(name, *arguments)).astype(kind), shape)

    def _agrees_on_batches(self, *arguments: np.ndarray) -> bool:
        """SB3 asks for methods that take batches, but one that does not would give a wrong answer, not an error."""
        for name in ("compute_reward", "compute_terminated")[: 1 + self.can_terminate]:
            singly = self._all(name, float, *arguments)
            try:
                together = np.ravel(self.ask(name, *arguments))
            except Exception:  # the user's code may raise anything
                return False
            is_constant = name == "compute_terminated" and together.size == 1 and not singly.any() and not together[0]
            if not is_constant and not (together.shape == singly.shape and np.allclose(together, singly)):
                return False
        return True
