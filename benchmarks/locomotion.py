"""The default agent beside sb3-contrib's TRPO, after a million steps.

    taskset -c 0 python benchmarks/locomotion.py [--envs ID...] [--seeds S...] [--peer-seeds S...]

Give it one core: the peer uses no more, so seconds then compare like with like.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tyro
from agent_runs import SEEDS, summary
from peer import peer_summary
from record import FIGURES, ROBOTS, once, recorded, show

from curvrl.runs.comparison import plot_curves
from curvrl.runs.curves import Curve

STEPS = 1_000_000
METHODS = {"curvrl": "locomotion", "sb3-contrib TRPO": "peer"}


def main(
    envs: tuple[str, ...] = ROBOTS, seeds: tuple[int, ...] = (*SEEDS, 103, 104), peer_seeds: tuple[int, ...] = SEEDS
):
    for env in envs:
        for seed in peer_seeds:
            once("peer", peer_summary, env=env, seed=seed, steps=STEPS)
        for seed in seeds:
            once("locomotion", partial(summary, "locomotion"), env=env, seed=seed, steps=STEPS)

    rows, groups = [], {}
    for env in ROBOTS:
        for method, name in METHODS.items():
            if runs := sorted(recorded(name, env=env), key=lambda run: run["seed"]):
                returns = [run["mean_return"] for run in runs]
                seconds = np.mean([run["seconds"] for run in runs])
                rows.append([env, method, np.mean(returns), " ".join(f"{own:.0f}" for own in returns), round(seconds)])
                groups.setdefault(env, {})[method] = [Curve(Path(), *np.array(run["curve"]).T) for run in runs]
    show(["robot", "method", "mean return", "each seed", "seconds"], rows)
    for axis in ("steps", "seconds"):
        plot_curves(groups, axis, "training return", FIGURES / f"locomotion-{axis}.png")
    if ROBOTS[0] in groups:
        plot_curves({ROBOTS[0]: groups[ROBOTS[0]]}, "seconds", "training return", FIGURES / "hopper-seconds.png")


if __name__ == "__main__":
    tyro.cli(main)
