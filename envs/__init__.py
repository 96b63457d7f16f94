"""Batched PyBullet robots, and worker processes for any Gymnasium environment."""

from typing import TYPE_CHECKING, Any

import gymnasium

from curvrl.envs.factory import make_vec_env
from curvrl.envs.worlds.base import Step, Worlds

if TYPE_CHECKING:
    from curvrl.envs.robots.robot_worlds import RobotWorlds

__all__ = ["RobotWorlds", "Step", "Worlds", "make_vec_env"]

gymnasium.register("curvrl/Basketball-v0", entry_point="curvrl.envs.basketball.env:BasketballEnv")


def __getattr__(name: str) -> Any:
    if name != "RobotWorlds":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from curvrl.envs.robots.robot_worlds import RobotWorlds  # imported late, because it loads PyBullet

    return RobotWorlds
