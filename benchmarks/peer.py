"""Train sb3-contrib's TRPO with rl-zoo3's settings on the reference PyBullet robots.

    python benchmarks/peer.py [--envs ID...] [--seeds S...]

Each run leaves a summary in benchmarks/results/peer/ and is skipped once it has one.
"""

import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pybullet_envs_gymnasium  # noqa: F401  (registers the reference robots)
import torch
import tyro
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

ROBOTS = ("HopperBulletEnv-v0", "Walker2DBulletEnv-v0", "HalfCheetahBulletEnv-v0", "AntBulletEnv-v0")
RESULTS = Path(__file__).parent / "results" / "peer"
ZOO_SETTINGS = {
    "n_steps": 1024,
    "batch_size": 128,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "cg_max_steps": 25,
    "cg_damping": 0.1,
    "target_kl": 0.01,
    "n_critic_updates": 20,
    "learning_rate": 1e-3,
}


def reference_env(env_id, n_envs, seed, vec_env_cls=DummyVecEnv):
    def make():
        return gym.make(f"pybullet_envs_gymnasium:{env_id}")

    return make_vec_env(make, n_envs, seed=seed, vec_env_cls=vec_env_cls)


class Curve(BaseCallback):
    """Keeps the training return against steps and processor time, which other jobs do not inflate."""

    def __init__(self):
        super().__init__()
        self.points = []
        self.started = time.process_time()

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        if returns:
            seconds = round(time.process_time() - self.started, 1)
            self.points.append([self.num_timesteps, seconds, round(float(np.mean(returns)), 1)])


def run(env_id, seed, steps):
    env = VecNormalize(reference_env(env_id, 2, seed))
    model = TRPO("MlpPolicy", env, seed=seed, device="cpu", **ZOO_SETTINGS)
    curve = Curve()
    model.learn(steps, callback=curve)
    test_env = VecNormalize(reference_env(env_id, 1, seed + 10_000), training=False, norm_reward=False)
    test_env.obs_rms = env.obs_rms
    mean, std = evaluate_policy(model, test_env, n_eval_episodes=20)
    env.close()
    test_env.close()
    return {
        "env": env_id,
        "seed": seed,
        "mean_return": round(float(mean), 1),
        "std_return": round(float(std), 1),
        "curve_columns": ["steps", "cpu_seconds", "training_return"],
        "curve": curve.points[::-5][::-1],
    }


def main(envs: tuple[str, ...] = ROBOTS, seeds: tuple[int, ...] = (100, 101, 102), steps: int = 1_000_000):
    torch.set_num_threads(1)
    RESULTS.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for env_id in envs:
            summary = RESULTS / f"{env_id}-{steps}-seed{seed}.json"
            if not summary.exists():
                summary.write_text(json.dumps(run(env_id, seed, steps)) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
