"""A sweep's runs on a Ray cluster. Folders travel as bytes, so the nodes need no shared disk."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from curvrl.envs.making.entries import remember
from curvrl.errors import TrainingError, UserError, explain, import_extra, require
from curvrl.runs.run.folder import LATEST, Status, locked
from curvrl.runs.sweep.grid import Job
from curvrl.runs.sweep.job import follow
from curvrl.runs.sweep.ray_uploads import RayUploads
from curvrl.runs.sweep.snapshots import Snapshot

_SNAPSHOT_SECONDS = 20.0
_ATTEMPTS = 4


@contextmanager
def connected(address: str) -> Iterator[int]:
    """Connect to the Ray cluster and yield its number of cores."""
    require("://" not in address, "Give the cluster's host:port, and run the sweep on one of its machines.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot join a Ray cluster at {address}. Start one with: ray start --head") from error
    try:
        yield max(int(ray.cluster_resources().get("CPU", 0)), 1)
    finally:
        ray.shutdown()


def run_on_cluster(job: Job, should_stop: Callable[[], bool]) -> None:
    """A `Runner` that trains the job on a Ray node, and retries it if the node is lost."""
    import ray

    settings = {"workers": 1, **job.settings}
    task = ray.remote(**resources(settings, [node["Resources"] for node in ray.nodes()]), max_retries=0)(_run_on_node)
    with locked(job.folder):
        # A run that loses its node restarts from this snapshot, so that its result is that of an unbroken run.
        initial_snapshot = Snapshot.take(job.folder)
        uploads = RayUploads.pack(settings, (job.folder / LATEST).exists())
        remember(settings)
        for _ in range(_ATTEMPTS):
            try:
                return _receive(task.remote(settings, initial_snapshot, uploads), job, should_stop)
            except ray.exceptions.RayTaskError as error:
                error_class = UserError if isinstance(error.cause, UserError) else TrainingError
                raise error_class(explain(error.cause)) from error
            except ray.exceptions.RayError as error:
                last_failure = type(error).__name__
                initial_snapshot.put(job.folder)  # restore these files: the next node sends back only what it changes
    raise TrainingError(f"The cluster lost this run {_ATTEMPTS} times, last with a {last_failure}.")


def resources(settings: dict[str, Any], nodes: list[dict[str, float]]) -> dict[str, Any]:
    """Return the resources that a run requests from Ray, which may hide the GPUs from a task that requests none."""
    device = settings.get("device", "auto")
    require(":" not in device, "On a cluster Ray chooses each run's GPU. Give --device cuda.")
    cpus = settings["workers"]
    gpus = int(device == "cuda")
    # Ray would wait for ever for a node that fits. A request for one core is always allowed, since a cluster may grow.
    fits = (cpus, gpus) == (1, 0) or any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes)
    require(fits, f"No machine in the cluster has what --workers {cpus} and --device {device} need.")
    return {"num_cpus": cpus, "num_gpus": gpus}


def _receive(reports: Any, job: Job, should_stop: Callable[[], bool]) -> None:
    """Apply a remote run's statuses and snapshots to `job` until it ends, or cancel it when `should_stop` says so."""
    import ray

    while not should_stop():
        if ray.wait([reports], timeout=0.5)[0]:
            report = next(reports, None)
            if report is None:
                return
            job.status, job.warnings, snapshot = ray.get(report)
            if snapshot is not None:
                snapshot.put(job.folder)
    ray.cancel(reports)


def _run_on_node(
    settings: dict[str, Any], start: Snapshot, uploads: RayUploads
) -> Iterator[tuple[Status, list[str], Snapshot | None]]:
    """The Ray task: train in a temporary folder, yielding statuses, warnings and snapshots of the changed files."""
    with tempfile.TemporaryDirectory(prefix="curvrl-") as name, tempfile.TemporaryDirectory(prefix="curvrl-") as root:
        folder = Path(name)
        sent_at = time.monotonic()
        sent_stamps = start.put(folder)
        run_warnings: list[str] = []
        try:
            for status in follow(settings, folder, run_warnings, uploads.unpack(Path(root))):
                is_due = time.monotonic() - sent_at >= _SNAPSHOT_SECONDS
                snapshot = Snapshot.take(folder, sent_stamps) if is_due else None
                if snapshot:
                    sent_stamps = snapshot.stamps
                    sent_at = time.monotonic()
                yield status, run_warnings, snapshot
        except (TrainingError, UserError):
            yield Status.read(folder), run_warnings, Snapshot.take(folder, sent_stamps)
            raise
        yield Status.read(folder), run_warnings, Snapshot.take(folder, sent_stamps)
