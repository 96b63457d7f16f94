"""Creating an engine by its name."""

from curvrl.envs.robots.engines.base import Engine, Scene
from curvrl.envs.robots.engines.bullet_engine import BulletEngine


def make_engine(name: str, scene: Scene, pybullet_reader: bool = False) -> Engine:
    if name == "pybullet":
        return BulletEngine(scene, pybullet_reader)
    from curvrl.envs.robots.engines.mujoco_engine import MujocoEngine

    return MujocoEngine(scene)
