"""Finding runs, and sorting them into the seeds of each method in each environment."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from curvrl.common.events import EVENT_FILES
from curvrl.errors import require, unknown_name
from curvrl.runs.compare.curves import EPISODE_TAG, EPISODES_IN_MEAN, Curve, read_curves
from curvrl.runs.compare.iterations import require_steps
from curvrl.runs.compare.mean_curves import is_mean_curve
from curvrl.runs.compare.naming import UNNAMED, Run, add_differences, from_config, from_names


def read_runs(
    roots: Sequence[Path], tag: str, envs: Sequence[str], groups: Sequence[str], notes: list[str]
) -> list[Run]:
    """Read every run under `roots`, with a note for each that is left out.

    `envs` and `groups` are the values of --env and --group.
    """
    require_steps(tag)
    default_envs = {text for text in envs if "=" not in text}
    require(len(default_envs) <= 1, "Say which runs each environment has, as in: --env Pong-v5=logs/pong")
    folders = _find_run_folders(roots, notes)
    env_of = _names_by_folder("--env", [text for text in envs if "=" in text], folders)
    method_of = _names_by_folder("--group", groups, folders)
    curves = [curve for folder in folders for curve in read_curves(folder, tag, notes)]
    require(curves, f"No run has logged {tag}. Choose another with --tag. SB3 logs returns only under a Monitor.")
    if any(curve.tag == EPISODE_TAG != tag for curve in curves):
        notes.append(f"Runs that log {EPISODE_TAG} are scored by the mean of their last {EPISODES_IN_MEAN} episodes.")

    runs: list[Run] = []
    curves_without_config: list[Curve] = []
    for curve in curves:
        if run := from_config(curve, notes):
            runs.append(run)
        else:
            curves_without_config.append(curve)
    base = Path(os.path.commonpath([root.resolve() for root in roots]))
    runs += from_names(
        curves_without_config, base, {run.env for run in runs} | default_envs, next(iter(default_envs), None)
    )
    for run in runs:
        run.env = env_of.get(run.curve.folder, run.env)
    for env in default_envs - {run.env for run in runs}:
        require(False, f"Every run names another environment than {env}. To overrule them: --env {env}=FOLDER")
    add_differences(runs)
    runs = _without_repeats(runs, notes)
    _note_numbered_names([run for run in runs if not run.settings and run.curve.folder not in method_of], notes)
    for run in runs:
        run.method = method_of.get(run.curve.folder, run.method)
    return sorted(runs, key=lambda run: (run.env, run.method, run.seed or 0, run.curve.folder))


def find_baseline(runs: Sequence[Run], wanted: str, notes: list[str]) -> str:
    """Return the method named `wanted`, or the only one whose name contains its words.

    Choosing a baseline whose environment is unknown implies that all runs share one, so their `env` is set to it.
    """
    methods = sorted({run.method for run in runs})
    matches = [wanted] if wanted in methods else [name for name in methods if set(wanted.split()) <= set(name.split())]
    if not matches:
        raise unknown_name("baseline", wanted, methods)
    require(len(matches) == 1, f"The baseline {wanted!r} could be {' or '.join(map(repr, matches[:4]))}. Name one.")
    if all(run.env == UNNAMED for run in runs if run.method == matches[0]):
        named_envs = {run.env for run in runs} - {UNNAMED}
        require(len(named_envs) <= 1, f"The environment of the baseline {matches[0]} is not known. Name it with --env.")
        env = next(iter(named_envs), "one environment")
        notes.append(f"Since --baseline is {matches[0]}, the runs that name no environment are taken to be of {env}.")
        for run in runs:
            run.env = env
    return matches[0]


def _find_run_folders(roots: Sequence[Path], notes: list[str]) -> list[Path]:
    """Return the folders with event files. One that is reached by a link keeps the link's name, and counts once."""

    def note(error: OSError) -> None:
        notes.append(f"{error.filename} cannot be read, and is left out.")

    folders: dict[Path, Path] = {}
    for root in roots:
        require(root.is_dir(), f"There is no folder {root}.")
        visited = set()
        has_runs = False
        for name, children, files in os.walk(root.resolve(), onerror=note, followlinks=True):
            folder = Path(name)
            real_path = Path(name).resolve()
            children[:] = () if real_path in visited else sorted(children)
            visited.add(real_path)
            if any(fnmatch(file, EVENT_FILES) and not is_mean_curve(folder / file) for file in files):
                has_runs = True
                if real_path not in folders or folder == real_path:
                    folders[real_path] = folder
        if not has_runs:
            notes.append(f"{root} holds no runs.")
    require(folders, f"There are no TensorBoard event files in {', '.join(map(str, roots))}.")
    return sorted(folders.values())


def _names_by_folder(flag: str, pairs: Sequence[str], folders: Sequence[Path]) -> dict[Path, str]:
    """Map each run folder to a name: `NAME=PATTERN` names every run in or under a folder that matches."""
    names: dict[Path, str] = {}
    ancestors = {folder: {path.resolve() for path in (folder, *folder.parents)} for folder in folders if pairs}
    for pair in pairs:
        name, _, pattern = pair.partition("=")
        require(name and pattern, f"Write {flag} {pair!r} as NAME=FOLDER. The folder may have * and ? in it.")
        pattern = str(Path(pattern).expanduser())
        matches = {Path(path).resolve() for path in (pattern, *glob.glob(pattern, recursive=True))}  # noqa: PTH207
        matched_folders = [folder for folder in folders if matches & ancestors[folder]]
        require(matched_folders, f"{flag} {pair} matches none of the runs. Give its path as you give the folders'.")
        for folder in matched_folders:
            require(names.setdefault(folder, name) == name, f"{flag} calls {folder} both {names[folder]} and {name}.")
    return names


def _without_repeats(runs: Sequence[Run], notes: list[str]) -> list[Run]:
    """Drop copies of runs and repeated seeds, which are no new evidence. The longest of the duplicates stays."""
    originals: dict[object, Run] = {}
    unique_runs = []
    for run in sorted(runs, key=lambda run: -run.curve.steps[-1]):
        curve = run.curve
        identities: dict[str, object] = {"is a copy of": (curve.started, curve.steps[0], curve.values.tobytes())}
        if run.seed is not None:
            identities["repeats the seed of"] = (run.env, run.method, run.seed)
        for relation, identity in identities.items():
            if identity in originals:
                original_folder = originals[identity].curve.folder
                original_name = "another run there" if original_folder == curve.folder else original_folder
                notes.append(f"A run in {curve.folder} {relation} {original_name}, and is left out.")
                break
        else:
            originals |= dict.fromkeys(identities.values(), run)
            unique_runs.append(run)
    return unique_runs


def _note_numbered_names(runs: Sequence[Run], notes: list[str]) -> None:
    """Append notes that say whether numbers in folder names were read as seeds or as different methods."""
    methods_by_pattern = defaultdict(set)
    unseeded_folders = defaultdict(set)
    for run in runs:
        methods_by_pattern[run.env, re.sub(r"\d+", "0", run.method)].add(run.method)
        if run.seed is None:
            unseeded_folders[run.env, run.method].add(run.curve.folder)
    for methods in methods_by_pattern.values():
        if len(methods) > 1:
            notes.append(
                f"{', '.join(sorted(methods)[:3])}{', ...' if len(methods) > 3 else ''} differ only in a number, and "
                "are kept apart. If they are seeds of one method, pool them with --group NAME=FOLDER."
            )
    if any(len(folders) > 1 for folders in unseeded_folders.values()):
        notes.append(
            "Folders that count up, like PPO_1 and PPO_2, are taken as seeds. If not, split them with --group."
        )
