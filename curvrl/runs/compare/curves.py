"""Learning curves from a folder's event files: ours, Stable-Baselines3's, CleanRL's and rsl_rl's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.common.events import OWN_EVENT_FILE, SECONDS_TAG, event_files, read_events, scalars
from curvrl.runs.compare.iterations import RSL_RETURN_TAG, RSL_TAGS, count_in_steps

RETURN_TAG = "rollout/ep_rew_mean"
EPISODE_TAG = "charts/episodic_return"  # CleanRL's, with a point for each episode
EPISODES_IN_MEAN = 100  # as in SB3's mean return
_CLEANRL_SETTINGS = "hyperparameters/text_summary"
#: A step that jumps back into this first fraction of a run starts a new run. A shorter jump means that it was resumed.
_RESTART_FRACTION = 0.1

_Point = tuple[int, float, float]  # the step, the time and the value


@dataclass(frozen=True)
class Curve:
    """One run's learning curve. `steps`, `seconds` and `values` each have shape (points,)."""

    folder: Path
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    tag: str = RETURN_TAG
    #: The wall time of the first point, which identifies copies of a run.
    started: float = 0.0
    #: The settings that the event file itself holds.
    settings: dict[str, str] = field(default_factory=dict)

    def at(self, points: np.ndarray | float, axis: str = "steps") -> np.ndarray:
        """Interpolate the values at `points` along `axis`. Outside the logged range they are NaN."""
        return np.interp(points, getattr(self, axis), self.values, left=np.nan, right=np.nan)


def read_curve(folder: Path, tag: str) -> Curve | None:
    """Return the curve of the folder's last run, or None if it has none."""
    return next(reversed(read_curves(folder, tag, [])), None)


def read_curves(folder: Path, tag: str, notes: list[str]) -> list[Curve]:
    """Return a curve for each run in the folder, and append a note to `notes` for anything left out."""
    paths = event_files(folder)
    if curvrl_paths := [path for path in paths if OWN_EVENT_FILE.fullmatch(path.name)]:
        notes += [
            f"{path} is not one of its run's own files, and is left out." for path in paths if path not in curvrl_paths
        ]
    tags = [tag, EPISODE_TAG, RSL_RETURN_TAG] if tag == RETURN_TAG else [tag]
    files = [read_events(path, [*tags, _CLEANRL_SETTINGS, *RSL_TAGS], notes) for path in curvrl_paths or paths]
    count_in_steps(folder, files, notes)
    for logged_tag in tags:
        if runs := _split_into_runs(folder, files, logged_tag, notes):
            if len(runs) > 1:
                notes.append(f"The steps in {folder} start again, so it is read as {len(runs)} runs.")
            by_episode = logged_tag == EPISODE_TAG and tag != EPISODE_TAG
            return [_build_curve(folder, logged_tag, *run, by_episode=by_episode) for run in runs]
    notes.append(f"{folder} has no {tag}, and is left out.")
    return []


def _split_into_runs(
    folder: Path, files: list[list[Any]], tag: str, notes: list[str]
) -> list[tuple[list[_Point], float, bool, dict[str, str]]]:
    """Split the logged points into runs.

    Returns each run's points, its first wall time, whether it logged its training seconds, and its settings.
    """
    runs: list[tuple[list[_Point], float, bool, dict[str, str]]] = []
    points: list[_Point] = []
    not_finite = 0
    for events in files:
        is_first = True
        for step, wall_time, values in scalars(events, tag, SECONDS_TAG):
            if not np.isfinite(values[tag]):
                not_finite += 1
                continue
            goes_back = bool(points) and (step < points[-1][0] or (is_first and step == points[-1][0]))
            restarts = goes_back and step <= points[0][0] + _RESTART_FRACTION * (points[-1][0] - points[0][0])
            if not points or restarts:
                points = []
                runs.append((points, wall_time, SECONDS_TAG in values, _cleanrl_settings(events)))
            elif goes_back:
                notes.append(f"{folder} goes back from step {points[-1][0]:,} to {step:,}. The later points count.")
                while points[-1][0] >= step:
                    points.pop()
            points.append((step, values.get(SECONDS_TAG, wall_time), values[tag]))
            is_first = False
    if not_finite:
        notes.append(f"{folder} has {tag} that is not finite at {not_finite} of its points, which are left out.")
    return runs


def _build_curve(
    folder: Path,
    tag: str,
    points: list[_Point],
    started: float,
    is_timed: bool,
    settings: dict[str, str],
    by_episode: bool,
) -> Curve:
    """Build a curve, averaging the points that share a step.

    With `by_episode`, each average also covers enough earlier steps to fill SB3's window of episodes.
    """
    steps, seconds, values = np.array(points).T
    steps, starts = np.unique(steps, return_index=True)
    ends = np.append(starts[1:], len(values))
    if by_episode:
        starts = starts[np.maximum(np.searchsorted(starts, ends - EPISODES_IN_MEAN, side="right") - 1, 0)]
        totals = np.append(0, values.cumsum())
        sums = totals[ends] - totals[starts]
    else:
        sums = np.add.reduceat(values, starts)
    seconds = seconds[ends - 1]
    if not is_timed:  # other libraries log no start time, so the first point's time is estimated from the later pace
        pace = (seconds[-1] - seconds[0]) / max(steps[-1] - steps[0], 1)
        seconds = seconds - seconds[0] + pace * steps[0]
    return Curve(folder, steps, np.maximum.accumulate(seconds), sums / (ends - starts), tag, started, settings)


def _cleanrl_settings(events: list[Any]) -> dict[str, str]:
    """Parse the settings from the Markdown table that CleanRL logs before anything else."""
    for value in events[0].summary.value:
        if value.tag == _CLEANRL_SETTINGS and value.tensor.string_val:
            rows = value.tensor.string_val[0].decode(errors="replace").splitlines()[2:]
            return {name: text for name, _, text in (row.strip("|").partition("|") for row in rows)}
    return {}
