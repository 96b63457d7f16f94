"""The command in a process of its own."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from curvrl.agents.files.archive import read_archive, write_archive
from curvrl.agents.files.migrate import FORMAT

_FOLDERS = os.pathsep.join(map(str, Path(__file__).resolve().parents[:2]))  # the tests, and the code that they test
ENVIRONMENT = {**os.environ, "PYTHONPATH": _FOLDERS, "OMP_NUM_THREADS": "1"}


def launch(command, folder, prelude=""):
    script = f"{prelude}\nfrom curvrl.cli import main\nraise SystemExit(main())"
    arguments = [sys.executable, "-c", script, *command.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(arguments, cwd=folder, env=ENVIRONMENT, text=True, start_new_session=True, **pipes)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_checkpoint(path):
    """As it is on disk, in whichever format."""
    with zipfile.ZipFile(path) as archive:
        return read_archive(archive)[1]


def write_checkpoint(path, contents, version=FORMAT):
    with path.open("wb") as file:
        write_archive(file, version, contents)


def weights(folder):
    policy = read_checkpoint(folder / "latest.ckpt")["agent"]["policy"]
    return {name: tensor.tolist() for name, tensor in policy.items()}
