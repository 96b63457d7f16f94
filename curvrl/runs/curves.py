"""Learning curves from event files, ours and plain SB3's, grouped into seeds of one method."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.errors import require
from curvrl.events import EVENT_FILES, SECONDS_TAG, read_scalars
from curvrl.runs.config import PLACEMENT
from curvrl.runs.config_file import read_settings
from curvrl.runs.folder import CONFIG
from curvrl.settings import flat_settings

AGGREGATES = "mean-curves"  # the folder of a comparison's own TensorBoard runs
_NOT_THE_METHOD = ("env", "seed", "eval_every", "eval_episodes", *PLACEMENT)
_SCHEDULES = ("anneal", "final_gamma", "final_std_ratio")
_SEED_IN_NAME = re.compile(r"(?<![a-z])seed[-_= ]?\d+|(^|(?<=/)|_)\d+(?=/|$)", re.IGNORECASE)
_ENV_IN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*-v\d+")


@dataclass(frozen=True)
class Curve:
    folder: Path
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    def at(self, points: np.ndarray | float, axis: str = "steps") -> np.ndarray:
        """Interpolated values, and NaN outside what was logged."""
        return np.interp(points, getattr(self, axis), self.values, left=np.nan, right=np.nan)


#: The curves of each method in each environment.
Groups = dict[str, dict[str, list[Curve]]]


def read_curve(folder: Path, tag: str) -> Curve | None:
    points: list[tuple[int, float, float]] = []
    for step, wall_time, values in read_scalars(folder, tag, SECONDS_TAG):
        while points and points[-1][0] >= step:  # a run that went back to a checkpoint
            points.pop()
        if np.isfinite(values[tag]):
            points.append((step, values.get(SECONDS_TAG, wall_time), values[tag]))
            is_ours = SECONDS_TAG in values
    if not points:
        return None
    steps, seconds, returns = np.array(points).T
    if not is_ours:  # SB3 logs no start, so the first point is placed by the pace of the rest
        pace = (seconds[-1] - seconds[0]) / max(steps[-1] - steps[0], 1)
        seconds = seconds - seconds[0] + pace * steps[0]
    return Curve(folder, steps, np.maximum.accumulate(seconds), returns)


def read_groups(roots: Sequence[Path], tag: str) -> tuple[Groups, list[str]]:
    """Every run under `roots`, and a note for each that is left out."""
    for root in roots:
        require(root.is_dir(), f"There is no folder {root}.")
    folders = {path.parent.resolve() for root in roots for path in root.rglob(EVENT_FILES) if path.is_file()}
    folders = {folder for folder in folders if AGGREGATES not in folder.parts}
    require(folders, f"There are no TensorBoard event files in {', '.join(map(str, roots))}.")
    curves = {folder: read_curve(folder, tag) for folder in sorted(folders)}
    notes = [f"{folder} has no {tag}, and is left out." for folder, curve in curves.items() if curve is None]
    found = [curve for curve in curves.values() if curve]
    require(found, f"No run has logged {tag}. Choose another with --tag. SB3 logs returns only under a Monitor.")

    configs = {curve.folder: config for curve in found if (config := _config(curve.folder))}
    labels = _method_labels(configs)
    base = Path(os.path.commonpath([root.resolve() for root in roots]))
    groups: Groups = defaultdict(lambda: defaultdict(list))
    repeats = _repeats([curve for curve in found if curve.folder in configs], configs, labels)
    notes += [f"{folder} repeats the seed of {kept}, and is left out." for folder, kept in repeats.items()]
    for curve in found:
        if curve.folder in repeats:
            continue
        if curve.folder in configs:
            env, label = configs[curve.folder]["env"], labels[curve.folder]
        else:
            env, label = _from_name(curve.folder, base, {config["env"] for config in configs.values()})
        groups[env][label].append(curve)
    return groups, notes


def _config(folder: Path) -> dict[str, Any] | None:
    settings = read_settings(folder / CONFIG) if (folder / CONFIG).exists() else {}
    return flat_settings(settings) if {"env", "algo", "provider"} <= settings.keys() else None


def _repeats(curves: Sequence[Curve], configs: dict[Path, dict[str, Any]], labels: dict[Path, str]) -> dict[Path, Path]:
    """Each run that is no new evidence, with the longest run of its method and seed."""
    longest: dict[tuple[Any, ...], Path] = {}
    repeats = {}
    for curve in sorted(curves, key=lambda curve: -curve.steps[-1]):
        folder, config = curve.folder, configs[curve.folder]
        kept = longest.setdefault((config["env"], labels[folder], config.get("seed", folder)), folder)
        if kept != folder:
            repeats[folder] = kept
    return repeats


def _method_labels(configs: dict[Path, dict[str, Any]]) -> dict[Path, str]:
    """The agent and provider, and whatever else differs from other runs in the same environment."""
    labels = {}
    for folder, config in configs.items():
        parts = [config["algo"], config["provider"]]
        for name, value in config.items():
            # Providers have defaults of their own, so an option is compared within one provider.
            alike = ("env", "provider") if name.startswith("provider_options.") else ("env",)
            peers = (other for other in configs.values() if all(other[key] == config[key] for key in alike))
            is_named = name in ("algo", "provider", *_NOT_THE_METHOD)
            if name == "steps" and not any(map(config.get, _SCHEDULES)):  # then a short run is a long one's start
                continue
            if not is_named and any(other.get(name) != value for other in peers):
                parts.append(f"{name.rpartition('.')[2]}={value}")
        labels[folder] = " ".join(parts)
    return labels


def _from_name(folder: Path, base: Path, known_envs: set[str]) -> tuple[str, str]:
    """The environment and method of a run without a config, such as SB3's `logs/CartPole-v1/TRPO_2`."""
    named = _ENV_IN_NAME.findall(folder.as_posix())
    if named:
        env = next((env for env in sorted(known_envs) if env.endswith(named[-1])), named[-1])
    else:
        env = next(iter(known_envs)) if len(known_envs) == 1 else "unnamed environment"
    name = _SEED_IN_NAME.sub("", _ENV_IN_NAME.sub("", folder.relative_to(base).as_posix()))
    return env, " ".join(filter(None, (part.strip("_-. ") for part in name.split("/")))) or base.name
