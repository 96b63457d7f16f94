"""Converting logs whose step is not the environment step.

rsl_rl logs by iteration. The number of environment steps in an iteration is inferred from its timings.
"""

from pathlib import Path
from typing import Any

import numpy as np

from curvrl.common.events import scalars
from curvrl.errors import require

RSL_RETURN_TAG = "Train/mean_reward"  # over the last 100 episodes, as SB3's
_FPS_TAG = "Perf/total_fps"
_LEARNING_TIME_TAG = "Perf/learning_time"
_COLLECTION_TIME_TAGS = ("Perf/collection_time", "Perf/collection time")  # the second in older versions
RSL_TAGS = (RSL_RETURN_TAG, _FPS_TAG, _LEARNING_TIME_TAG, *_COLLECTION_TIME_TAGS)
_SIZE_TOLERANCE = 1.02


def require_steps(tag: str) -> None:
    """Refuse a tag that is not logged by environment steps.

    rsl_rl and rl_games mark such tags by their suffix, and skrl by their prefix.
    """
    require(not tag.endswith(("/time", "/iter")), f"{tag} is not logged by environment steps. Choose another --tag.")
    require(
        not tag.startswith(("Reward / ", "Episode / ")),
        f"skrl logs {tag} by the steps of one environment, and not how many there were, so it cannot be compared.",
    )


def count_in_steps(folder: Path, files: list[list[Any]], notes: list[str]) -> None:
    """Rewrite, in place, the step of each rsl_rl event as the environment steps taken by the end of its iteration."""
    # Of the previous file: the environment steps before it, its first iteration and its steps per iteration.
    previous: tuple[float, int, float] | None = None
    for events in files:
        if not any(value.tag in (RSL_RETURN_TAG, _FPS_TAG) for event in events for value in event.summary.value):
            continue
        logged = {tag: {step: values[tag] for step, _, values in scalars(events, tag)} for tag in RSL_TAGS}
        size = _iteration_size(folder, logged)
        first_iteration = min(step for series in logged.values() for step in series)
        steps_before: float = first_iteration * size
        if previous:
            previous_steps, previous_first, previous_size = previous
            if first_iteration > previous_first:  # this file resumes the previous one
                steps_before = previous_steps + (first_iteration - previous_first) * previous_size
        for event in events:
            event.step = round(steps_before + (event.step + 1 - first_iteration) * size)
        notes.append(f"{folder} is logged by iteration, as rsl_rl does. By its timings, each had {size:,} steps.")
        previous = steps_before, first_iteration, size


def _iteration_size(folder: Path, logged: dict[str, dict[int, float]]) -> int:
    """Infer the environment steps per iteration.

    rsl_rl logs fps = floor(size / seconds), so each iteration bounds the size from both sides.
    """
    collecting = logged[_COLLECTION_TIME_TAGS[0]] | logged[_COLLECTION_TIME_TAGS[1]]
    timed_iterations = logged[_FPS_TAG].keys() & logged[_LEARNING_TIME_TAG].keys() & collecting.keys()
    problem = f"{folder} is logged by iteration, as rsl_rl does, and cannot be compared on environment steps"
    require(timed_iterations, f"{problem}: it lacks the timings under Perf/ that tell an iteration's size.")
    rates, seconds = np.array(
        [
            (logged[_FPS_TAG][iteration], logged[_LEARNING_TIME_TAG][iteration] + collecting[iteration])
            for iteration in timed_iterations
        ]
    ).T
    low = (rates * seconds).max()
    high = ((rates + 1) * seconds).min()
    require(0 < low <= high * _SIZE_TOLERANCE < np.inf, f"{problem}: its timings give iterations of different sizes.")
    return max(int(np.ceil(low * (1 - 1e-6))), 1)  # the events are float32
