"""Both agents on Hopper, and what the fast rollouts cost in return.

python benchmarks/hopper.py [--seeds S...]
"""

from unittest import mock

import tyro
from agent_runs import FIVE_SEEDS, summary
from evidence import show_returns, sweep
from record import once
from solvers import STEPS

from curvrl.runs.run.recorder import Recorder

ENV = "HopperBulletEnv-v0"


def step_by_step(method, **run):
    with mock.patch.object(Recorder, "needs_each_step", True):
        return summary(f"hopper {method}", **run)


def main(seeds: tuple[int, ...] = FIVE_SEEDS):
    rows = sweep("solvers", "adacurv-adam", ENV, STEPS, seeds, provider="adacurv-adam")
    rows += sweep("hopper", "npg", ENV, STEPS, seeds, algo="npg")
    rows += [once("hopper", step_by_step, method="step by step", env=ENV, steps=STEPS, seed=seed) for seed in seeds]
    show_returns(rows)


if __name__ == "__main__":
    tyro.cli(main)
