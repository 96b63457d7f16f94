"""PyBullet's locomotion benchmark, with observations and rewards computed for many worlds at once."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pybullet_data

from curvrl.envs.bullet import pybullet
from curvrl.envs.robot_worlds import RobotWorlds
from curvrl.envs.robots import Robot

_DATA = Path(pybullet_data.getDataPath())
_TARGET_X = 1000.0
_HEIGHT, _VELOCITY, _PITCH = 0, slice(3, 6), 7
_ANGLES, _SPEEDS = slice(8, None, 2), slice(9, None, 2)


class LocomotionWorlds(RobotWorlds):
    metadata = RobotWorlds.metadata | {"render_fps": 60}
    step_seconds, substeps, solver_iterations = 0.0165, 4, 5
    load_flags = (
        pybullet.URDF_USE_SELF_COLLISION
        | pybullet.URDF_USE_SELF_COLLISION_EXCLUDE_ALL_PARENTS
        | pybullet.URDF_GOOGLEY_UNDEFINED_COLORS
    )

    def __init__(
        self, robot: Robot, count: int, *, render_mode: str | None = None, max_episode_steps: int | None = None
    ) -> None:
        self._robot, self.model, self.joints = robot, _DATA / "mjcf" / robot.model, list(robot.gears)
        self.strength = [robot.power * gear for gear in robot.gears.values()]
        super().__init__(count, render_mode=render_mode, max_episode_steps=max_episode_steps)

    def build(self, client: int) -> None:
        pybullet.setDefaultContactERP(0.9, client)
        (self._floor,) = pybullet.loadSDF(str(_DATA / "plane_stadium.sdf"), physicsClientId=client)
        pybullet.changeDynamics(self._floor, -1, lateralFriction=0.8, restitution=0.5, physicsClientId=client)

    def setup(self) -> None:
        robot, client = self._robot, self.clients[0]
        self._links = list(range(pybullet.getNumJoints(self.body, client)))
        link_named = {pybullet.getJointInfo(self.body, link, client)[12].decode(): link for link in self._links}
        self._feet = [link_named[name] for name in robot.feet]
        self._torso = link_named.get("torso")  # None where the torso is the free base
        self._forbidden_feet = [robot.feet.index(name) for name in robot.keep_off_floor]
        self._sensed = 8 + 2 * len(self.limits)
        self._scale = np.ones(self._sensed)
        self._scale[_VELOCITY], self._scale[_SPEEDS] = 0.3, 0.1
        self._scale[_ANGLES] = 2 / (self.limits[:, 1] - self.limits[:, 0])
        self._origin = np.zeros((self.count, self._sensed))  # the height is that at the episode's start
        self._origin[:, _ANGLES] = self.limits.mean(axis=1)
        self._distance = np.zeros(self.count)
        self._contacts = np.zeros((self.count, len(robot.feet)), bool)

    def start(self, world: int, random: np.random.Generator) -> None:
        self.set_angles(world, random.uniform(-0.1, 0.1, len(self.limits)))
        self._distance[world], self._origin[world, _HEIGHT] = self._sense(self.clients[world])[:2]
        self._contacts[world] = False

    def observe(self) -> np.ndarray:
        sensed = np.empty_like(self._origin)
        sensed[:, :8], sensed[:, _ANGLES], sensed[:, _SPEEDS] = self.read(self._sense)[:, 1:9], self.angles, self.speeds
        self._unclipped = np.concatenate([(sensed - self._origin) * self._scale, self._contacts], 1, dtype=np.float32)
        self._observations = np.minimum(np.maximum(self._unclipped, -5), 5)
        return self._observations

    def reward(self, actions: np.ndarray) -> np.ndarray:
        readings = self.read(self._sense)
        alive = self._observations[:, _HEIGHT] + self._origin[:, _HEIGHT] > self._robot.min_height
        alive &= np.abs(readings[:, 1 + _PITCH]) < self._robot.max_pitch
        if self._forbidden_feet:
            alive &= ~self._contacts[:, self._forbidden_feet].any(axis=1)
        joints = self._unclipped[:, : self._sensed]
        electricity = 2 * np.abs(actions * joints[:, _SPEEDS]) + 0.1 * actions * actions
        costs = electricity / actions.shape[1] + 0.1 * (np.abs(joints[:, _ANGLES]) > 0.99)
        progress = (self._distance - readings[:, 0]) / self.step_seconds
        # As in the benchmark, contacts reach the observation and the bonus one step late.
        self._alive, self._contacts, self._distance = alive, readings[:, 9:] > 0, readings[:, 0].copy()
        return (2.0 * alive - 1) + progress - costs.sum(axis=1)

    def terminated(self) -> np.ndarray:
        return ~self._alive & self._robot.falls

    def camera(self, world: int) -> tuple[Sequence[float], Sequence[float]]:
        if self._torso is None:
            x, y, _ = pybullet.getBasePositionAndOrientation(self.body, self.clients[world])[0]
        else:
            x, y, _ = pybullet.getLinkState(self.body, self._torso, 0, 0, self.clients[world])[0]
        return (x, y - 3.2, 1.6), (x, y, 0.7)

    def _sense(self, client: int) -> list[float]:
        """Distance to the target; height, heading (2), velocity (3), roll, pitch; which feet touch the floor."""
        body = self.body
        links = pybullet.getLinkStates(body, self._links, 0, 0, client)
        if self._torso is None:
            position, orientation = pybullet.getBasePositionAndOrientation(body, client)
            vx, vy, vz = pybullet.getBaseVelocity(body, client)[0]
            x, y, parts = position[0], position[1], len(links) + 2
        else:
            torso = pybullet.getLinkState(body, self._torso, 1, 0, client)
            position, orientation, (vx, vy, vz) = torso[0], torso[1], torso[6]
            x, y, parts = 0.0, 0.0, len(links) + 1
        # The benchmark's position is the mean over all parts and the floor, which lies at the origin.
        for link in links:
            x += link[0][0]
            y += link[0][1]
        ahead, aside = _TARGET_X - x / parts, -y / parts
        roll, pitch, yaw = pybullet.getEulerFromQuaternion(orientation)
        bearing = math.atan2(aside, ahead) - yaw
        cos, sin = math.cos(yaw), math.sin(yaw)
        touching = [point[3] for point in pybullet.getContactPoints(body, self._floor, -2, -2, client)]
        readings = [math.hypot(ahead, aside), position[2], math.sin(bearing), math.cos(bearing)]
        readings += (cos * vx + sin * vy, cos * vy - sin * vx, vz, roll, pitch)
        return readings + [1.0 if foot in touching else 0.0 for foot in self._feet]
