"""PyBullet's locomotion benchmark, with observations and rewards computed for many environments at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import pybullet
from curvrl.envs.robots.centre import Centre
from curvrl.envs.robots.files.paths import DATA
from curvrl.envs.robots.robot_worlds import RobotWorlds
from curvrl.envs.robots.walkers import Robot

_TARGET_X = 1000.0
# The columns of an observation.
_HEIGHT = 0
_SINE = 1
_COSINE = 2
_VELOCITY = slice(3, 6)
_PITCH = 7
_ANGLES = slice(8, None, 2)
_SPEEDS = slice(9, None, 2)
# The columns of a reading from `_sense`. Its first eight are an observation's, except that it has the vector to the
# target in place of the bearing's sine and cosine.
_TO_TARGET = slice(1, 3)
_YAW = 8
_ROTATION = slice(9, 15)
_FEET = slice(15, None)
_centres: dict[str, Centre] = {}


class LocomotionWorlds(RobotWorlds):
    """A batch of one of the four benchmark walkers, rewarded for moving towards a distant target."""

    metadata = RobotWorlds.metadata | {"render_fps": 60}
    reader = "pybullet"
    step_seconds = 0.0165
    substeps = 4
    solver_iterations = 5
    load_flags = (
        pybullet.URDF_USE_SELF_COLLISION
        | pybullet.URDF_USE_SELF_COLLISION_EXCLUDE_ALL_PARENTS
        | pybullet.URDF_GOOGLEY_UNDEFINED_COLORS
    )

    def __init__(
        self,
        robot: Robot,
        count: int,
        *,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        engine: Any = None,
    ) -> None:
        self._robot = robot
        self.model = DATA / "mjcf" / robot.model
        self.joints = list(robot.gears)
        self.strength = [robot.power * gear for gear in robot.gears.values()]
        super().__init__(count, render_mode=render_mode, max_episode_steps=max_episode_steps, engine=engine)

    def build(self, client: int) -> None:
        pybullet.setDefaultContactERP(0.9, client)
        (self._floor,) = pybullet.loadSDF(str(DATA / "plane_stadium.sdf"), physicsClientId=client)
        pybullet.changeDynamics(self._floor, -1, lateralFriction=0.8, restitution=0.5, physicsClientId=client)

    def setup(self) -> None:
        robot = self._robot
        client = self.clients[0]
        engine = self._bullet("read")
        self._read = engine.read
        self._joint_states = engine.angles_and_speeds
        self._body_id = self.body
        links = range(pybullet.getNumJoints(self.body, client))
        link_named = {pybullet.getJointInfo(self.body, link, client)[12].decode(): link for link in links}
        self._feet = [link_named[name] for name in robot.feet]
        self._torso = link_named.get("torso")  # None where the torso is the free base
        if robot.model not in _centres:
            anchor = self._torso or 0
            is_free = self._torso is None
            _centres[robot.model] = Centre.fit(client, self.body, anchor, is_free, engine.driven)
        # The benchmark's position is the mean over all links, a free base, and the floor, which lies at the origin.
        part_count = len(links) + (2 if self._torso is None else 1)
        self._centre = _centres[robot.model]
        self._part_weight = 1 / part_count
        self._links_weight = len(links) * self._part_weight
        self._forbidden_feet = [robot.feet.index(name) for name in robot.keep_off_floor]
        self._state_size = 8 + 2 * len(self.limits)
        self._interleave = (
            np.arange(2 * len(self.limits)).reshape(2, -1).T.ravel()
        )  # each joint's angle, then its speed
        self._scale = np.ones(self._state_size)
        self._scale[_VELOCITY] = 0.3
        self._scale[_SPEEDS] = 0.1
        self._scale[_ANGLES] = 2 / (self.limits[:, 1] - self.limits[:, 0])
        self._origin = np.zeros((self.count, self._state_size))  # heights are relative to the episode's start
        self._origin[:, _ANGLES] = self.limits.mean(axis=1)
        self._last_distance = np.zeros(self.count)
        self._starting: list[int] = []
        self._contacts = np.zeros((self.count, len(robot.feet)), bool)

    def start(self, world: int, random: np.random.Generator) -> None:
        self.set_angles(world, random.uniform(-0.1, 0.1, len(self.limits)))
        self._starting.append(world)
        self._contacts[world] = False

    def observe(self) -> np.ndarray:
        readings = self._read(self._sense)
        state = np.concatenate([readings[:, :8], self._read(self._joint_states).take(self._interleave, 1)], 1)
        # PyBullet gives the links where they were before the last substep, and so the benchmark has them there.
        earlier_angles = state[:, _ANGLES] - self.step_seconds / self.substeps * state[:, _SPEEDS]
        offset = self._centre.offset(earlier_angles, readings[:, _ROTATION].reshape(-1, 2, 3))
        ahead, aside = (readings[:, _TO_TARGET] - self._links_weight * offset).T
        bearing = np.arctan2(aside, ahead) - readings[:, _YAW]
        self._distance = np.hypot(ahead, aside)
        state[:, _SINE] = np.sin(bearing)
        state[:, _COSINE] = np.cos(bearing)
        while self._starting:
            world = self._starting.pop()
            self._last_distance[world] = self._distance[world]
            self._origin[world, _HEIGHT] = state[world, _HEIGHT]
        self._unclipped = np.concatenate([(state - self._origin) * self._scale, self._contacts], 1, dtype=np.float32)
        self._observations = np.minimum(np.maximum(self._unclipped, -5), 5)
        return self._observations

    def reward(self, actions: np.ndarray) -> np.ndarray:
        readings = self._read(self._sense)
        alive = self._observations[:, _HEIGHT] + self._origin[:, _HEIGHT] > self._robot.min_height
        alive &= np.abs(readings[:, _PITCH]) < self._robot.max_pitch
        if self._forbidden_feet:
            alive &= ~self._contacts[:, self._forbidden_feet].any(axis=1)
        joints = self._unclipped[:, : self._state_size]
        electricity = 2 * np.abs(actions * joints[:, _SPEEDS]) + 0.1 * actions * actions
        costs = electricity / actions.shape[1] + 0.1 * (np.abs(joints[:, _ANGLES]) > 0.99)
        progress = (self._last_distance - self._distance) / self.step_seconds
        self._alive = alive
        # As in the benchmark, contacts reach the observation and the alive bonus one step late.
        self._contacts = readings[:, _FEET] > 0
        self._last_distance = self._distance
        alive_bonus = 2.0 * alive - 1  # 1 or -1
        return alive_bonus + progress - costs.sum(axis=1)

    def terminated(self) -> np.ndarray:
        return ~self._alive & self._robot.falls

    def camera(self, world: int) -> tuple[Sequence[float], Sequence[float]]:
        if self._torso is None:
            x, y, _ = pybullet.getBasePositionAndOrientation(self.body, self.clients[world])[0]
        else:
            x, y, _ = pybullet.getLinkState(self.body, self._torso, 0, 0, self.clients[world])[0]
        return (x, y - 3.2, 1.6), (x, y, 0.7)

    def _sense(self, client: int) -> list[float]:
        """Read one environment's state, without its joints.

        In order: the height, the vector to the target (2), velocity (3), roll, pitch, yaw, the first two rows of the
        anchor link's rotation (6), and each foot's contact.
        """
        body = self._body_id
        links_weight = self._links_weight
        if self._torso is None:
            (x, y, z), orientation = pybullet.getBasePositionAndOrientation(body, client)
            vx, vy, vz = pybullet.getBaseVelocity(body, client)[0]
            anchor, anchor_orientation = pybullet.getLinkState(body, 0, 0, 0, client)[:2]
            x = self._part_weight * x + links_weight * anchor[0]
            y = self._part_weight * y + links_weight * anchor[1]
        else:
            (x, y, z), anchor_orientation, _, _, _, _, (vx, vy, vz), _ = pybullet.getLinkState(
                body, self._torso, 1, 0, client
            )
            x = links_weight * x
            y = links_weight * y
            orientation = anchor_orientation
        roll, pitch, yaw = pybullet.getEulerFromQuaternion(orientation)
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        readings = [z, _TARGET_X - x, -y, cos * vx + sin * vy, cos * vy - sin * vx, vz, roll, pitch, yaw]
        readings += pybullet.getMatrixFromQuaternion(anchor_orientation)[:6]
        touching = [point[3] for point in pybullet.getContactPoints(body, self._floor, -2, -2, client)]
        return readings + [1.0 if foot in touching else 0.0 for foot in self._feet]
