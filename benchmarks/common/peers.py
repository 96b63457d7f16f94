"""The peers: sb3-contrib's TRPO with rl-zoo3's settings, and SB3's PPO. Their robots are pybullet-envs-gymnasium's."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmarks.common.bench import Bench
from curvrl import agents

_ZOO_SETTINGS = {
    "batch_size": 128,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "cg_max_steps": 25,
    "cg_damping": 0.1,
    "target_kl": 0.01,
    "n_critic_updates": 20,
    "learning_rate": 1e-3,
}
#: The modules that the peers need.
PEER_MODULES = ("sb3_contrib", "pybullet_envs_gymnasium")


def reference_env(env_id: str, n_envs: int, seed: int, vec_env_cls: Callable[..., VecEnv] = DummyVecEnv) -> VecEnv:
    full_id = f"pybullet_envs_gymnasium:{env_id}" if "Bullet" in env_id else env_id
    return make_vec_env(lambda: gym.make(full_id), n_envs, seed=seed, vec_env_cls=vec_env_cls)


def make_peer(bench: Bench, algorithm: str, env: VecEnv, seed: int, **options: Any) -> Any:
    """A model on `env` in a VecNormalize, with as many samples in an update as our on-policy learner has."""
    import sb3_contrib

    algorithms = {
        "trpo": (sb3_contrib.TRPO, _ZOO_SETTINGS),
        "ppo": (PPO, {}),
        "our import": (agents.TRPO, {"gradient": "score"}),
    }
    model_class, settings = algorithms[algorithm]
    n_steps = bench.size(2048, 128) // env.num_envs
    return model_class("MlpPolicy", VecNormalize(env), n_steps=n_steps, seed=seed, device="cpu", **settings, **options)
