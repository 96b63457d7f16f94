"""Batched PyBullet robots, and worker processes for any Gymnasium environment."""

import gymnasium

from curvrl.envs.factory import make_vec_env

__all__ = ["make_vec_env"]

gymnasium.register("curvrl/Basketball-v0", entry_point="curvrl.envs.basketball.env:BasketballEnv")
