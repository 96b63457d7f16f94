"""The command in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from curvrl.agents.checkpoint import read_checkpoint

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}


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


def weights(folder):
    policy = read_checkpoint(folder / "latest.ckpt")["agent"]["policy"]
    return {name: tensor.tolist() for name, tensor in policy.items()}
