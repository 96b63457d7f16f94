"""The defaults in other libraries' environments, and whether a healthy run gives no warning."""

import warnings
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench, can_run
from benchmarks.common.results import Row, show_rows
from benchmarks.common.training import summary, train
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

TEST_SEED = 10_000


def vector_cartpole(source: str, seed: int) -> Any:
    if source == "gymnasium":
        return gym.make_vec("CartPole-v1", 16)
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=16, seed=seed, num_threads=1)


def train_cartpole(source: str, seed: int, steps: int) -> Row:
    model = TRPO("MlpPolicy", vector_cartpole(source, seed), seed=seed)
    with closing(model.get_env()), closing(make_vec_env("CartPole-v1", 10, seed + TEST_SEED, workers=1)) as test_env:
        return {"mean_return": evaluate_policy(model.learn(steps), test_env, 20)[0]}


def train_minigrid(bench: Bench, source: str, seed: int, steps: int) -> Row:
    settings = {"env": f"{source}:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"], "seed": seed}
    return {"mean_return": summary(train(bench, "minigrid", steps, **settings))["mean_return"]}


def collect_warnings(env: str, seed: int, steps: int) -> Row:
    with warnings.catch_warnings(record=True) as caught, closing(make_vec_env(env, 16, seed, workers=1)) as vec_env:
        TRPO("MlpPolicy", vec_env, seed=seed).learn(steps)
    return {"warnings": [str(warning.message) for warning in caught]}


def main(bench: Bench, seeds: tuple[int, ...] = SEEDS) -> None:
    cases = [
        ("gymnasium", train_cartpole, 100_000),
        ("envpool", train_cartpole, 100_000),
        ("minigrid", partial(train_minigrid, bench), 40_000),
    ]
    results = bench.results("own-environments", AGENTS)
    for source, measure, steps in cases:
        if can_run(source, source):
            row = partial(results.once, measure, source=source, steps=bench.steps(steps))
            show_rows([row(seed=seed) for seed in bench.few(seeds)])
    row = partial(bench.results("warnings", AGENTS).once, collect_warnings, seed=seeds[0], steps=bench.steps(30_000))
    show_rows([row(env=env) for env in bench.few(("CartPole-v1", *BULLET_ROBOTS))])
