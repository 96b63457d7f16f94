"""The default off-policy learner without each of its parts (install mujoco).

    python benchmarks/ablation.py [--parts NAME...]

A part is measured on the tasks that it can affect. The rows are kept with the suite's, whose default rows they share.
"""

from pathlib import Path
from typing import NamedTuple

import tyro
from record import show
from suite import HERE, SEEDS, mean, measure

#: Tasks, each with its action repeat.
HARD_CONTROL = tuple((task, 2) for task in ("CheetahRun", "FingerTurnHard", "HopperStand", "AcrobotSwingup"))
SPARSE = (("CartpoleSwingupSparse", 2), ("MountainCarContinuous-v0", 1))
TERMINATING = (("Hopper-v5", 1), ("HopperBulletEnv-v0", 1))


class Ablation(NamedTuple):
    flags: str
    tasks: tuple[tuple[str, int], ...] = HARD_CONTROL
    seeds: tuple[int, ...] = SEEDS


ABLATIONS = {
    "adam-critic": Ablation("--critic-provider adam --effort 1.3", seeds=(*SEEDS, 103, 104)),
    "adam-actor": Ablation("--provider adam"),
    "no-novelty": Ablation("--novelty-coef 0", HARD_CONTROL + SPARSE),
    "no-dynamics": Ablation("--dynamics-coef 0"),
    "one-step-targets": Ablation("--gae-lambda 0"),
    "uniform-replay": Ablation("--replay-recency 1"),
    "white-noise": Ablation("--noise-correlation 0"),
    "constant-gamma": Ablation("--gamma 0.99"),
    "constant-update-ratio": Ablation("--update-ratio 0.11"),  # as many updates in all, over 150,000 steps
    "no-actor-warm-up": Ablation("--actor-starts 0", (("HalfCheetah-v5", 1),)),
    "constant-weight-decay": Ablation("--adaptive-weight-decay 0", SPARSE),
    "one-critic": Ablation("--n-critics 1", TERMINATING),
    "no-input-decay": Ablation("--actor-input-decay 0", TERMINATING),
    "keep-unrewarded": Ablation("--no-forget-unrewarded", SPARSE[:1]),
    "no-long-horizon": Ablation("--no-adapt-horizon", (("Swimmer-v5", 1),)),
}


def main(parts: tuple[str, ...] = tuple(ABLATIONS), checkout: Path = HERE.parent, jobs: int = 2):
    lines = []
    for part in parts:
        ablation = ABLATIONS[part]
        runs = [(task, repeat, seed) for seed in ablation.seeds for task, repeat in ablation.tasks]
        default = measure("curvrl", "", runs, checkout, jobs)
        ablated = measure(part, ablation.flags, runs, checkout, jobs)
        for task, _ in ablation.tasks:
            figures = [
                mean(rows, field, task=task) for field in ("mean_return", "cpu_seconds") for rows in (default, ablated)
            ]
            lines.append([part, task, *(f"{figure:,.0f}" for figure in figures)])
    show(["part", "task", "default", "ablated", "default's CPU s", "ablated CPU s"], lines)


if __name__ == "__main__":
    tyro.cli(main)
