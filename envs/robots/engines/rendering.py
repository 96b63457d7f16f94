"""Images of a MuJoCo environment, drawn by PyBullet, whose camera needs neither a display nor OpenGL."""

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
    """A PyBullet client that holds a visual copy of each of the model's bodies, and simulates nothing."""

    def __init__(self, scene: Scene, model: Any) -> None:
        super().__init__(scene.window)
        robot = scene.robot
        self._copies = {}
        if scene.floor or robot.floor_height is not None:
            load_floor(self.id, robot.floor_height or 0)
        with tempfile.TemporaryDirectory() as folder, quiet():
            writer = Writer(folder)
            for body in range(model.nbody):
                link = robot.links.get(model.body(body).name) if robot.spec is None else None
                collisions, visuals = (link.collisions, link.visuals) if link else shapes(model, body)
                shown = collisions if link and not visuals else visuals
                if shown:
                    file = writer.urdf([Link("likeness", visuals=shown)])
                    self._copies[body] = pybullet.loadURDF(file, useFixedBase=True, physicsClientId=self.id)

    def pose(self, positions: np.ndarray, orientations: np.ndarray) -> None:
        """Move the copies to `positions`, of shape (bodies, 3), and `orientations`, of shape (bodies, 4)."""
        for body, copy in self._copies.items():
            pybullet.resetBasePositionAndOrientation(copy, positions[body], orientations[body], self.id)
