"""The off-policy learner's wall time on HalfCheetah-v5: on two cores beside one, and to 5,000 beside SBX's SAC.

Run it on an idle Linux machine. SAC runs on one core, where it is faster. Its settings are those of a grid
that reach the return soonest on a tuning seed. No side is charged for its imports or for compiling.
"""

import math
import os
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Literal, get_args

import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.results import Row, show, show_rows
from benchmarks.defaults import AGENTS, PEER
from benchmarks.speed._racing import Race, time_to_solve
from curvrl.agents import TRPO

Part = Literal["cores", "race", "sbx"]
RACE = Race("HalfCheetah-v5", 5000, 5, 4096, 400_000)
STEPS = 100_000
TUNING_SEED = 0
SAC_ENVS = 16
#: The updates for each step of the 16 environments, and the rate. SAC's usual settings are the last.
SAC_GRID = tuple(
    {"gradient_steps": updates, "learning_rate": rate}
    for updates, rate in ((4, 3e-3), (4, 1e-3), (2, 3e-3), (16, 1e-3), (16, 3e-4))
)


def our_model(bench: Bench, seed: int) -> TRPO:
    warm_up = TRPO("MlpPolicy", RACE.env, n_envs=1)
    with closing(warm_up.get_env()):
        warm_up.learn(bench.size(1100, 1))
    return TRPO("MlpPolicy", RACE.env, planned_steps=bench.steps(STEPS), seed=seed)


def use_cores(bench: Bench, count: int) -> None:
    if not bench.tiny:  # a tiny run shares its process with others
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
        torch.set_num_threads(count)


def time_learning(bench: Bench, used_cores: int, seed: int) -> Row:
    use_cores(bench, used_cores)
    model = our_model(bench, seed)
    with closing(model.get_env()):
        started = perf_counter()
        model.learn(bench.steps(STEPS))
        return {"seconds": round(perf_counter() - started, 1), "reward_per_step": model.reward_per_step}


def race_ours(bench: Bench, seed: int) -> Row:
    use_cores(bench, 2)
    return time_to_solve(bench, our_model(bench, seed), RACE)


def race_sac(bench: Bench, most_seconds: float, settings: Row, seed: int) -> Row:
    use_cores(bench, 1)
    import sbx

    env = make_vec_env(RACE.env, bench.size(SAC_ENVS, 1), seed)
    model = sbx.SAC("MlpPolicy", env, learning_starts=bench.size(5000, 4), seed=seed, **settings)
    model.learn(bench.size(5100, 0))  # compiles
    return time_to_solve(bench, model, RACE, most_seconds)


def sac_rows(bench: Bench, seeds: tuple[int, ...]) -> list[Row]:
    results = bench.results("half-cheetah", PEER, part="sbx")

    def row(most_seconds: float, settings: Row, seed: int) -> Row:
        measure = partial(bench.in_new_process, race_sac, bench, most_seconds, settings, seed)
        return results.once(lambda **_: measure(), settings=settings, seed=seed)

    best_settings = SAC_GRID[0]
    best_seconds = math.inf
    for settings in bench.few(SAC_GRID):
        seconds = seconds_of(row(best_seconds, settings, TUNING_SEED))
        if seconds < best_seconds:
            best_settings = settings
            best_seconds = seconds
    return [row(math.inf, best_settings, seed) for seed in bench.few(seeds)]


def seconds_of(row: Row) -> float:
    return row["seconds"] if row.get("is_solved", True) else math.inf


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part), seeds: tuple[int, ...] = SEEDS) -> None:
    if not can_run(RACE.env, "mujoco"):
        return

    def our_row(part: Part, function: Callable[..., Row], **key: int) -> Row:
        measure = partial(bench.in_new_process, function, bench, *key.values())
        return bench.results("half-cheetah", AGENTS, part=part).once(lambda **_: measure(), **key)

    rows: dict[str, list[Row]] = {}
    for seed in bench.few(seeds):  # the cases take turns, so that a change in the machine's speed affects all alike
        for cores in (1, 2) if "cores" in parts else ():
            row = our_row("cores", time_learning, used_cores=cores, seed=seed)
            rows.setdefault(f"{STEPS:,} steps on {cores} of the cores", []).append(row)
        if "race" in parts:
            rows.setdefault(f"to {RACE.target:,}", []).append(our_row("race", race_ours, seed=seed))
    if "sbx" in parts and can_run("SBX", "sbx"):
        rows[f"SBX's SAC to {RACE.target:,}"] = sac_rows(bench, seeds)
    show_rows([row for group in rows.values() for row in group])
    medians = {name: statistics.median(map(seconds_of, group)) for name, group in rows.items()}
    show(["", "median seconds"], list(medians.items()))
