"""Running one job of a sweep in a separate process, so that its failure cannot stop the others."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from curvrl.common import exact
from curvrl.common.processes import exit_with_parent, start_module
from curvrl.envs.making.entries import remember, require_unchanged
from curvrl.envs.making.origins import STAND_INS
from curvrl.errors import TrainingError, UserError, explain
from curvrl.runs.run.config import PLACEMENT, TrainConfig
from curvrl.runs.run.folder import CONFIG, LATEST, Status
from curvrl.runs.run.given import NAMES, trust_sources
from curvrl.runs.sweep.grid import Job

_SECONDS_TO_SAVE = 5.0
_USER_ERROR_EXIT_STATUS = 2


def run_here(job: Job, should_stop: Callable[[], bool], workers: int) -> None:
    """Run a job on this machine. With `workers` bound, this is a `Runner`."""
    with closing(follow({"workers": workers, **job.settings}, job.folder, job.warnings)) as statuses:
        for job.status in statuses:
            if should_stop():
                break


def follow(
    settings: Mapping[str, Any], folder: Path, run_warnings: list[str], stand_ins: Mapping[str, str] | None = None
) -> Generator[Status, None, None]:
    """Start or resume a run in a child process, and yield its status every half second.

    Closing the generator stops the run. The list `run_warnings` is kept up to date with the run's warnings.
    `stand_ins` maps paths in the settings to their copies on a Ray node.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory(prefix="curvrl-") as scratch:
        warnings_file = Path(scratch, "warnings.txt")
        warnings_file.touch()
        arguments = (exact.dumps(settings), exact.dumps(stand_ins or {}), str(warnings_file), str(folder))
        # A new session keeps the terminal's Ctrl-C from the child, which gets a single signal from this process.
        process = start_module(__name__, *arguments, stdout=output, stderr=output, start_new_session=True)
        try:
            while process.poll() is None:
                try:
                    process.wait(0.5)
                except subprocess.TimeoutExpired:
                    run_warnings[:] = _read_warnings(warnings_file)
                    yield Status.read(folder)
        finally:
            _stop(process)
            run_warnings[:] = _read_warnings(warnings_file)
        if process.returncode < 0:
            raise TrainingError(f"The run was ended by signal {-process.returncode}.")
        if process.returncode > 0:
            output.seek(0)
            message = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            error_class = UserError if message and process.returncode == _USER_ERROR_EXIT_STATUS else TrainingError
            raise error_class(message or f"The run ended with status {process.returncode}, and gave no reason.")
    yield Status.read(folder)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Terminate the run, and kill it if it does not exit in time.

    A killed run, like any stopped run on Windows, is left with its last periodic checkpoint.
    """
    process.terminate()
    try:
        process.wait(_SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _write_warnings_to(path: Path) -> None:
    """Append each warning that this process would show to `path`, as one line."""

    def write(message: Warning | str, *_: Any, **__: Any) -> None:
        with suppress(OSError), path.open("ab") as file:  # like Python's own, it must not stop the run
            file.write(" ".join(str(message).split()).encode(errors="replace") + b"\n")

    warnings.showwarning = write


def _read_warnings(path: Path) -> list[str]:
    """Return the warnings in `path`, without a last one that is still being written."""
    return [line.decode(errors="replace") for line in path.read_bytes().split(b"\n")[:-1]]


def _main(settings: dict[str, Any], stand_ins: dict[str, str], warnings_file: Path, folder: Path) -> None:
    """The child process: start or resume the run. A failure's message is the last line of its output."""
    exit_with_parent()
    _write_warnings_to(warnings_file)
    STAND_INS.update({name: Path(path) for name, path in stand_ins.items()})
    from curvrl.runs.run import training  # the sweep's own process needs no torch

    try:
        require_unchanged(settings)
        remember(settings)
        trust_sources(settings)
        if (folder / CONFIG).exists() or (folder / LATEST).exists():
            # The providers' options are left out: the run's config already has them, converted to their types.
            passed_on_resume = {"steps", *PLACEMENT, *NAMES} - {"provider_options", "critic_provider_options"}
            status = training.resume(folder, {name: settings[name] for name in passed_on_resume & settings.keys()})
        else:
            status = training.start(TrainConfig.parse(settings), folder)
    except Exception as error:
        sys.stdout.flush()  # so that the message is the last line
        print("\n" + " ".join(explain(error).split()), file=sys.stderr)
        sys.exit(_USER_ERROR_EXIT_STATUS if isinstance(error, UserError) else 1)
    sys.exit(None if status.finished else "The run was stopped by a signal.")


if __name__ == "__main__":
    _main(exact.loads(sys.argv[1]), exact.loads(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
