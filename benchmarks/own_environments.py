"""Other people's environments with the defaults, and whether a healthy run stays quiet.

python benchmarks/own_environments.py [--seeds S...]
"""

import warnings

import envpool
import gymnasium as gym
import numpy as np
import torch
import tyro
from agent_runs import SEEDS, summary
from record import ROBOTS, once, show
from stable_baselines3.common.evaluation import evaluate_policy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

STEPS = 100_000
MINIGRID_STEPS = 40_000
VECTORS = {
    "gymnasium.make_vec": lambda seed: gym.make_vec("CartPole-v1", 16),
    "envpool": lambda seed: envpool.make_gymnasium("CartPole-v1", num_envs=16, seed=seed, num_threads=1),
}


def cartpole(source, seed, steps):
    model = TRPO("MlpPolicy", VECTORS[source](seed), seed=seed).learn(steps)
    return {"mean_return": evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed + 10_000, workers=1), 20)[0]}


def minigrid(source, seed, steps):
    settings = {
        "env": f"minigrid:{source}",
        "wrappers": ["minigrid.wrappers:ImgObsWrapper"],
        "seed": seed,
        "workers": 1,
    }
    return {"mean_return": summary("minigrid", steps, **settings)["mean_return"]}


def warnings_of(source, seed, steps):
    with warnings.catch_warnings(record=True) as said:
        TRPO("MlpPolicy", make_vec_env(source, 16, seed, workers=1), seed=seed).learn(steps)
    return {"warnings": [str(warning.message) for warning in said]}


def main(seeds: tuple[int, ...] = SEEDS):
    torch.set_num_threads(1)
    lines = []
    for source, measure, steps in [
        *((vector_source, cartpole, STEPS) for vector_source in VECTORS),
        ("MiniGrid-Empty-5x5-v0", minigrid, MINIGRID_STEPS),
    ]:
        returns = [
            once("own-environments", measure, source=source, seed=seed, steps=steps)["mean_return"] for seed in seeds
        ]
        lines.append([source, steps, np.mean(returns), ", ".join(f"{value:.3g}" for value in returns)])
    show(["environment", "steps", "mean return", "each seed"], lines)
    rows = [once("warnings", warnings_of, source=env, seed=seeds[0], steps=30_000) for env in (*ROBOTS, "CartPole-v1")]
    show(["environment", "warnings"], [[row["source"], len(row["warnings"])] for row in rows])


if __name__ == "__main__":
    tyro.cli(main)
