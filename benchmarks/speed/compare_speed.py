"""The CPU time of `curvrl compare` on 100 and 1,000 runs of five methods, with all that training leaves in a folder.

python benchmarks/compare_speed.py
"""

import resource
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from record import once, show

from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import write_settings

POINTS = 1000


def measure(runs, points):
    others = {f"train/other_metric_{number}": 0.5 for number in range(14)}
    with tempfile.TemporaryDirectory() as temporary:
        for run in range(runs):
            folder = Path(temporary, "logs", str(run))
            with closing(EventWriter(folder)) as events:
                for step, value in enumerate(np.random.default_rng(run).normal(1, 5, points).cumsum(), 1):
                    # No two runs share their steps, which is the costly case.
                    events.add(2048 * step + run, {"rollout/ep_rew_mean": value, SECONDS_TAG: step / 5, **others})
            config = TrainConfig.parse({"env": "Hopper-v5", "seed": run, "target_kl": (1 + run % 5) / 100})
            write_settings(folder / "config.yaml", config.model_dump(mode="json"))
        command = [sys.executable, "-m", "curvrl", "compare", "logs", "--out", "out"]
        before = _cpu_seconds()
        subprocess.run(command, cwd=temporary, check=True, stdout=subprocess.DEVNULL)
        return {"cpu_seconds": round(_cpu_seconds() - before, 1)}


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    few, many = (once("compare", measure, runs=runs, points=POINTS)["cpu_seconds"] for runs in (100, 1000))
    show(["100 runs", "1,000 runs", "ratio"], [[few, many, many / few]])
