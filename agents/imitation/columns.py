"""Finds a log's arrays under the names that people give them, and keeps track of those that nothing has read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.imitation.checks import PICKLED
from curvrl.errors import require

#: For each field, its names in lower case. Of several in one log, the first counts.
NAMES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminations": ("terminations", "termination", "terminated", "terminateds", "terminals", "terminal"),
    "truncations": (
        *("truncations", "truncation", "truncated", "truncateds", "timeouts", "timeout"),
        "infos/timelimit.truncated",
    ),
    "dones": ("dones", "done"),
    "episode_starts": ("episode_starts", "episode_start"),
    "has_next": ("has_next",),
    "costs": ("costs", "cost", "infos/cost"),
    "action_masks": ("action_masks", "action_mask"),
}


class Columns:
    """A log's arrays, with nested ones named `outer/inner`.

    Attributes:
        unread: the arrays that have not been taken yet.
    """

    def __init__(self, arrays: Any) -> None:
        self.unread: dict[str, Any] = {}
        for name in arrays:
            self._add(str(name), arrays[name])
        self._all_labels = list(self.unread)

    def name_of(self, field: str) -> str | None:
        """The name that this log has for a field of `NAMES`, if it has the field."""
        for name in NAMES[field]:
            for label in self.unread:
                if f"{label.lower()}/".startswith(f"{name}/"):
                    return label[: len(name)]
        return None

    def take(self, name: str, space: spaces.Space | None = None) -> list[tuple[str, Any]]:
        """Remove and return the label and the values of each leaf of `space`, or of the one array of this name."""
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            label = next((label for label in (name, *self.unread) if self._is_called(label, name)), "")
            require(label, f"The data has no array {name!r}, but {listed(self._all_labels)}.")
            return [(label, self.unread.pop(label))]
        if self.unread.get(name) is PICKLED:
            return self.take(name)  # whose check says what to do
        if isinstance(space, spaces.Tuple) and name in self.unread:
            self._split_tuples(name, len(space))
        if isinstance(space, spaces.Dict) and isinstance(self.unread.get(name), tuple):  # rows, as `zip` gives them
            self._add(name, list(self.unread.pop(name)))
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [entry for key, part in parts for entry in self.take(f"{name}/{key}", part)]

    def _is_called(self, label: str, name: str) -> bool:
        return label in self.unread and label.lower() == name.lower()

    def _add(self, name: str, values: Any) -> None:
        if isinstance(values, np.ndarray) and values.dtype.hasobject and not values.ndim:  # as np.savez stores a dict
            values = values.item()
        if hasattr(values, "unwrap"):  # the imitation package's DictObs
            values = values.unwrap()
        if _is_rows_of_dicts(values):
            rows = list(values)
            keys = dict.fromkeys(key for row in rows for key in row)
            # A step that is not truncated need not say so.
            values = {
                key: [row.get(key, False if key == "TimeLimit.truncated" else None) for row in rows] for key in keys
            }
        if isinstance(values, Mapping):
            for key, part in values.items():
                self._add(f"{name}/{key}", part)
        elif values is not None:
            self.unread[name] = values

    def _split_tuples(self, name: str, n_parts: int) -> None:
        """Replace a tuple of arrays, or rows that are each a tuple, by an array for each part."""
        values = self.unread.pop(name)
        if not (isinstance(values, tuple) and len(values) == n_parts):
            require(
                np.iterable(values) and all(np.iterable(row) and len(list(row)) == n_parts for row in values),
                f"Each row of {name!r} must have the {n_parts} parts of its Tuple space.",
            )
            values = [list(part) for part in zip(*values, strict=True)]
        self._add(name, dict(enumerate(values)))


def listed(labels: Sequence[str]) -> str:
    """Names for a message. More than three with the same `outer/` are given as `outer/*`."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(label.partition("/")[0], []).append(label)
    return ", ".join(", ".join(group) if len(group) <= 3 else f"{outer}/*" for outer, group in groups.items()) or "none"


def _is_rows_of_dicts(values: Any) -> bool:
    is_list = isinstance(values, Sequence) and not isinstance(values, tuple)  # a tuple may be a Tuple space's parts
    is_object_array = isinstance(values, np.ndarray) and values.dtype.hasobject
    return (is_list or is_object_array) and len(values) > 0 and all(isinstance(row, Mapping) for row in values)
