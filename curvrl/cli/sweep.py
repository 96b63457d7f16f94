"""Train every combination of the listed values. Run it again to finish what is left."""

import signal
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.live import Live
from rich.table import Table

from curvrl.cli.display import table, wide_console
from curvrl.cli.parser import Parser
from curvrl.errors import require
from curvrl.processes import usable_cores
from curvrl.runs.cluster import connected, run_on_cluster
from curvrl.runs.config import TrainConfig, merge
from curvrl.runs.config_file import parse_pairs, read_settings
from curvrl.runs.job import run_here
from curvrl.runs.sweep import Job, Runner, plan, run_all

_AXES = ("env", "algo", "provider", "seed")
_ROWS = 20


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl sweep", __doc__)
    for name in _AXES:
        parser.add_argument(f"--{name}s", nargs="+", metavar=name.upper(), help=f"Values of train's --{name}.")
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        metavar="NAME=A,B",
        help="Values of any other setting, such as target_kl=0.01,0.03 provider_options.damping=0.1,1.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="The folder of all the runs.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="Settings for every run.")
    parser.add_argument("--jobs", type=int, metavar="N", help="Runs at a time. By default, one for each core.")
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="Run on this Ray cluster.")
    parser.add_settings(TrainConfig, skip=_AXES)
    given = parser.read(arguments)
    grid = {name: given.pop(f"{name}s") for name in _AXES if f"{name}s" in given}
    grid |= parse_pairs(given.pop("grid", ()), lists=True)
    out, file, at_once, address = (given.pop(name, None) for name in ("out", "config", "jobs", "ray_address"))
    fixed = merge(read_settings(file) if file else {}, given)
    require("env" in grid or "env" in fixed, "Name the environments with --envs.")
    require(at_once is None or at_once >= 1, "--jobs must be at least 1.")
    jobs = plan(fixed, grid, out)

    with ExitStack() as stack:
        runner: Runner
        if address:
            cores, runner = stack.enter_context(connected(address)), run_on_cluster
        else:
            cores = usable_cores()
            runner = partial(run_here, workers=max(cores // min(at_once or cores, len(jobs)), 1))
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        live = stack.enter_context(Live(console=wide_console(), auto_refresh=False))
        run_all(jobs, runner, at_once or cores, lambda: live.update(_progress(jobs, out), refresh=True))
    if not live.console.is_terminal:
        print()  # Live ends its last line only on a terminal
    failed = [job for job in jobs if job.state == "failed"]
    for job in failed:
        print(f"{job.folder} failed: {job.error}", file=sys.stderr)
    return 1 if failed else 0


def _progress(jobs: Sequence[Job], out: Path) -> Table:
    order = ("running", "failed", "waiting", "done", "skipped")
    rows = [
        (
            job.folder.relative_to(out),
            job.state,
            f"{job.status.steps:,}",
            "" if job.status.training_return is None else f"{job.status.training_return:.1f}",
        )
        for job in sorted(jobs, key=lambda job: order.index(job.state))[:_ROWS]
    ]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(job.state for job in jobs).items())
    return table(("run", "state", "steps", "return"), rows, counts)
