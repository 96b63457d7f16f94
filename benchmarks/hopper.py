"""Each provider and both agents on Hopper after 400,000 steps, and what the fast rollouts cost in return.

python benchmarks/hopper.py [--seeds S...]
"""

from unittest import mock

import numpy as np
import tyro
from agent_runs import SEEDS, summary
from record import once, show

from curvrl.runs.recorder import Recorder

CASES = (
    ("trpo", "adacurv-adam", "whole"),
    ("trpo", "cg", "whole"),
    ("trpo", "shp", "whole"),
    ("npg", "adacurv-adam", "whole"),
    ("trpo", "adacurv-adam", "step by step"),
)


def measure(rollouts, **settings):
    with mock.patch.object(Recorder, "needs_each_step", rollouts != "whole"):
        return summary(f"hopper {rollouts}", 400_000, env="HopperBulletEnv-v0", **settings)


def main(seeds: tuple[int, ...] = SEEDS):
    rows = []
    for algo, provider, rollouts in CASES:
        runs = [once("hopper", measure, algo=algo, provider=provider, rollouts=rollouts, seed=seed) for seed in seeds]
        returns = [run["mean_return"] for run in runs]
        rows.append([algo, provider, rollouts, np.mean(returns), " ".join(f"{own:.0f}" for own in returns)])
    show(["agent", "provider", "rollouts", "mean return", "each seed"], rows)


if __name__ == "__main__":
    tyro.cli(main)
