"""Logs whose step is not the environment's. rsl_rl's is the iteration, whose size follows from its timings."""

from pathlib import Path
from typing import Any

import numpy as np

from curvrl.common.events import scalars
from curvrl.errors import require

RSL_RETURN_TAG = "Train/mean_reward"  # over the last 100 episodes, as SB3's
_RATE = "Perf/total_fps"
_LEARNING = "Perf/learning_time"
_COLLECTING = ("Perf/collection_time", "Perf/collection time")  # the second in older versions
RSL_TAGS = (RSL_RETURN_TAG, _RATE, _LEARNING, *_COLLECTING)
_SAME = 1.02


def require_steps(tag: str) -> None:
    """rsl_rl and rl_games end the names of such tags so, and skrl begins its own so."""
    require(not tag.endswith(("/time", "/iter")), f"{tag} is not logged by environment steps. Choose another --tag.")
    require(
        not tag.startswith(("Reward / ", "Episode / ")),
        f"skrl logs {tag} by the steps of one environment, and not how many there were, so it cannot be compared.",
    )


def count_in_steps(folder: Path, files: list[list[Any]], notes: list[str]) -> None:
    """Give the events of rsl_rl's files the environment steps that had been taken by the end of their iteration."""
    earlier: tuple[float, int, float] | None = None  # the steps before the last file, its first iteration, its size
    for events in files:
        if not any(value.tag in (RSL_RETURN_TAG, _RATE) for event in events for value in event.summary.value):
            continue
        logged = {tag: {step: values[tag] for step, _, values in scalars(events, tag)} for tag in RSL_TAGS}
        size = _iteration_size(folder, logged)
        first = min(step for own in logged.values() for step in own)
        before = earlier[0] + (first - earlier[1]) * earlier[2] if earlier and first > earlier[1] else first * size
        for event in events:
            event.step = round(before + (event.step + 1 - first) * size)
        notes.append(f"{folder} is logged by iteration, as rsl_rl does. By its timings, each had {size:,} steps.")
        earlier = before, first, size


def _iteration_size(folder: Path, logged: dict[str, dict[int, float]]) -> int:
    """Its rate is the size over the seconds, rounded down, so each iteration bounds the size from both sides."""
    collecting = logged[_COLLECTING[0]] | logged[_COLLECTING[1]]
    timed = logged[_RATE].keys() & logged[_LEARNING].keys() & collecting.keys()
    why = f"{folder} is logged by iteration, as rsl_rl does, and cannot be compared on environment steps"
    require(timed, f"{why}: it lacks the timings under Perf/ that tell an iteration's size.")
    rates, seconds = np.array([(logged[_RATE][it], logged[_LEARNING][it] + collecting[it]) for it in timed]).T
    low = (rates * seconds).max()
    high = ((rates + 1) * seconds).min()
    require(0 < low <= high * _SAME < np.inf, f"{why}: its timings give iterations of different sizes.")
    return max(int(np.ceil(low * (1 - 1e-6))), 1)  # the events are float32
