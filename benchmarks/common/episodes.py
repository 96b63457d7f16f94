"""Playing and recording whole episodes, for the benchmarks that train through the Python interface."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.common.bench import Bench, can_run
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import require_choice

EnvMaker = Callable[[], gym.Env]
EPISODES = 100
TEST_SEED = 10_000
COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


class Episodes(NamedTuple):
    """The transitions of some episodes, as `imitate` takes them, and the means over those episodes."""

    transitions: dict[str, np.ndarray]
    mean_return: float
    mean_cost: float
    success_rate: float


def play(predict: Callable[[Any], Any], make_env: EnvMaker, episodes: int, seed: int = TEST_SEED) -> Episodes:
    transitions = []
    total_reward = 0.0
    total_cost = 0.0
    successes = 0.0
    with closing(make_env()) as env:
        for episode in range(episodes):
            observation, _ = env.reset(seed=seed + episode)
            done = False
            while not done:
                action, _ = predict(observation)
                next_observation, reward, terminated, truncated, info = env.step(action)
                transitions.append((observation, action, reward, terminated, truncated))
                total_reward += float(reward)
                total_cost += info.get("cost", 0)
                observation = next_observation
                done = terminated or truncated
            successes += float(info.get("is_success", 0))
    columns = dict(zip(COLUMNS, map(np.array, zip(*transitions, strict=True)), strict=True))
    return Episodes(columns, *(round(total / episodes, 2) for total in (total_reward, total_cost, successes)))


def evaluate(bench: Bench, model: TRPO, make_env: EnvMaker, episodes: int) -> Episodes:
    return play(partial(model.predict, deterministic=True), make_env, bench.size(episodes, 1))


def training_env(bench: Bench, make_env: EnvMaker, seed: int) -> closing:
    return closing(make_vec_env(make_env, bench.size(16, 2), seed, workers=1))


def run_parts(
    bench: Bench,
    name: str,
    parts: Mapping[str, Callable[..., Row]],
    needed_modules: Mapping[str, Sequence[str]],
    chosen: Sequence[str],
    seeds: Sequence[int],
) -> None:
    """Measure each `chosen` part on each seed, and print a table for each part."""
    for part in chosen:
        require_choice("part", part, parts)
    for part in chosen:
        if can_run(part, *needed_modules.get(part, [])):
            results = bench.results(name, AGENTS, part=part)
            show_rows([results.once(partial(parts[part], bench), seed=seed) for seed in bench.few(seeds)])
