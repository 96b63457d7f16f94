"""The time that `curvrl compare` takes for 100 runs of 5,000 points, each with the other tags that training logs.

python benchmarks/compare_speed.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from record import once

from curvrl.events import SECONDS_TAG, EventWriter


def measure(runs, points):
    others = {f"train/other_metric_{number}": 0.5 for number in range(14)}
    with tempfile.TemporaryDirectory() as folder:
        for run in range(runs):
            with closing(EventWriter(Path(folder, "logs", f"method{run % 5}", f"seed{run}"))) as events:
                for step, value in enumerate(np.random.default_rng(run).normal(1, 5, points).cumsum(), 1):
                    events.add(2048 * step, {"rollout/ep_rew_mean": value, SECONDS_TAG: step / 5, **others})
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "curvrl", "compare", "logs", "--out", "out"], cwd=folder, check=True)
        return {"seconds": round(time.perf_counter() - started, 1)}


if __name__ == "__main__":
    print(once("compare", measure, runs=100, points=5000))
