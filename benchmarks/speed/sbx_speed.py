"""SBX's SAC and PPO, on JAX. Run it with the Python of an environment of its own, on an idle machine.

    python -m venv sbx && sbx/bin/pip install sbx-rl "gymnasium[mujoco]" envpool
    sbx/bin/python benchmarks/sbx_peer.py && taskset -c 0 sbx/bin/python benchmarks/sbx_peer.py

JAX's threads add to its CPU time, hence the run on one core. Compilation is timed apart:
each rate is of steps after the first updates.
"""

import json
import os
import time
from pathlib import Path

import envpool
import gymnasium as gym
import numpy as np
from sbx import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

RESULTS = Path(__file__).resolve().parent / "results" / "sbx.jsonl"
#: Several steps in one compiled call are SBX's advice for speed. There is still one for each sample.
FUSED = {"train_freq": 8, "gradient_steps": 8}


class Control(gym.Env):
    """One world of DeepMind Control, with flat observations."""

    def __init__(self, task):
        self.pool = envpool.make_gymnasium(f"{task}-v1", num_envs=1, num_threads=1)
        self.action_space = gym.spaces.Box(-1, 1, self.pool.action_space.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, seed=None, options=None):
        return self.flat(self.pool.reset()[0]), {}

    def step(self, action):
        seen, reward, terminated, truncated, _ = self.pool.step(action[None].astype(float))
        return self.flat(seen), reward[0], terminated[0], truncated[0], {}

    @staticmethod
    def flat(seen):
        return np.hstack([part.ravel() for part in seen.values()], dtype=np.float32)


def timed(model, steps):
    wall = time.perf_counter()
    cpu = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - wall, time.process_time() - cpu


def rates(model, first_steps, steps):
    first = timed(model, first_steps)[0]
    (wall, cpu) = np.median([timed(model, steps) for _ in range(3)], 0)
    compiling = first - wall * first_steps / steps
    return {"rate": round(steps / wall), "cpu_rate": round(steps / cpu), "compiling_seconds": round(compiling, 1)}


def pendulum(seed):
    """With rl-zoo3's rate for it, until 20 episodes score -200."""
    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, **FUSED)
    test = make_vec_env("Pendulum-v1", 20)
    timed(model, 128)
    seconds = np.zeros(2)
    while model.num_timesteps < 20_000 and (test.seed(0) and evaluate_policy(model, test, 20)[0] < -200):
        seconds += timed(model, 400)
    return {"steps": model.num_timesteps, "seconds": round(seconds[0], 1), "cpu_seconds": round(seconds[1], 1)}


def measurements():
    for task in ("FingerSpin", "CheetahRun"):
        yield {"algo": "sac", "env": task, **rates(SAC("MlpPolicy", Control(task), seed=0, **FUSED), 128, 400)}
    for seed in (100, 101, 102):
        yield {"algo": "sac", "env": "Pendulum-v1", "seed": seed, **pendulum(seed)}
    for env in ("HalfCheetah-v5", "CartPole-v1"):
        for count in (16, 64):
            model = PPO("MlpPolicy", VecNormalize(make_vec_env(env, count)), n_steps=2048 // count, seed=0)
            yield {"algo": "ppo", "env": env, "n_envs": count, **rates(model, 2048, 8192)}


if __name__ == "__main__":
    with RESULTS.open("a") as file:
        file.writelines(json.dumps(row | {"cores": len(os.sched_getaffinity(0))}) + "\n" for row in measurements())
    print(RESULTS.read_text())
