"""The thesis's figure 5.4 under its own settings: NPG and TRPO, each with and without AdaCurv."""

import itertools
from functools import partial

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench
from benchmarks.common.results import Row
from benchmarks.common.training import compare, show_returns, summary, train
from benchmarks.defaults import AGENTS

STEPS = 1_000_000
BASELINE = "trpo cg"
METHODS = (BASELINE, "npg adacurv-adam", "npg cg", "trpo adacurv-adam")


def measure(bench: Bench, method: str, env: str, steps: int, seed: int) -> Row:
    algo, provider = method.split()
    return summary(train(bench, "thesis", steps, env=env, algo=algo, provider=provider, preset="thesis", seed=seed))


def main(
    bench: Bench, envs: tuple[str, ...] = BULLET_ROBOTS[:3], seeds: tuple[int, ...] = SEEDS, jobs: int = 2
) -> None:
    row = partial(bench.results("thesis", AGENTS).once, partial(measure, bench), steps=bench.steps(STEPS))
    cases = itertools.product(bench.few(envs), bench.few(METHODS, 2), bench.few(seeds))
    rows = bench.side_by_side([partial(row, method=method, env=env, seed=seed) for env, method, seed in cases], jobs)
    compare(bench, rows, "--baseline", BASELINE, figure="thesis.png")
    show_returns(rows)
