"""The cost of a whole `curvrl train` command with the on-policy learner, on all cores."""

import tempfile
from pathlib import Path

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row
from curvrl.runs.run.folder import Status


def time_training(bench: Bench, env: str, steps: int, seed: int) -> Row:
    """The steps a second of the whole command, of its training alone and of its CPU time, and its peak memory."""
    arguments = ["train", "--env", env, "--gradient", "score", "--steps", steps, "--seed", seed, "--eval-episodes", 0]
    arguments += bench.size([], ["--n-envs", 2, "--workers", 1])
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_curvrl(bench, [*arguments, "--out", folder], one_thread=False)
        status = Status.read(Path(folder))
    return {
        "rate": round(steps / outcome.seconds),
        "training_rate": round(steps / status.seconds),
        "cpu_rate": round(steps / outcome.cpu_seconds),
        "megabytes": round(outcome.megabytes),
        "training_return": round(status.training_return),
    }
