"""A stand-in for training, whose return is known: it peaks at a target_kl of 0.05 and a gamma of 0.9."""

import math
import os
import signal
from contextlib import closing
from pathlib import Path

from curvrl.common.events import EventWriter, discard_after
from curvrl.runs.run.config_file import write_settings
from curvrl.runs.run.folder import Status

DEFAULTS = {"target_kl": 0.02, "gamma": 0.95, "n_steps": 128, "seed": 0}


def true_return(settings):
    settings = DEFAULTS | settings
    return -abs(math.log(settings["target_kl"] / 0.05)) - abs(settings["gamma"] - 0.9)


def run(job, should_stop, workers):
    """A fake `run_here` that lists each start in starts.txt. If KILL_IN names the job's folder, it dies midway."""
    settings = DEFAULTS | job.settings
    total = job.settings["steps"]
    with Path("starts.txt").open("a") as starts:
        print(job.folder.as_posix(), file=starts)
    job.folder.mkdir(parents=True, exist_ok=True)
    write_settings(job.folder / "config.yaml", settings)
    discard_after(job.folder, -1)
    score = true_return(settings) + 0.001 * settings["seed"]
    with closing(EventWriter(job.folder)) as events:
        for step in range(total // 10, total + 1, total // 10):
            events.add(step, {"rollout/ep_rew_mean": score})
            job.status = Status(step, total, 1.0, score, step == total, {"mean_return": score})
            if step > total / 2 and job.folder.as_posix() == os.environ.get("KILL_IN"):
                os.kill(os.getpid(), signal.SIGKILL)
            if should_stop():
                break
    job.status.write(job.folder)
