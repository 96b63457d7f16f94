"""A grid of runs: planning it, and seeing each run to its end."""

import itertools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curvrl.errors import TrainingError, UserError, require
from curvrl.files import atomic_write, file_name
from curvrl.runs.config import PLACEMENT, TrainConfig, merge
from curvrl.runs.folder import Status

_MAX_RUNS = 10_000
_IN_EVERY_NAME = ("env", "algo", "provider", "seed")
_GROUP_SETTINGS = "settings.json"


@dataclass
class Job:
    """One run of a sweep. `state` is waiting, running, done, skipped or failed."""

    settings: dict[str, Any]
    folder: Path
    state: str = "waiting"
    status: Status = field(default_factory=Status)
    error: str = ""


#: Carries out a job, keeping its status fresh. It raises if the run fails, and gives up once the event is set.
Runner = Callable[[Job, threading.Event], None]


def plan(fixed: Mapping[str, Any], grid: Mapping[str, Sequence[Any]], out: Path) -> list[Job]:
    """A job for each combination in `grid`, whose names may be options, as in `provider_options.damping`."""
    count = 1
    for name, values in grid.items():
        require(values, f"Give at least one value for {name}.")
        count *= len(values)
    require(count <= _MAX_RUNS, f"This sweep has {count:,} runs, and the limit is {_MAX_RUNS:,}.")
    names = sorted(grid, key=lambda name: name != "seed")  # every group gets its first seed early
    jobs: dict[Path, Job] = {}
    for values in itertools.product(*(grid[name] for name in names)):
        point = dict(zip(names, values, strict=True))
        given = merge(fixed, *(_nested(name, value) for name, value in point.items()))
        config = TrainConfig.parse(given)
        varied = [f"{name.rpartition('.')[2]}={point[name]}" for name in sorted(point) if name not in _IN_EVERY_NAME]
        group = file_name("_".join([config.algo, config.provider, *varied]))
        folder = out / file_name(config.env) / group / f"seed{config.seed}"
        job = Job(config.model_dump(mode="json", exclude_unset=True) | {"steps": config.steps}, folder)
        require(jobs.setdefault(folder, job) == job, f"Two different runs would both be named {folder}.")
    for job in jobs.values():
        _claim_group(job)
    return list(jobs.values())


def run_all(jobs: Sequence[Job], runner: Runner, at_once: int, refresh: Callable[[], None]) -> None:
    stopping = threading.Event()

    def attend(job: Job) -> None:
        job.state = "running"
        try:
            runner(job, stopping)
            job.state = "done" if job.status.finished else "waiting"
        except (OSError, TrainingError, UserError) as error:
            job.state, job.error = "failed", str(error)

    for job in jobs:
        job.status = Status.read(job.folder)
        if job.status.finished and job.status.steps >= job.settings["steps"]:
            job.state = "skipped"
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = [pool.submit(attend, job) for job in jobs if job.state == "waiting"]
        while wait(futures, timeout=0.5).not_done:
            refresh()
        for future in futures:
            future.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
        refresh()


def _nested(name: str, value: Any) -> dict[str, Any]:
    outer, dot, inner = name.partition(".")
    return {outer: {inner: value} if dot else value}


def _claim_group(job: Job) -> None:
    """Keep seeds that were run with other settings from passing for this sweep's."""
    free = ("seed", "steps", *PLACEMENT, *_IN_EVERY_NAME)
    settings = {name: value for name, value in job.settings.items() if name not in free}
    path = job.folder.parent / _GROUP_SETTINGS
    if path.exists() and any(path.parent.glob("*/*.ckpt")):
        before = json.loads(path.read_bytes())
        changed = sorted(name for name in {*before, *settings} if before.get(name) != settings.get(name))
        require(not changed, f"{path.parent} holds runs with another {', '.join(changed)}. Choose another --out.")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(settings).encode() + b"\n")
