"""Helpers that run the `curvrl` command in a subprocess, and that read and write its checkpoints."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from curvrl.agents.files.archive import FORMAT, read_archive, write_archive

_FOLDERS = os.pathsep.join(map(str, Path(__file__).resolve().parents[:2]))  # the tests, and the code that they test
ENVIRONMENT = {**os.environ, "PYTHONPATH": _FOLDERS, "OMP_NUM_THREADS": "1"}


def launch(command, folder, prelude=""):
    """Starts the command in `folder` and returns the process. `prelude` is Python code that runs first."""
    script = f"{prelude}\nfrom curvrl.cli import main\nraise SystemExit(main())"
    arguments = [sys.executable, "-c", script, *command.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(arguments, cwd=folder, env=ENVIRONMENT, text=True, start_new_session=True, **pipes)


def wait_until(condition, process):
    """Waits until `condition()` is true. Fails if the process exits first, or after 180 seconds."""
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_checkpoint(path):
    """Returns a checkpoint's contents as they are on disk, without migrating them to the current format."""
    with zipfile.ZipFile(path) as archive:
        return read_archive(archive)[1]


def write_checkpoint(path, contents, version=FORMAT):
    with path.open("wb") as file:
        write_archive(file, version, contents)


def weights(folder):
    """Returns the policy's weights in a run's latest checkpoint, as lists that `==` compares exactly."""
    policy = read_checkpoint(folder / "latest.ckpt")["agent"]["policy"]
    return {name: tensor.tolist() for name, tensor in policy.items()}
