"""Search for better settings, then check the best on fresh seeds. Run it again to finish what is left."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, PositiveInt

from curvrl.cli.display import table, wide_console
from curvrl.cli.jobs import Batch, machines
from curvrl.cli.parser import Parser
from curvrl.common.settings import flat_settings
from curvrl.errors import import_extra, require
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import locked
from curvrl.runs.run.given import new_settings
from curvrl.runs.sweep.grid import job_settings
from curvrl.runs.sweep.space import Space, checked

_HEADER = ("trial", "in the search", "on fresh seeds", "IQM (95%)", "P(improvement)", "verdict", "changes")


class _Request(Batch):
    config: Path | None = None
    """A file of the settings to start from. The search may change these, but not those given by flags."""
    trials: int = Field(30, ge=2, le=1000)
    """Runs in the search. The first has the starting settings."""
    space: Path | None = None
    """A file of the settings to vary, in place of the default ones."""
    trust_space: bool = False
    """Let the --space file name any code and options, as flags may."""
    finalists: PositiveInt = 3
    """The best trials, which run again beside the first."""
    final_seeds: int = Field(4, ge=1, le=100)
    """The fresh seeds of each."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl tune", __doc__)
    parser.add_settings(_Request)
    parser.add_settings(TrainConfig)
    given = parser.read(arguments)
    request = _Request.parse({name: given.pop(name) for name in _Request.model_fields if name in given})
    start = job_settings(new_settings(request.config, given))
    space = checked(read_settings(request.space), start, request.trust_space) if request.space else None
    pinned = list(flat_settings(given))
    out = request.out
    given_twice = sorted((space or {}).keys() & pinned)
    require(not given_twice, f"Give {', '.join(given_twice)} either in --space or by its own flag, not both.")
    import_extra("optuna", "tune")

    from curvrl.runs.compare.scores import with_interval
    from curvrl.runs.sweep import tuning  # slow to import, so --help must not load it
    from curvrl.runs.sweep.search import RECORD, Search, most_at_once

    request = request.limited_for([start])
    at_once = min(request.jobs or most_at_once(request.trials), request.trials)
    with machines(request, at_once) as (runner, run_jobs):
        # Open the record before taking the lock, which creates the folder, so that a mistake leaves no folder.
        record = tuning.open_record(start, pinned, space, out, runner)
        with locked(out):
            if (out / RECORD).exists():
                # Read it again: another process may have changed it before this one held the lock.
                record = tuning.open_record(start, pinned, space, out, runner)
            trials_started = max(record.draws, default=0) + 1
            require(
                trials_started <= request.trials,
                f"{out} already has {trials_started} trials. Give --trials {trials_started} or more.",
            )
            record.write(out)
            print(f"Searching {_describe(record.space)}.", flush=True)
            search = Search(record, start, request.trials, out, runner)
            run_jobs(search.jobs, search.run, at_once)
            finals = tuning.finals(search, request.finalists, request.final_seeds, out)
            jobs = [job for finalist_jobs in finals.values() for job in finalist_jobs]
            run_jobs(jobs, runner, len(jobs))
            rows = tuning.conclude(record, finals, out)

    lines = [
        [
            *(row.method, search.jobs[int(row.method)].score, row.final_return),
            with_interval(row.iqm, row.iqm_low, row.iqm_high),
            with_interval(row.p_improvement, row.p_low, row.p_high),
            row.verdict,
            " ".join(f"{name}={value}" for name, value in record.changes(int(row.method)).items()) or "none",
        ]
        for row in rows
    ]
    wide_console().print("", table(_HEADER, lines))
    print(f"Trial {rows[0].method} is ahead on fresh seeds. To use it: curvrl train --config {out / tuning.BEST}")
    return 1 if any(job.error for job in jobs) else 0


def _describe(space: Space) -> str:
    return ", ".join(
        f"{name} in {values}" if isinstance(values, list) else f"{name} from {values['low']} to {values['high']}"
        for name, values in space.items()
    )
