"""Tuning from end to end: the search, the best trials again on fresh seeds, and the winner's settings."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.common.settings import flat_settings
from curvrl.envs.making import entries
from curvrl.errors import TrainingError, UserError, require
from curvrl.runs.compare.scores import Row, score_rows
from curvrl.runs.policy import open_model
from curvrl.runs.run.config import PLACEMENT
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import CONFIG, LATEST, require_empty
from curvrl.runs.sweep.grid import Job, Runner, gradient_of_folder, require_same, with_gradient, with_values
from curvrl.runs.sweep.search import RECORD, TRIALS, Record, Search
from curvrl.runs.sweep.space import SEARCHED, Space, around

BEST = "best.yaml"


def open_record(
    start: Mapping[str, Any], pinned: Sequence[str], space: Space | None, out: Path, runner: Runner
) -> Record:
    """Load the search in `out`, or create a new one. The default space leaves the `pinned` settings alone."""
    experiment = {name: value for name, value in start.items() if name not in PLACEMENT}
    if (out / RECORD).exists():
        record = Record.read(out)
        existing_gradient = gradient_of_folder(out / TRIALS)
        before = {
            **_comparable_settings(record.start | existing_gradient),
            "--space": None if record.is_default_space else record.space,
        }
        current = {**_comparable_settings(with_gradient(experiment, existing_gradient)), "--space": space}
        require_same(out, before, current)
        record.start = experiment  # the user's files may have moved
        require(not record.space.keys() & pinned, f"The search in {out} varies a setting that a flag now fixes.")
        return record
    require_empty(out)
    if space is not None:
        _resolve_defaults(start, runner)  # a mistake would otherwise fail every trial in turn
        return Record(experiment, space, is_default_space=False)
    searched = [name for name in SEARCHED if name not in pinned]
    recipe = _resolve_defaults(_without(start, searched), runner)
    space = around({name: recipe.get(name) for name in searched})
    require(space, "The flags fix every setting of the default space. Give another with --space.")
    return Record(experiment, space, is_default_space=True)


def finals(search: Search, finalists: int, seeds: int, out: Path) -> dict[int, list[Job]]:
    """Jobs for trial 0 and for the best of the others, on seeds that the search did not see."""
    scores = {
        number: job.score
        for number, job in enumerate(search.jobs)
        if number and job.state in ("done", "skipped") and job.score is not None
    }
    if not scores:
        if all(isinstance(job.error, UserError) for job in search.jobs[1:]):
            raise UserError("Every trial was refused. Fix the space, and choose another --out.")
        raise TrainingError("No trial gave a return. Each must run to its end, and finish an episode.")
    jobs = {}
    for number in [0, *sorted(scores, key=lambda number: -scores[number])[:finalists]]:
        settings = search.settings(number)
        fresh_seeds = [(settings.get("seed", 0) + offset) % 2**32 for offset in range(1, seeds + 1)]
        jobs[number] = [Job(settings | {"seed": seed}, out / f"finals/{number:03d}/seed{seed}") for seed in fresh_seeds]
    return jobs


def conclude(record: Record, jobs: Mapping[int, Sequence[Job]], out: Path) -> list[Row]:
    """Rank the finalists that finished every seed, each named by its number, and write the winner's settings."""
    scores = {
        str(number): [np.array([job.score for job in finalist_jobs])]
        for number, finalist_jobs in jobs.items()
        if all(job.score is not None and job.error is None for job in finalist_jobs)
    }
    if not scores:
        raise TrainingError("No finalist finished all of its seeds. Run the command again to retry them.")
    rows = score_rows(record.start["env"], record.start["steps"], scores, "0" if "0" in scores else None)
    rows.sort(key=lambda row: -row.final_return)
    winner = int(rows[0].method)
    best = with_values(record.start, record.changes(winner)) | gradient_of_folder(jobs[winner][0].folder.parent)
    write_settings(out / BEST, entries.pinned(best))
    return rows


def _resolve_defaults(settings: Mapping[str, Any], runner: Runner) -> dict[str, Any]:
    """Return the flattened settings with every default resolved.

    Defaults depend on the environment, so a run is started and then stopped at its first checkpoint.
    """
    with tempfile.TemporaryDirectory(prefix="curvrl-") as name:
        job = Job(dict(settings), Path(name))
        if settings.get("learn_offline"):  # the first checkpoint follows it
            job.settings["learn_offline"] = 1
        runner(job, (job.folder / LATEST).exists)
        values = flat_settings(read_settings(job.folder / CONFIG))
        if chosen_by_agent := [name for name in SEARCHED if name in values and values[name] is None]:
            agent = open_model(job.folder / LATEST)[0]
            values |= {name: getattr(agent, name) for name in chosen_by_agent}
        return values


def _comparable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the settings for `require_same`, except "code", which it compares separately."""
    return flat_settings({**settings, "code": {}}) | {"code": settings.get("code", {})}


def _without(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return with_values({}, {name: value for name, value in flat_settings(settings).items() if name not in names})
