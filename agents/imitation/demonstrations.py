"""Logged steps in the one form that the rest of the package reads, whatever format they came in."""

from typing import Any, NamedTuple

import numpy as np

from curvrl.envs.worlds.batches import map_arrays


class Demonstrations(NamedTuple):
    """Checked steps in the environment's units, one to a row. Observations and actions are nested as their spaces are.

    Row `n + 1` continues the episode of row `n`, unless that one is terminated or truncated. The last row is always
    one of the two, and no row is both.

    Attributes:
        observations: with images' channels first, as the policy takes them.
        actions: within their bounds.
        rewards, costs: None if the data has none.
        truncations: the episode's record ends without a termination, at a time limit or where the log breaks off.
        next_observations: where `has_next` is false, the row's own observation stands in.
        action_masks: `(rows, entries)`, as the environment gives them. None unless both it and the data have masks.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray
    next_observations: Any
    has_next: np.ndarray
    costs: np.ndarray | None
    action_masks: np.ndarray | None

    @property
    def has_outcome(self) -> np.ndarray:
        """Whether a row has a temporal-difference target: it terminates, or its next observation is known."""
        return self.terminations | self.has_next

    def first(self, count: int | None) -> "Demonstrations":
        """The first `count` rows, or all if it is None."""
        columns = (None if column is None else map_arrays(lambda part: part[:count], column) for column in self)
        head = Demonstrations._make(columns)
        truncations = head.truncations.copy()
        truncations[-1] = not head.terminations[-1]
        return head._replace(truncations=truncations)


class Log(NamedTuple):
    """Unchecked steps under the names that they were saved with: one episode, or several in a row.

    Attributes:
        place: which of a source's logs this is, for messages.
        is_episode: it is one episode, so its observations may include the one after the last action.
        starts_midway: the start of its first episode is lost.
    """

    arrays: Any
    place: str = ""
    is_episode: bool = False
    starts_midway: bool = False
