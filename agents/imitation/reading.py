"""Turns logs into `Demonstrations` for an agent, and warns of whatever it leaves out or changes."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from curvrl.agents.diagnosis import time_limit_of
from curvrl.agents.imitation import checks
from curvrl.agents.imitation.columns import NAMES, Columns, listed
from curvrl.agents.imitation.demonstrations import Demonstrations, Log
from curvrl.agents.imitation.episodes import END_FLAGS, outcomes
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.envs.pool.spaces import leaves, nested
from curvrl.envs.worlds.batches import join, map_arrays
from curvrl.errors import UserError, require

_FLAG_ADVICE = "Give the arrays 'terminations' and 'truncations', or a list of episodes."


def read_logs(logs: Iterable[Log], agent: Algorithm) -> Demonstrations:
    """Check each log against the agent's spaces, and join them."""
    reader = _Reader(agent)
    pieces = []
    for log in logs:
        try:
            pieces.append(reader.read(log))
        except UserError as error:
            raise UserError(f"In {log.place}: {error}" if log.place else str(error)) from None
    count = sum(len(piece.terminations) for piece in pieces)
    require(count >= 2, f"The data has {count} rows. Give at least 2.")
    columns = []
    for field, parts in zip(Demonstrations._fields, zip(*pieces, strict=True), strict=True):
        n_absent = sum(part is None for part in parts)
        require(n_absent in (0, len(parts)), f"Some episodes have {field}, and others have none. Pass them separately.")
        columns.append(None if n_absent else join(parts))
    if reader.unread:
        reader.report(
            f"These arrays are not used: {listed(list(reader.unread))}. See docs/logged-data.md for the names."
        )
    for message in reader.messages:
        warnings.warn(message, stacklevel=5)
    return Demonstrations._make(columns)


class _Reader:
    """Reads one log at a time.

    Attributes:
        messages, unread: the warnings, and the labels of the unused arrays, each once and in order.
    """

    def __init__(self, agent: Algorithm) -> None:
        self._policy = agent.trainer.policy
        self._env_properties = agent.env_properties
        env = agent.get_env()
        self._time_limit = None if env is None else time_limit_of(env)
        self.messages: dict[str, None] = {}
        self.unread: dict[str, None] = {}

    def report(self, message: str) -> None:
        self.messages[message] = None

    def read(self, log: Log) -> Demonstrations:
        columns = Columns(log.arrays)
        actions, count = self._actions(columns)
        observations, next_observations = self._both_observations(columns, count, log.is_episode)
        rewards = _optional_numbers(columns, "rewards", count)
        costs = _optional_numbers(columns, "costs", count)
        masks = self._masks(columns, observations, actions, count)
        flags = _flags(columns, count, log.is_episode)
        if not log.is_episode and flags.keys().isdisjoint(END_FLAGS):
            self._check_without_flags(columns, count, has_rewards=rewards is not None)
        # Only values depend on how episodes end, so there is nothing to report without rewards.
        report = self.report if rewards is not None else lambda _: None
        ends = outcomes(flags, observations, next_observations, self._time_limit, log.starts_midway, report)
        if self._policy.state_size:
            is_break = ends.truncations & ~np.any([flags[field] for field in END_FLAGS if field in flags], 0)
            require(
                is_break[:-1].sum() <= count / 2,
                "Most rows do not continue the row before, but a recurrent policy needs each episode's steps in order.",
            )
        self.unread |= dict.fromkeys(columns.unread)
        return Demonstrations(observations, actions, rewards, costs=costs, action_masks=masks, **ends._asdict())

    def _actions(self, columns: Columns) -> tuple[Any, int]:
        """The actions, and their number."""
        space = self._policy.action_space
        entries = columns.take(columns.name_of("actions") or "actions", space)
        count = len(checks.as_numbers(*entries[0]))
        require(count, "The data has no rows.")
        pairs = zip(entries, leaves(space), strict=True)
        arrays = (checks.checked_actions(*entry, part, count, self.report) for entry, (_, part) in pairs)
        return nested(space, arrays), count

    def _both_observations(self, columns: Columns, count: int, is_episode: bool) -> tuple[Any, Any]:
        """The observations, and the next observations or None."""
        space = self._env_properties.raw_space
        entries = columns.take(columns.name_of("observations") or "observations", space)
        if next_name := columns.name_of("next_observations"):
            return self._observations(entries, count), self._observations(columns.take(next_name, space), count)
        if len(checks.as_numbers(*entries[0])) != count + 1:
            return self._observations(entries, count), None
        require(
            is_episode,
            f"The array {entries[0][0]!r} has {count + 1} rows, but there are {count} actions. "
            "If the data is one episode with its last observation, pass it in a list.",
        )
        observations = self._observations(entries, count + 1)
        return map_arrays(lambda part: part[:-1], observations), map_arrays(lambda part: part[1:], observations)

    def _observations(self, entries: list[tuple[str, Any]], count: int) -> Any:
        space = self._env_properties.raw_space
        arrays = []
        for entry, (_, raw_part), (_, part) in zip(entries, leaves(space), self._policy.encoder.leaves, strict=True):
            array = checks.checked_observations(*entry, raw_part, count)
            arrays.append(array if array.shape[1:] == part.shape else array.transpose(0, 3, 1, 2))
        return nested(space, iter(arrays))

    def _masks(self, columns: Columns, observations: Any, actions: Any, count: int) -> np.ndarray | None:
        if not self._env_properties.is_masked:  # a clone that learned under masks would need them to act
            return None
        if name := columns.name_of("action_masks"):
            label, values = columns.take(name)[0]
        elif isinstance(observations, dict) and "action_mask" in observations:
            label = "observations/action_mask"
            values = observations["action_mask"]
        else:
            return None
        return checks.checked_masks(label, values, self._policy.parts, actions, count)

    def _check_without_flags(self, columns: Columns, count: int, has_rewards: bool) -> None:
        """Refuse a log that has no known flags, where its episodes' ends matter and cannot be guessed."""
        cause = "The data does not say where its episodes end"
        others = f" These arrays are not understood: {listed(list(columns.unread))}." if columns.unread else ""
        require(not self._policy.state_size, f"{cause}, which a recurrent policy must know.{others} {_FLAG_ADVICE}")
        if not has_rewards:
            return
        for label, values in columns.unread.items():
            require(
                not _could_be_flags(values, count),
                f"{cause}, unless the array {label!r} does, whose name is not understood. "
                f"Leave it out, or rename it to one of {', '.join(NAMES[field][0] for field in END_FLAGS)}.",
            )
        self.report(f"{cause}, so no step counts as a termination. {_FLAG_ADVICE}")


def _optional_numbers(columns: Columns, field: str, count: int) -> np.ndarray | None:
    name = columns.name_of(field)
    return None if name is None else checks.checked_array(*columns.take(name)[0], (), count).astype(np.float32)


def _flags(columns: Columns, count: int, is_episode: bool) -> dict[str, np.ndarray]:
    """The log's flags by field. An episode may have a single value, which is that of its last step."""
    flags = {}
    for field in (*END_FLAGS, "has_next"):
        if name := columns.name_of(field):
            label, values = columns.take(name)[0]
            if is_episode and isinstance(values, bool | np.bool_):
                values = (np.arange(count) == count - 1) & values
            flags[field] = checks.checked_flags(label, values, count)
    return flags


def _could_be_flags(values: Any, count: int) -> bool:
    try:
        return bool(checks.checked_flags("", values, count).any())
    except UserError:
        return False
