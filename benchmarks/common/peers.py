"""The peers: sb3-contrib's TRPO with rl-zoo3's settings, and SB3's PPO. PyBullet's robots are the reference ones."""

import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from agent_runs import thinned_curve
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from curvrl import agents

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
        return gym.make(f"pybullet_envs_gymnasium:{env_id}" if "Bullet" in env_id else env_id)

    return make_vec_env(make, n_envs, seed=seed, vec_env_cls=vec_env_cls)


def make_peer(algo, env_id, seed, vec_env_cls=DummyVecEnv, n_envs=2, **options):
    env = VecNormalize(reference_env(env_id, n_envs, seed, vec_env_cls))
    kind, settings = {
        "trpo": (TRPO, ZOO_SETTINGS),
        "ppo": (PPO, {}),
        "our import": (agents.TRPO, {"gradient": "score"}),
    }[algo]
    settings = {**settings, "n_steps": 2048 // n_envs}  # the same samples in an update as ours
    return kind("MlpPolicy", env, seed=seed, device="cpu", **settings, **options)


def peer_summary(env, seed, steps, vec_env_cls=DummyVecEnv):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as logs:
        started = time.monotonic()
        model = make_peer("trpo", env, seed, vec_env_cls, tensorboard_log=logs).learn(steps)
        seconds = time.monotonic() - started
        curve = thinned_curve(Path(model.logger.dir))
    mean, std = evaluated(model, env, seed)
    return {"mean_return": mean, "std_return": std, "seconds": round(seconds, 1), "curve": curve}


def evaluated(model, env, seed):
    """The mean and spread of 20 deterministic episodes, for a model in a VecNormalize, which is then closed."""
    test_env = VecNormalize(reference_env(env, 1, seed + 10_000), training=False, norm_reward=False)
    test_env.obs_rms = model.env.obs_rms
    result = np.round(evaluate_policy(model, test_env, n_eval_episodes=20), 1)
    model.env.close()
    test_env.close()
    return result
