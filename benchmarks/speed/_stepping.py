"""How fast environments step with nothing to learn, under random actions, on all cores."""

import time
from contextlib import closing
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks.common.bench import BULLET_ROBOTS, Bench, can_run
from curvrl.common.processes import usable_cores
from curvrl.envs import make_vec_env
from curvrl.envs.robots.bullet import pybullet


def physics_rate(env: str, n_envs: int, steps: int) -> float:
    """The calls a second of PyBullet's `stepSimulation` alone."""
    simulate = pybullet.stepSimulation
    durations = []

    def timed_simulate(client: int) -> None:
        started = time.perf_counter()
        simulate(client)
        durations.append(time.perf_counter() - started)

    with closing(make_vec_env(env, n_envs, 0, workers=1)) as vec_env:
        vec_env.reset()
        with mock.patch.object(pybullet, "stepSimulation", timed_simulate):
            for actions in np.random.default_rng(0).normal(0, 0.6, (steps, n_envs, *vec_env.action_space.shape)):
                vec_env.step(actions)
    return len(durations) / sum(durations)


def gymnasium_rate(env: str, n_envs: int, steps: int) -> float:
    return _vector_rate(gym.make_vec(env, n_envs, "sync"), n_envs, steps)


def envpool_rate(env: str, n_envs: int, steps: int) -> float:
    import envpool

    return _vector_rate(envpool.make_gymnasium(env, num_envs=n_envs, num_threads=1), n_envs, steps)


def _vector_rate(vector_env: Any, n_envs: int, steps: int) -> float:
    with closing(vector_env):
        vector_env.reset()
        actions = np.array([[vector_env.single_action_space.sample() for _ in range(n_envs)] for _ in range(steps)])
        started = time.perf_counter()
        for step_actions in actions:
            vector_env.step(step_actions)
        return steps * n_envs / (time.perf_counter() - started)


def stepping_rates(bench: Bench, env: str) -> dict[str, int]:
    """The steps a second of each way to step `env`, summed over one process for each core."""
    if env in BULLET_ROBOTS:
        ways = {"stepSimulation alone": physics_rate}
    else:
        ways = {"Gymnasium's stepping alone": gymnasium_rate}
        if can_run("envpool's stepping", "envpool"):
            ways["envpool's stepping alone"] = envpool_rate
    cores = bench.size(usable_cores(), 1)
    sizes = {"n_envs": bench.size(8, 1), "steps": bench.size(800, 4)}
    with bench.processes(cores) as pool:
        return {name: round(sum(pool.map(partial(way, **sizes), [env] * cores))) for name, way in ways.items()}
