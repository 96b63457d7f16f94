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
#: Steps that go back into this first share of a run begin another run. Further in, the run was resumed.
_RESTART = 0.1

_Point = tuple[int, float, float]  # the step, the time and the value


@dataclass(frozen=True)
class Curve:
    folder: Path
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    tag: str = RETURN_TAG
    #: The wall time of the first point, by which a copy is known.
    started: float = 0.0
    #: The settings that the event file itself holds.
    settings: dict[str, str] = field(default_factory=dict)

    def at(self, points: np.ndarray | float, axis: str = "steps") -> np.ndarray:
        """Interpolated values, and NaN outside what was logged."""
        return np.interp(points, getattr(self, axis), self.values, left=np.nan, right=np.nan)


def read_curve(folder: Path, tag: str) -> Curve | None:
    """The folder's last run."""
    return next(reversed(read_curves(folder, tag, [])), None)


def read_curves(folder: Path, tag: str, notes: list[str]) -> list[Curve]:
    """Each run in the folder. Whatever is left out adds to `notes`."""
    paths = event_files(folder)
    if own := [path for path in paths if OWN_EVENT_FILE.fullmatch(path.name)]:
        notes += [f"{path} is not one of its run's own files, and is left out." for path in paths if path not in own]
    tags = [tag, EPISODE_TAG, RSL_RETURN_TAG] if tag == RETURN_TAG else [tag]
    files = [read_events(path, [*tags, _CLEANRL_SETTINGS, *RSL_TAGS], notes) for path in own or paths]
    count_in_steps(folder, files, notes)
    for logged in tags:
        if curves := _runs(folder, files, logged, notes):
            if len(curves) > 1:
                notes.append(f"The steps in {folder} start again, so it is read as {len(curves)} runs.")
            return [_curve(folder, logged, *run, by_episode=logged == EPISODE_TAG != tag) for run in curves]
    notes.append(f"{folder} has no {tag}, and is left out.")
    return []


def _runs(
    folder: Path, files: list[list[Any]], tag: str, notes: list[str]
) -> list[tuple[list[_Point], float, bool, dict[str, str]]]:
    """Each run's points and first wall time, whether it timed itself, and its settings."""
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
            if not points or (goes_back and step <= points[0][0] + _RESTART * (points[-1][0] - points[0][0])):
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


def _curve(
    folder: Path,
    tag: str,
    points: list[_Point],
    started: float,
    is_timed: bool,
    settings: dict[str, str],
    by_episode: bool,
) -> Curve:
    """Points at one step are averaged. With `by_episode`, so are enough earlier steps to fill SB3's window."""
    steps, seconds, values = np.array(points).T
    steps, firsts = np.unique(steps, return_index=True)
    ends = np.append(firsts[1:], len(values))
    if by_episode:
        firsts = firsts[np.maximum(np.searchsorted(firsts, ends - EPISODES_IN_MEAN, side="right") - 1, 0)]
        totals = np.append(0, values.cumsum())
        sums = totals[ends] - totals[firsts]
    else:
        sums = np.add.reduceat(values, firsts)
    seconds = seconds[ends - 1]
    if not is_timed:  # the others log no start, so the first point is placed by the pace of the rest
        pace = (seconds[-1] - seconds[0]) / max(steps[-1] - steps[0], 1)
        seconds = seconds - seconds[0] + pace * steps[0]
    return Curve(folder, steps, np.maximum.accumulate(seconds), sums / (ends - firsts), tag, started, settings)


def _cleanrl_settings(events: list[Any]) -> dict[str, str]:
    """From the Markdown table that CleanRL logs before anything else."""
    for value in events[0].summary.value:
        if value.tag == _CLEANRL_SETTINGS and value.tensor.string_val:
            rows = value.tensor.string_val[0].decode(errors="replace").splitlines()[2:]
            return {name: text for name, _, text in (row.strip("|").partition("|") for row in rows)}
    return {}
