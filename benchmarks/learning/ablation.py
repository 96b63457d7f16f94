"""The default off-policy learner without each of its parts.

A part is measured on the tasks that it can affect. The rows are kept with the suite's, whose default rows they share.
"""

from pathlib import Path
from typing import NamedTuple

from benchmarks.common.bench import ROOT, SEEDS, Bench
from benchmarks.common.results import show
from benchmarks.learning.suite import DEFAULT_METHOD, is_available, mean, measure
from curvrl.errors import require_choice

#: Tasks, each with its action repeat.
HARD_CONTROL = tuple((task, 2) for task in ("CheetahRun", "FingerTurnHard", "HopperStand"))
#: The defaults do not learn this one, so it shows little of what a part adds.
UNLEARNED = (("AcrobotSwingup", 2),)
SPARSE = (("CartpoleSwingupSparse", 2), ("MountainCarContinuous-v0", 1))
TERMINATING = (("Hopper-v5", 1), ("HopperBulletEnv-v0", 1))


class Ablation(NamedTuple):
    flags: str
    tasks: tuple[tuple[str, int], ...] = HARD_CONTROL
    seeds: tuple[int, ...] = SEEDS[:2]


ABLATIONS = {
    "adam-critic": Ablation(
        "--critic-provider adam --learning-rate 0.01 --effort 1.3", HARD_CONTROL + UNLEARNED, (*SEEDS, 103, 104)
    ),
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


def main(
    bench: Bench,
    parts: tuple[str, ...] = tuple(ABLATIONS),
    seeds: tuple[int, ...] = (),
    checkout: Path = ROOT,
    jobs: int = 2,
) -> None:
    """
    Args:
        seeds: in place of each part's own.
    """
    for part in parts:
        require_choice("part", part, ABLATIONS)
    lines = []
    for part in bench.few(parts):
        ablation = ABLATIONS[part]
        tasks = bench.few((task, repeat) for task, repeat in ablation.tasks if is_available(task))
        runs = [(task, repeat, seed) for seed in bench.few(seeds or ablation.seeds) for task, repeat in tasks]
        default = measure(bench, DEFAULT_METHOD, "", runs, checkout, jobs)
        ablated = measure(bench, part, ablation.flags, runs, checkout, jobs)
        for task, _ in tasks:
            returns = [mean(rows, task=task) for rows in (default, ablated)]
            seconds = [mean(rows, "cpu_seconds", task=task) for rows in (default, ablated)]
            lines.append([part, task, *(f"{figure:,.0f}" for figure in returns + seconds)])
    show(["part", "task", "default", "ablated", "default's CPU s", "ablated CPU s"], lines)
