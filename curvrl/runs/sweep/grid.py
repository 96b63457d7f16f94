"""A grid of runs: planning the jobs, running them and ranking the results."""

import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curvrl.agents.recipe.rules import shared_gradient
from curvrl.agents.recipe.settings import merge
from curvrl.common import exact
from curvrl.common.files import atomic_write, file_name
from curvrl.common.settings import flat_settings
from curvrl.envs.making.entries import pinned
from curvrl.envs.source import Source
from curvrl.errors import TrainingError, UserError, require
from curvrl.runs.run.config import PLACEMENT, TrainConfig
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import CONFIG, Status

RANKING = ("environment", "settings", "seeds", "steps", "mean return", "deviation")
MAX_RUNS = 10_000
_IN_EVERY_NAME = ("env", "algo", "provider", "seed")
_GROUP_SETTINGS = "settings.json"


@dataclass
class Job:
    """One run of a sweep. `state` is waiting, running, done, skipped, pruned or failed."""

    settings: dict[str, Any]
    folder: Path
    state: str = "waiting"
    status: Status = field(default_factory=Status)
    error: Exception | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        """The return of a finished run: in its last evaluation, or else in training."""
        if not self.status.finished:
            return None
        return (self.status.evaluation or {}).get("mean_return", self.status.training_return)


#: Runs a job and keeps its status and warnings up to date.
#: It raises if the run fails, and stops once the callback returns True.
Runner = Callable[[Job, Callable[[], bool]], None]


def plan(fixed: Mapping[str, Any], grid: Mapping[str, Sequence[Any]], out: Path) -> list[Job]:
    """Return a job for each combination in `grid`, and record each group's settings in its folder.

    A group is the seeds of one combination. The names in `grid` may be options, as in `provider_options.damping`.
    """
    count = 1
    for name, values in grid.items():
        require(values, f"Give at least one value for {name}.")
        count *= len(values)
    require(count <= MAX_RUNS, f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    names = sorted(grid, key=lambda name: name != "seed")  # every group gets its first seed early
    jobs: dict[Path, Job] = {}
    fixed = fixed if fixed.get("gradient") else {**fixed, **shared_gradient(grid)}
    for values in itertools.product(*(grid[name] for name in names)):
        point = dict(zip(names, values, strict=True))
        given = with_values(fixed, point)
        config = TrainConfig.parse(given)
        varied = [f"{name.rpartition('.')[2]}={point[name]}" for name in sorted(point) if name not in _IN_EVERY_NAME]
        group = file_name("_".join([config.algo, config.provider, *varied]))
        folder = out / file_name(config.env) / group / f"seed{config.seed}"
        job = Job(job_settings(given), folder)
        existing = jobs.setdefault(folder, job)
        require(
            not exact.differing(existing.settings, job.settings), f"Two different runs would both be named {folder}."
        )
    groups = {job.folder.parent: _group_settings(job.settings) for job in jobs.values()}
    group_gradients = {folder: gradient_of_folder(folder) for folder in groups}
    for folder, settings in groups.items():
        _require_same_settings(folder, settings, group_gradients[folder])
    env_gradients = {folder.parent: gradient for folder, gradient in group_gradients.items() if gradient}
    for job in jobs.values():
        existing_gradient = group_gradients[job.folder.parent] or env_gradients.get(job.folder.parents[1], {})
        job.settings = with_gradient(job.settings, existing_gradient)
    for folder, settings in groups.items():
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / _GROUP_SETTINGS) as file:
            file.write(exact.dumps(settings).encode() + b"\n")
    return list(jobs.values())


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` overridden by `values`, whose names may be options, as in `provider_options.damping`."""
    overrides = []
    for name, value in values.items():
        setting, dot, option = name.partition(".")
        overrides.append({setting: {option: value} if dot else value})
    return merge(settings, *overrides)


def gradient_of_folder(folder: Path) -> dict[str, str]:
    """Return the `gradient` setting of the runs already in `folder`, or {} if there are none.

    Further runs must share it, even if the default has changed since.
    """
    for config in sorted(folder.glob(f"*/{CONFIG}")):
        with suppress(UserError):  # the run itself reports an unreadable config
            if (gradient := read_settings(config).get("gradient") or "score") in ("score", "pathwise"):
                return {"gradient": gradient}
    return {}


def with_gradient(settings: Mapping[str, Any], otherwise: Mapping[str, str]) -> dict[str, Any]:
    """Return `settings`, with the gradient from `otherwise` if they specify none."""
    return {**settings, **({} if settings.get("gradient") else otherwise)}


def job_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the given settings, and return them with the total steps and the origins of the user's code."""
    config = TrainConfig.parse(given)
    return pinned(config.plain(only_given=True) | {"steps": config.steps})


def require_same(folder: Path, before: Mapping[str, Any], current: Mapping[str, Any], remedy: str = "") -> None:
    """Refuse to add runs to `folder` if their settings or code differ from those of the runs already there.

    Code is compared by its hash, because the user's files may have moved. Version 0.2 kept no record of them.
    """
    changed = [name for name in exact.differing(before, current) if name != "code"]
    require(not changed, f"{folder} holds runs with another {', '.join(changed)}. Choose another --out.")
    for where, origin in current.get("code", {}).items():
        saved_code = Source.parse({"env": "", "code": before.get("code", {})}).code
        require(
            saved_code.get(where, origin)["sha256"] == origin["sha256"],
            f"{folder} holds runs of another {where}, or it has been edited since. Choose another --out{remedy}.",
        )


def run_all(jobs: Sequence[Job], runner: Runner, at_once: int, refresh: Callable[[], None]) -> None:
    """Run the unfinished jobs, `at_once` at a time, and call `refresh` about twice a second."""
    stopping = threading.Event()

    def run_job(job: Job) -> None:
        job.state = "running"
        try:
            runner(job, stopping.is_set)
            if job.state == "running":
                job.state = "done" if job.status.finished else "waiting"
        except (OSError, TrainingError, UserError) as error:
            job.state = "failed"
            job.error = error

    for job in jobs:
        job.status = Status.read(job.folder)
        if job.state == "waiting" and job.status.finished and job.status.steps >= job.settings["steps"]:
            job.state = "skipped"
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = {pool.submit(run_job, job) for job in jobs if job.state == "waiting"}
        while futures:
            ended, futures = wait(futures, timeout=0.5, return_when=FIRST_EXCEPTION)
            for future in ended:
                future.result()
            refresh()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
        refresh()


def ranking(jobs: Sequence[Job]) -> list[tuple[str, str, int, str, float, float | None]]:
    """The rows of `RANKING`: in each environment, the groups of seeds from the best mean return down."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state != "failed" and job.score is not None:
            groups[job.settings["env"], job.folder.parent.name].append((job.score, job.status.steps))
    rows = []
    for (env, name), results in groups.items():
        scores, steps = zip(*results, strict=True)
        lengths = " to ".join(f"{end:,}" for end in sorted({min(steps), max(steps)}))
        spread = statistics.stdev(scores) if len(results) > 1 else None
        rows.append((env, name, len(results), lengths, statistics.fmean(scores), spread))
    return sorted(rows, key=lambda row: (row[0], -row[4]))


def _group_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that all seeds of a group must share, apart from those in the folder's name."""
    return {name: value for name, value in settings.items() if name not in ("steps", *PLACEMENT, *_IN_EVERY_NAME)}


def _require_same_settings(folder: Path, settings: dict[str, Any], existing_gradient: dict[str, str]) -> None:
    """Refuse a group's folder if it holds seeds that were run with other settings."""
    path = folder / _GROUP_SETTINGS
    configs = list(folder.glob(f"*/{CONFIG}"))
    if path.exists():
        try:
            before = exact.loads(path.read_bytes())
        except ValueError:
            before = None
        require(
            isinstance(before, dict) and before.keys() <= TrainConfig.model_fields.keys(),
            f"{path} is damaged, or is not a sweep's. If this command made the runs beside it, move that file away "
            "and run it again. If not, choose another --out.",
        )
        if configs or any(folder.glob("*/*.ckpt")):
            remedy = f", or delete {path} to go on with it as it is"
            require_same(folder, before | existing_gradient, with_gradient(settings, existing_gradient), remedy)
        return
    given = {name: value for name, value in flat_settings(settings | {"code": {}}).items() if value is not None}
    for config in configs:  # a run's config lists its defaults too, so only the given settings can be compared
        saved = existing_gradient | flat_settings(read_settings(config))
        require_same(folder, {name: saved.get(name) for name in given}, given)
