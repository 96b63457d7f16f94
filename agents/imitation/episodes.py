"""Works out where a log's episodes end, why they end, and which steps' next observations are known."""

from typing import Any, NamedTuple

import numpy as np

from curvrl.agents.imitation.checks import Report
from curvrl.envs.worlds.batches import map_arrays

#: The fields that say where episodes end.
END_FLAGS = ("terminations", "truncations", "dones", "episode_starts")


class Outcomes(NamedTuple):
    """As the fields of `Demonstrations`."""

    terminations: np.ndarray
    truncations: np.ndarray
    next_observations: Any
    has_next: np.ndarray


def outcomes(
    flags: dict[str, np.ndarray],
    observations: Any,
    next_observations: Any,
    time_limit: int | None,
    starts_midway: bool,
    report: Report,
) -> Outcomes:
    """`flags` holds those of `END_FLAGS` and `has_next` that the log has. `next_observations` may be None."""
    count = len(_arrays_in(observations)[0])
    is_last = np.arange(count) == count - 1
    absent = np.zeros(count, bool)
    truncations = flags.get("truncations", absent)
    flagged_ends = flags.get("terminations", absent) | truncations | flags.get("dones", absent)
    flagged_ends[:-1] |= flags.get("episode_starts", absent)[1:]
    following = map_arrays(lambda part: np.concatenate([part[1:], part[-1:]]), observations)

    if next_observations is None:
        ends = flagged_ends | is_last
        if time_limit and flags.keys().isdisjoint({"truncations", "episode_starts"}):
            # D4RL reads its files that have no timeouts in this way. `dones` often marks only terminations too.
            unflagged_ends = (_episode_steps(ends) % time_limit == 0) & ~ends
            ends |= unflagged_ends
            if unflagged_ends.any():
                report(
                    f"The data marks no truncations, so its episodes are cut at the time limit of {time_limit} steps. "
                    "To say otherwise, give the array 'truncations'."
                )
        next_observations = following
        is_continued = ~ends
        has_next = ~ends
    else:
        is_continued = _equal_rows(next_observations, following) & ~is_last
        ends = flagged_ends | ~is_continued
        has_next = flags.get("has_next", ~absent).copy()

    if "terminations" in flags:
        terminations = flags["terminations"]
    elif "truncations" in flags:
        terminations = flagged_ends & ~truncations
    else:
        terminations = flagged_ends & (_episode_steps(ends) != time_limit)
        first_end = ends.argmax()
        if time_limit and starts_midway and terminations[first_end]:  # its length is unknown, and so is why it ended
            terminations[first_end] = False
            has_next[first_end] = False
        if terminations.any():
            which = f"that is not at the time limit of {time_limit} steps " if time_limit else ""
            report(
                f"The data does not say why its episodes end, so each end {which}counts as a termination. "
                "To say otherwise, give the arrays 'terminations' and 'truncations'."
            )

    inner_truncations = flagged_ends & ~terminations & has_next & ~is_last
    if "has_next" not in flags and inner_truncations.any() and is_continued[inner_truncations].all():
        report(
            "After each truncation, the next observation is the next episode's first, as a vector environment "
            "returns it. The outcome of those steps counts as unknown."
        )
        has_next &= ~flagged_ends
    known_next = map_arrays(
        lambda next_part, part: np.where(has_next.reshape(-1, *[1] * (part.ndim - 1)), next_part, part),
        next_observations,
        observations,
    )
    return Outcomes(terminations, ends & ~terminations, known_next, has_next)


def _episode_steps(ends: np.ndarray) -> np.ndarray:
    """Each row's number within its episode, from 1."""
    numbers = np.arange(1, len(ends) + 1)
    last_end = np.maximum.accumulate(np.where(ends, numbers, 0))
    return numbers - np.concatenate([[0], last_end[:-1]])


def _equal_rows(first: Any, second: Any) -> np.ndarray:
    pairs = zip(_arrays_in(first), _arrays_in(second), strict=True)
    return np.logical_and.reduce([(one == other).reshape(len(one), -1).all(1) for one, other in pairs])


def _arrays_in(batch: Any) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    map_arrays(arrays.append, batch)
    return arrays
