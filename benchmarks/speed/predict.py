"""The time of `predict`, beside that of SB3's PPO. Each has its default network. Run it on an idle machine."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3 import PPO

from benchmarks.common.bench import Bench
from benchmarks.common.measuring import median_seconds
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO

TASKS = ("CartPole-v1", "Pendulum-v1", "HalfCheetah-v5")
BATCHES = (1, 16, 4096)


def microseconds(bench: Bench, task: str, batch: int) -> Row:
    """For the deterministic action. A batch of 1 is one observation with no batch axis."""
    models = {
        "PPO": PPO("MlpPolicy", task),
        "off-policy": TRPO("MlpPolicy", task),
        "on-policy": TRPO("MlpPolicy", task, gradient="score"),
    }
    space = models["PPO"].observation_space
    observations = space.sample() if batch == 1 else np.stack([space.sample() for _ in range(batch)])
    calls = bench.size(300 if batch < 100 else 20, 1)

    def predict(model: Any) -> None:
        for _ in range(calls):
            model.predict(observations, deterministic=True)

    seconds = median_seconds({name: partial(predict, model) for name, model in models.items()}, bench.size(5, 1))
    return {name: round(1e6 * seconds[name] / calls) for name in models}


def main(bench: Bench) -> None:
    results = bench.results("predict", AGENTS)
    cases = itertools.product(bench.few(TASKS), bench.few(BATCHES))
    show_rows([results.once(partial(microseconds, bench), task=task, batch=batch) for task, batch in cases])
