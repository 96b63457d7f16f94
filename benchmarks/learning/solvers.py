"""The actor's providers on the thesis's robots, with all else equal and CG's damping tuned."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench
from benchmarks.common.results import Row
from benchmarks.common.training import compare, show_returns, summary, train
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

STEPS = 400_000
PROVIDERS = ("adacurv-adam", "shp", "kfac")
DAMPING_MULTIPLES = (0.3, 1, 3)  # of the default damping
TUNING_SEEDS = (0, 1)


def measure(bench: Bench, method: str, options: Row, env: str, steps: int, seed: int) -> Row:
    return summary(train(bench, "solvers", steps, env=env, provider=method, provider_options=options, seed=seed))


def runs(bench: Bench, jobs: int, env: str, provider: str, options: Row, seeds: Sequence[int]) -> list[Row]:
    key = {"method": provider, "options": options, "env": env, "steps": bench.steps(STEPS)}
    row = partial(bench.results("solvers", AGENTS).once, partial(measure, bench), **key)
    return bench.side_by_side([partial(row, seed=seed) for seed in bench.few(seeds)], jobs)


def best_damping(bench: Bench, jobs: int, env: str) -> float:
    with closing(make_vec_env(env, 1, workers=1)) as vec_env:
        default = TRPO("MlpPolicy", vec_env, provider="cg").provider_options["damping"]

    def mean_return(damping: float) -> float:
        rows = runs(bench, jobs, env, "cg", {"damping": damping}, TUNING_SEEDS)
        return statistics.fmean(row["mean_return"] for row in rows)

    return max((round(multiple * default, 6) for multiple in bench.few(DAMPING_MULTIPLES)), key=mean_return)


def main(
    bench: Bench, envs: tuple[str, ...] = BULLET_ROBOTS[:3], seeds: tuple[int, ...] = (*SEEDS, 103, 104), jobs: int = 2
) -> None:
    rows = []
    for env in bench.few(envs):
        damping = best_damping(bench, jobs, env)
        print(f"cg's damping on {env}: {damping}")
        rows += runs(bench, jobs, env, "cg", {"damping": damping}, seeds)
        for provider in bench.few(PROVIDERS):
            rows += runs(bench, jobs, env, provider, {}, seeds)
    compare(bench, rows, figure="solvers.png")
    show_returns(rows)
