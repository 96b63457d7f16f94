"""Code shared by `sweep` and `tune`: running jobs locally or on Ray, and the live progress table."""

import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt
from rich.live import Live
from rich.table import Table

from curvrl.cli.display import table, wide_console
from curvrl.common.processes import usable_cores
from curvrl.common.settings import Settings
from curvrl.errors import explain
from curvrl.runs.sweep.cluster import connected, run_on_cluster
from curvrl.runs.sweep.grid import Job, Runner, run_all
from curvrl.runs.sweep.job import run_here

_MAX_ROWS = 20
_STATES = ("running", "failed", "waiting", "done", "skipped", "pruned")


class Batch(Settings):
    out: Path
    """The folder of all the runs."""
    config: Path | None = None
    """A file of settings for every run."""
    jobs: PositiveInt | None = None
    """Runs at a time. By default, one for each core, or one in all with --n-envs 1."""
    ray_address: str | None = None
    """Run on the Ray cluster at this HOST:PORT."""

    def limited_for(self, runs: Sequence[Mapping[str, Any]]) -> Self:
        """A copy that starts one run at a time if runs with these settings may share a device, unless `jobs` is set."""
        from curvrl.runs.run.training import may_need_device

        if self.jobs or not may_need_device(runs):
            return self
        print("A single environment may be a real device, so one run trains at a time. For a simulator, give --jobs.")
        return self.model_copy(update={"jobs": 1})


@contextmanager
def machines(batch: Batch, runs: int) -> Iterator[tuple[Runner, Callable[[Sequence[Job], Runner, int], None]]]:
    """Set up local or Ray execution, and yield a runner for one job and a function that runs a list of jobs.

    Inside the context, SIGTERM acts as Ctrl-C.
    """

    def run_jobs(jobs: Sequence[Job], runner: Runner, max_parallel: int) -> None:
        at_once = min(batch.jobs or cores, max_parallel)
        shown_warnings = set[str]()

        def refresh() -> None:
            for line in [f"{job.folder} warns: {text}" for job in jobs for text in job.warnings]:
                if line not in shown_warnings:
                    shown_warnings.add(line)
                    print(line, file=sys.stderr)
            live.update(_progress_table(jobs, batch.out), refresh=True)

        with Live(console=wide_console(), auto_refresh=False) as live:
            run_all(jobs, runner, at_once, refresh)
        if not live.console.is_terminal:
            print()  # Live ends its last line only on a terminal
        for job in jobs:
            if job.error:
                print(f"{job.folder} failed: {explain(job.error)}", file=sys.stderr)

    with ExitStack() as stack:
        runner: Runner
        if batch.ray_address:
            cores = stack.enter_context(connected(batch.ray_address))
            runner = run_on_cluster
        else:
            cores = usable_cores()
            parallel_runs = min(batch.jobs or cores, runs)
            runner = partial(run_here, workers=max(cores // parallel_runs, 1))
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield runner, run_jobs


def _progress_table(jobs: Sequence[Job], out: Path) -> Table:
    rows = [
        (
            job.folder.relative_to(out),
            job.state,
            f"{job.status.offline[0]:,} offline" if job.status.offline else f"{job.status.steps:,}",
            "" if job.status.training_return is None else f"{job.status.training_return:.1f}",
        )
        for job in sorted(jobs, key=lambda job: _STATES.index(job.state))[:_MAX_ROWS]
    ]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(job.state for job in jobs).items())
    return table(("run", "state", "steps", "return"), rows, counts)
