"""Calls a goal environment's `compute_reward` and `compute_terminated`, and finds out what they need."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from curvrl.agents.goals.sampling import select
from curvrl.envs.worlds.batches import column, row

#: The keys that lead to an entry of a nested `info`.
InfoPath = tuple[str, ...]
#: Calls a method of the environment by name, once for each list of arguments, and returns the answers.
MethodCaller = Callable[[str, Sequence[Sequence[Any]]], list[Any]]
_PROBE_VALUES = None, 1e6  # one is false and the other true, so one of them changes any flag


class GoalMethodError(Exception):
    """One of the environment's methods raised an error, or gave something other than a finite number."""


class Arguments(NamedTuple):
    """A batch of arguments for a goal method. `infos` is an array of dicts."""

    achieved: Any
    desired: Any
    infos: np.ndarray

    def rows(self, indices: Any) -> "Arguments":
        return Arguments._make(select(field, indices) for field in self)


class GoalMethod:
    """One of the two methods, as a function from `Arguments` to a number for each row."""

    def __init__(self, call: MethodCaller, name: str) -> None:
        self._call = call
        self.name = name
        self.takes_batches = False

    def __call__(self, arguments: Arguments) -> np.ndarray:
        return self._evaluate(arguments, self.takes_batches)

    def singly(self, arguments: Arguments) -> np.ndarray:
        return self._evaluate(arguments, False)

    def try_batches(self, arguments: Arguments) -> np.ndarray:
        """Evaluate row by row, and from now on in batches if that gives the same.

        SB3 requires vectorised methods, but one that is not would give a wrong answer, not an error.
        """
        answers = self.singly(arguments)
        try:
            self.takes_batches = np.allclose(self._evaluate(arguments, True), answers, atol=1e-6)
        except GoalMethodError:
            self.takes_batches = False
        return answers

    def _evaluate(self, arguments: Arguments, as_batch: bool) -> np.ndarray:
        count = len(arguments.infos)
        try:
            results: Any
            if as_batch and count:
                results = np.ravel(self._call(self.name, [arguments])[0])
            else:
                argument_lists = list(zip(*(_split_rows(field, count) for field in arguments), strict=True))
                results = self._call(self.name, argument_lists) if count else []
            answers = column(results, (count,), float, f"answer to {self.name}")
        except Exception as error:  # the user's code may raise anything
            raise GoalMethodError(f"{self.name} fails on the observed goals with {error!r:.200}") from error
        if not np.isfinite(answers).all():
            raise GoalMethodError(f"{self.name} is not finite for some observed goals")
        return answers


class InfoEntries(NamedTuple):
    """The entries of `info` that the goal methods read, and those of them without which they fail."""

    read: tuple[InfoPath, ...] = ()
    required: tuple[InfoPath, ...] = ()

    @staticmethod
    def of(methods: Sequence[GoalMethod], arguments: Arguments) -> "InfoEntries":
        """An entry is read if an answer changes, or a method fails, when it is left out or gets another value."""
        paths = list(dict.fromkeys(path for info in arguments.infos for path in info_paths(info)))
        expected = [method.singly(arguments) for method in methods]

        def answers(kept: Sequence[InfoPath], replaced: dict[InfoPath, Any]) -> list[np.ndarray] | None:
            infos = np.array([_restricted(info, kept, replaced) for info in arguments.infos])
            try:
                return [method.singly(arguments._replace(infos=infos)) for method in methods]
            except GoalMethodError:
                return None

        read = []
        required = []
        for path in paths:
            without = answers([other for other in paths if other != path], {})
            variants = [without, *(answers(paths, {path: value}) for value in _PROBE_VALUES)]
            if any(not np.array_equal(variant or [], expected) for variant in variants):
                read.append(path)
            if without is None:
                required.append(path)
        return InfoEntries(tuple(read), tuple(required))

    def keep(self, info: dict[str, Any]) -> dict[str, Any]:
        """A copy of the entries that are read."""
        return copy.deepcopy(_restricted(info, self.read, {}))

    def are_in(self, info: dict[str, Any]) -> bool:
        return set(self.required) <= set(info_paths(info))


def info_paths(info: dict[str, Any]) -> Iterator[InfoPath]:
    """The path to each value in a nested dict."""
    for key, value in info.items():
        if isinstance(value, dict) and value:
            yield from ((key, *path) for path in info_paths(value))
        else:
            yield (key,)


def _split_rows(batch: Any, count: int) -> list[Any]:
    if isinstance(batch, np.ndarray):
        return list(batch.copy())
    return [row(batch, index) for index in range(count)]


def _restricted(info: dict[str, Any], kept: Sequence[InfoPath], replaced: dict[InfoPath, Any]) -> dict[str, Any]:
    """The `kept` entries of `info`, with other values for the `replaced` ones."""
    restricted: dict[str, Any] = {}
    for path in info_paths(info):
        if path in kept:
            source = info
            target = restricted
            for key in path[:-1]:
                source = source[key]
                target = target.setdefault(key, {})
            target[path[-1]] = replaced.get(path, source[path[-1]])
    return restricted
