"""The speed of SBX's SAC and PPO, on JAX.

Install sbx-rl, best in a separate virtual environment. JAX's threads add to its CPU time, so run this again under
`taskset -c 0`: each number of cores has separate rows. Compilation is timed apart, and each rate is of the steps after
the first updates.
"""

import itertools
import time
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import PEER
from benchmarks.speed._racing import PENDULUM, time_to_solve
from curvrl.common.processes import usable_cores

#: Several steps in one compiled call are SBX's advice for speed. There is still one for each sample.
FUSED = {"train_freq": 8, "gradient_steps": 8}


class Control(gym.Env):
    """One environment of DeepMind Control, with flat observations."""

    def __init__(self, task: str) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(f"{task}-v1", num_envs=1, num_threads=1)
        self.action_space = gym.spaces.Box(-1, 1, self.pool.action_space.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Row]:
        return self.flatten(self.pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Row]:
        observations, rewards, terminated, truncated, _ = self.pool.step(action[None].astype(float))
        return self.flatten(observations), rewards[0], terminated[0], truncated[0], {}

    @staticmethod
    def flatten(observations: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack([part.ravel() for part in observations.values()], dtype=np.float32)


def time_learning(model: Any, steps: int) -> tuple[float, float]:
    """The seconds and the CPU seconds."""
    started = time.perf_counter()
    cpu_started = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - started, time.process_time() - cpu_started


def rates(bench: Bench, model: Any, first_steps: int, steps: int) -> Row:
    with closing(model.get_env()):
        first_seconds, _ = time_learning(model, first_steps)
        seconds, cpu_seconds = np.median([time_learning(model, steps) for _ in range(bench.size(3, 1))], 0)
    return {
        "rate": round(steps / seconds),
        "cpu_rate": round(steps / cpu_seconds),
        "compiling_seconds": round(first_seconds - seconds * first_steps / steps, 1),
    }


def sac_rates(bench: Bench, sbx: Any, env: str) -> Row:
    model = sbx.SAC("MlpPolicy", Control(env), seed=0, **FUSED)
    return rates(bench, model, bench.size(128, 8), bench.size(400, 8))


def sac_on_pendulum(bench: Bench, sbx: Any, env: str, seed: int) -> Row:
    model = sbx.SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed, **FUSED)  # rl-zoo3's rate for it
    model.learn(bench.size(128, 0))  # compiles
    return time_to_solve(bench, model, PENDULUM)


def ppo_rates(bench: Bench, sbx: Any, env: str, n_envs: int) -> Row:
    samples = bench.size(2048, 64)
    model = sbx.PPO("MlpPolicy", VecNormalize(make_vec_env(env, n_envs)), n_steps=samples // n_envs, seed=0)
    return rates(bench, model, samples, bench.size(4, 1) * samples)


def main(bench: Bench) -> None:
    if not can_run("SBX", "sbx", "envpool", "mujoco"):
        return
    import sbx

    print(f"On {usable_cores()} cores:")
    sac = bench.results("sbx", PEER, algo="sac", cores=usable_cores())
    ppo = bench.results("sbx", PEER, algo="ppo", cores=usable_cores())
    tasks = bench.few(("FingerSpin", "CheetahRun"))
    show_rows([sac.once(partial(sac_rates, bench, sbx), env=task) for task in tasks])
    pendulum = partial(sac.once, partial(sac_on_pendulum, bench, sbx), env="Pendulum-v1")
    show_rows([pendulum(seed=seed) for seed in bench.few(SEEDS)])
    cases = bench.few(itertools.product(("CartPole-v1", "HalfCheetah-v5"), (16, 64)))
    show_rows([ppo.once(partial(ppo_rates, bench, sbx), env=env, n_envs=n_envs) for env, n_envs in cases])
