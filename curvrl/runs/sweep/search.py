"""The trials of a hyperparameter search.

A trial's sampled values are saved before it starts and its result is in its run folder, so Optuna keeps no state and a
kill loses nothing.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from curvrl.agents.recipe.rules import shared_gradient
from curvrl.common import exact
from curvrl.common.files import atomic_write
from curvrl.errors import UserError, import_extra, require
from curvrl.runs.compare.curves import RETURN_TAG, read_curve
from curvrl.runs.sweep.grid import Job, Runner, gradient_of_folder, job_settings, with_values
from curvrl.runs.sweep.space import SEARCHED, Space, distributions, values_of

RECORD = "search.json"
TRIALS = "trials"
#: The fractions of a trial at which its training return is compared with the median of the finished trials.
_RUNGS = (0.3, 0.5, 0.7)
_FINISHED_BEFORE_PRUNING = 3
_RANDOM_TRIALS = 8


def most_at_once(trials: int) -> int:
    """Return the default number of parallel trials: half of them, or all the random ones if that is more.

    A trial learns only from those that have ended, so half of a search waits for the other half.
    """
    return max(-(-trials // 2), _RANDOM_TRIALS + 1)


@dataclass
class Record:
    """A search's state, saved in search.json. `start` is trial 0's settings, and `draws` each later trial's sample."""

    start: dict[str, Any]
    space: Space
    is_default_space: bool
    draws: dict[int, dict[str, Any]] = field(default_factory=dict)
    pruned: list[int] = field(default_factory=list)

    @staticmethod
    def read(out: Path) -> "Record":
        try:
            record = TypeAdapter(Record).validate_python(exact.loads((out / RECORD).read_bytes()))
            # The file is untrusted, so a default space may name only the default settings. A user's space is
            # compared with the --space file later.
            require(not record.is_default_space or record.space.keys() <= {*SEARCHED, "gradient"}, "")
            require(all(number > 0 for number in (*record.draws, *record.pruned)), "")
            require(record.draws.keys() >= set(record.pruned), "")
            for number in record.draws:
                record.changes(number)
            return record
        except (LookupError, TypeError, ValueError):
            raise UserError(
                f"{out / RECORD} is damaged, or is not a search's. Choose another --out. "
                f"The trials so far can still be read with: curvrl compare {out}"
            ) from None

    def write(self, out: Path) -> None:
        values = asdict(self) | {"draws": {str(number): draw for number, draw in self.draws.items()}}
        with atomic_write(out / RECORD) as file:
            file.write(exact.dumps(values, indent=1).encode() + b"\n")

    def changes(self, number: int) -> dict[str, Any]:
        """Return the settings that trial `number` changes from `start`."""
        return values_of(self.space, self.draws.get(number, {}))


class Search:
    """A TPE search with median pruning. Each job is sampled only as it starts, so it learns from earlier ones."""

    def __init__(self, record: Record, start: Mapping[str, Any], trials: int, out: Path, runner: Runner) -> None:
        self._optuna = import_extra("optuna", "tune")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._record = record
        self._out = out
        self._runner = runner
        extremes = {
            name: values if isinstance(values, list) else (values["low"], values["high"])
            for name, values in record.space.items()
        }
        self._start = start
        if not start.get("gradient"):
            self._start = {**start, **(gradient_of_folder(out / TRIALS) or shared_gradient(extremes))}
        self._distributions = distributions(record.space)
        self._lock = threading.Lock()
        self._reports: dict[int, dict[int, float]] = {}
        self.jobs = [Job(self.settings(number), out / TRIALS / f"{number:03d}") for number in range(trials)]
        for number in record.pruned:
            self.jobs[number].state = "pruned"

    def settings(self, number: int) -> dict[str, Any]:
        return job_settings(with_values(self._start, self._record.changes(number)))

    def run(self, job: Job, should_stop: Callable[[], bool]) -> None:
        """A `Runner` for one of `jobs`."""
        number = int(job.folder.name)
        rungs_checked = 0
        with self._lock:
            if number and number not in self._record.draws:
                self._record.draws[number] = self._draw(number)
                self._record.write(self._out)
            job.settings = self.settings(number)

        def is_pruned() -> bool:
            nonlocal rungs_checked
            rungs_reached = sum(job.status.steps >= fraction * job.settings["steps"] for fraction in _RUNGS)
            if number == 0 or rungs_reached <= rungs_checked or job.status.finished:
                return False
            reports = _read_reports(job)
            if rungs_reached - 1 not in reports:  # no episode has ended, or the events are still on another machine
                return False
            rungs_checked = rungs_reached
            with self._lock:
                if self._is_poor(reports):
                    self._record.pruned.append(number)
                    self._record.write(self._out)
                    job.state = "pruned"
            return job.state == "pruned"

        self._runner(job, lambda: should_stop() or is_pruned())

    def _draw(self, number: int) -> dict[str, Any]:
        """Sample a trial's values with TPE, from a study that is rebuilt from the other trials."""
        seed = int(np.random.SeedSequence([self._start.get("seed", 0), number]).generate_state(1)[0])
        study = self._optuna.create_study(direction="maximize")
        running = 0
        states = self._optuna.trial.TrialState
        for other_number, draws in self._record.draws.items():
            job = self.jobs[other_number]
            trial_fields: dict[str, Any] = {"params": draws, "distributions": self._distributions}
            if job.state == "pruned":
                trial_fields |= {"state": states.PRUNED, "intermediate_values": self._final_reports(other_number)}
            elif job.state == "failed":  # TPE would ignore a failed trial, and sample similar values again
                trial_fields |= {"state": states.PRUNED}
            elif job.score is not None:
                trial_fields |= {"value": job.score}
            elif job.state in ("running", "waiting"):
                trial_fields |= {"state": states.RUNNING}
                running += 1
            else:
                continue
            study.add_trial(self._optuna.trial.create_trial(**trial_fields))
        # TPE counts only finished trials toward its start-up. As a constant liar, it keeps away from running ones.
        start_up = max(_RANDOM_TRIALS - running, 1)
        study.sampler = self._optuna.samplers.TPESampler(n_startup_trials=start_up, constant_liar=True, seed=seed)
        return study.ask(self._distributions).params

    def _is_poor(self, reports: dict[int, float]) -> bool:
        """Return whether Optuna's median pruner would stop a trial with these returns at its rungs."""
        create = self._optuna.trial.create_trial
        study = self._optuna.create_study(direction="maximize")
        for number, job in enumerate(self.jobs):
            if job.state != "pruned" and job.score is not None:
                study.add_trial(create(value=job.score, intermediate_values=self._final_reports(number)))
        running = create(state=self._optuna.trial.TrialState.RUNNING, intermediate_values=reports)
        return self._optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING).prune(study, running)

    def _final_reports(self, number: int) -> dict[int, float]:
        if number not in self._reports:
            self._reports[number] = _read_reports(self.jobs[number])
        return self._reports[number]


def _read_reports(job: Job) -> dict[int, float]:
    """The training return at each rung that the job's events reach."""
    curve = read_curve(job.folder, RETURN_TAG)
    values = curve.at(np.array(_RUNGS) * job.settings["steps"]) if curve else np.empty(0)
    return {rung: float(value) for rung, value in enumerate(values) if np.isfinite(value)}
