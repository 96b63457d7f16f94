"""Pictures of a MuJoCo world, drawn by PyBullet, whose camera needs neither a display nor OpenGL."""

import tempfile
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import Client, pybullet, quiet
from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.engines.bullet_body import load_floor
from curvrl.envs.robots.engines.bullet_file import Writer
from curvrl.envs.robots.files.description import Link
from curvrl.envs.robots.files.mjcf_parts import shapes


class Renderer(Client):
    """A client that holds a likeness of each of the model's bodies, and simulates nothing."""

    def __init__(self, scene: Scene, model: Any) -> None:
        super().__init__(scene.window)
        robot = scene.robot
        self._likenesses = {}
        if scene.floor or robot.floor_height is not None:
            load_floor(self.id, robot.floor_height or 0)
        with tempfile.TemporaryDirectory() as folder, quiet():
            writer = Writer(folder)
            for body in range(model.nbody):
                link = robot.links.get(model.body(body).name) if robot.spec is None else None
                collisions, visuals = (link.collisions, link.visuals) if link else shapes(model, body)
                if shown := visuals or (collisions if link else []):
                    file = writer.urdf([Link("likeness", visuals=shown)])
                    self._likenesses[body] = pybullet.loadURDF(file, useFixedBase=True, physicsClientId=self.id)

    def pose(self, positions: np.ndarray, orientations: np.ndarray) -> None:
        for body, likeness in self._likenesses.items():
            pybullet.resetBasePositionAndOrientation(likeness, positions[body], orientations[body], self.id)
