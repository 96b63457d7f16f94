"""The steps a second and the memory of `make train`: a million steps of Hopper with the on-policy learner."""

from functools import partial

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench
from benchmarks.common.results import show_rows
from benchmarks.defaults import AGENTS
from benchmarks.speed._whole_run import time_training


def main(bench: Bench, seeds: tuple[int, ...] = SEEDS) -> None:
    results = bench.results("make-train", AGENTS)
    row = partial(results.once, partial(time_training, bench), env=BULLET_ROBOTS[0], steps=bench.steps(1_000_000))
    show_rows([row(seed=seed) for seed in bench.few(seeds)])
