"""One run of a sweep in a process of its own, so that whatever it does cannot stop the others."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from curvrl.common import exact
from curvrl.common.processes import exit_with_parent, start_module
from curvrl.envs.making.entries import remember, require_unchanged
from curvrl.envs.making.origins import STAND_INS
from curvrl.errors import TrainingError, UserError, explain
from curvrl.runs.run.config import PLACEMENT, TrainConfig
from curvrl.runs.run.folder import CONFIG, LATEST, Status
from curvrl.runs.run.given import NAMES, keep_start
from curvrl.runs.sweep.grid import Job

_SECONDS_TO_SAVE = 5.0
_MISTAKE = 2  # an exit status


def run_here(job: Job, should_stop: Callable[[], bool], workers: int) -> None:
    with closing(follow({"workers": workers, **job.settings}, job.folder)) as statuses:
        for job.status in statuses:
            if should_stop():
                break


def follow(
    settings: Mapping[str, Any], folder: Path, stand_ins: Mapping[str, str] | None = None
) -> Generator[Status, None, None]:
    """Start or resume a run, and give its status every half second. Closing this stops the run."""
    with tempfile.TemporaryFile() as output:
        arguments = (exact.dumps(settings), exact.dumps(stand_ins or {}), str(folder))
        # In a session of its own, the run hears of Ctrl-C once, from here.
        process = start_module(__name__, *arguments, stdout=output, stderr=output, start_new_session=True)
        try:
            while process.poll() is None:
                try:
                    process.wait(0.5)
                except subprocess.TimeoutExpired:
                    yield Status.read(folder)
        finally:
            _stop(process)
        if process.returncode < 0:
            raise TrainingError(f"The run was ended by signal {-process.returncode}.")
        if process.returncode > 0:
            output.seek(0)
            message = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            kind = UserError if message and process.returncode == _MISTAKE else TrainingError
            raise kind(message or f"The run ended with status {process.returncode}, and gave no reason.")
    yield Status.read(folder)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """A run that does not answer, like any on Windows, is left with its last periodic checkpoint."""
    process.terminate()
    try:
        process.wait(_SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _main(settings: dict[str, Any], stand_ins: dict[str, str], folder: Path) -> None:
    exit_with_parent()
    STAND_INS.update({name: Path(path) for name, path in stand_ins.items()})
    from curvrl.runs.run import training  # the sweep's own process needs no torch

    try:
        require_unchanged(settings)
        remember(settings)
        keep_start(settings)
        if (folder / CONFIG).exists() or (folder / LATEST).exists():
            # The run's config has the providers' options, in their types.
            again = {"steps", *PLACEMENT, *NAMES} - {"provider_options", "critic_provider_options"}
            status = training.resume(folder, {name: settings[name] for name in again & settings.keys()})
        else:
            status = training.start(TrainConfig.parse(settings), folder)
    except Exception as error:
        sys.stdout.flush()  # so that the message is the last line
        print("\n" + " ".join(explain(error).split()), file=sys.stderr)
        sys.exit(_MISTAKE if isinstance(error, UserError) else 1)
    sys.exit(None if status.finished else "The run was stopped by a signal.")


if __name__ == "__main__":
    _main(exact.loads(sys.argv[1]), exact.loads(sys.argv[2]), Path(sys.argv[3]))
