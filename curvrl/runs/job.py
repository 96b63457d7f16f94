"""One run of a sweep in a process of its own, so that whatever it does cannot stop the others."""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from curvrl.errors import TrainingError, UserError
from curvrl.processes import exit_with_parent, start_module
from curvrl.runs.config import PLACEMENT, make_config
from curvrl.runs.folder import CONFIG, Status
from curvrl.runs.sweep import Job


def run_here(job: Job, stopping: threading.Event, workers: int) -> None:
    with closing(follow({"workers": workers, **job.settings}, job.folder)) as statuses:
        for job.status in statuses:
            if stopping.is_set():
                break


def follow(settings: Mapping[str, Any], folder: Path) -> Generator[Status, None, None]:
    """Start or resume a run, and give its status every half second. Closing this stops the run."""
    with tempfile.TemporaryFile() as output:
        arguments = (json.dumps(settings), str(folder))
        # In a session of its own, the run hears of Ctrl-C once, from here.
        process = start_module("curvrl.runs.job", *arguments, stdout=output, stderr=output, start_new_session=True)
        try:
            while process.poll() is None:
                try:
                    process.wait(0.5)
                except subprocess.TimeoutExpired:
                    yield Status.read(folder)
        finally:
            process.terminate()
            process.wait()
        if process.returncode < 0:
            raise TrainingError(f"The run was ended by signal {-process.returncode}.")
        if process.returncode > 0:
            output.seek(0)
            raise TrainingError(output.read().decode(errors="replace").strip().rpartition("\n")[2])
    yield Status.read(folder)


def _main(settings: dict[str, Any], folder: Path) -> None:
    exit_with_parent()
    from curvrl.runs import training  # the sweep's own process needs no torch

    try:
        if (folder / CONFIG).exists():
            status = training.resume(
                folder, {name: settings[name] for name in ("steps", *PLACEMENT) if name in settings}
            )
        else:
            status = training.start(make_config(settings), folder)
    except Exception as error:
        kind = "" if isinstance(error, TrainingError | UserError) else f"{type(error).__name__}: "
        sys.exit(kind + " ".join(str(error).split()))
    sys.exit(None if status.finished else "The run was stopped by a signal.")


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]), Path(sys.argv[2]))
