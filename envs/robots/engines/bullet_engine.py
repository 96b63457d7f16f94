"""A batch of robots in PyBullet, with a client for each world."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import Client, pybullet
from curvrl.envs.robots.engines.base import PICTURE, Engine, Scene, View
from curvrl.envs.robots.engines.bullet_body import (
    BASE,
    add_rotors,
    load_floor,
    load_mjcf,
    load_robot,
    names,
)
from curvrl.envs.robots.engines.bullet_file import Writer
from curvrl.envs.robots.files.paths import DATA
from curvrl.envs.worlds import clients
from curvrl.errors import unknown_name

Sensor = Callable[..., Sequence[float]]
_ZERO = (0, 0, 0)
_UPRIGHT = (0, 0, 0, 1)
_SUNK = 1e-3
_LIFTS = 20
_FAR = 1e3


class BulletEngine(Engine):
    """With `own_reader`, PyBullet reads the MJCF file, and nothing is added to what it makes of it."""

    def __init__(self, scene: Scene, own_reader: bool = False) -> None:
        self._scene = scene
        self._own_reader = own_reader
        self._readings: dict[tuple[Sensor, tuple[Any, ...]], np.ndarray] = {}
        self._stale: set[int] = set()
        self._substeps = scene.substeps // scene.motors.updates
        self._floor: int | None = None
        self._varied: list[tuple[float, float | None]] = [(1.0, None)] * scene.count
        movable = scene.robot.movable
        extra = scene.motors.steadying(scene.seconds / scene.motors.updates) + [
            own.armature for own in movable.values()
        ]
        self._inertias = {name: own for name, own in zip(movable, extra.tolist(), strict=True) if own}
        self._rotors = {name: rotor for rotor, name in enumerate(self._inertias)}
        if clients.active is not None:
            clients.active.is_batch = True
        self._connections = [Client(scene.window) for _ in range(scene.count)]
        self.clients = [connection.id for connection in self._connections]
        self.has_window = self._connections[0].has_window

    def load(self, build: Callable[[int], None]) -> None:
        robot = self._scene.robot
        with tempfile.TemporaryDirectory() as folder:
            file = "" if self._own_reader else Writer(folder).urdf(robot.links.values(), robot.joints.values())
            self._saved = [self._load(world, file, build) for world in range(self._scene.count)]

    def restart(self, world: int) -> None:
        if self._scene.robot.is_free and not self._own_reader:
            # Pairs that were near each other outlive a restore, and would set the order of the next contacts.
            pybullet.resetBasePositionAndOrientation(self.body, (0, 0, _FAR), _UPRIGHT, self.clients[world])
            pybullet.performCollisionDetection(self.clients[world])
        pybullet.restoreState(self._saved[world], physicsClientId=self.clients[world])
        self._stale.add(world)

    def stand(self, world: int) -> None:
        self._stale.add(world)  # the task may have moved anything
        if self._grounds:
            position = pybullet.getBasePositionAndOrientation(self.body, self.clients[world])[0]
            self._settle(self.clients[world], may_lower=self._scene.floor and position == self._stood_at)

    def vary(self, world: int, mass: float, friction: float | None, strength: float) -> None:
        (last_mass, last_friction), client = self._varied[world], self.clients[world]
        self._varied[world] = mass, friction
        for link, (own_mass, own_friction, moments) in self._nominal.items():
            changes: dict[str, Any] = {}
            if mass != last_mass and own_mass:  # a new mass alone would take the inertia from the shape
                changes = {"mass": mass * own_mass, "localInertiaDiagonal": [mass * own for own in moments]}
            if friction != last_friction:
                changes["lateralFriction"] = own_friction if friction is None else friction
            if changes:
                pybullet.changeDynamics(self.body, link, **changes, physicsClientId=client)

    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        motors = pybullet.setJointMotorControlArray
        simulate = pybullet.stepSimulation
        body = self.body
        joints = self.driven
        # One kind of call for all worlds, then the next: the code stays in the processor's cache.
        if speeds is None:
            for client, own in zip(self.clients, torques.tolist(), strict=True):
                motors(body, joints, pybullet.TORQUE_CONTROL, forces=own, physicsClientId=client)
        else:
            # PyBullet allows a motor the impulse of a whole step in each substep.
            most = (torques / self._substeps).tolist()
            mode = pybullet.VELOCITY_CONTROL
            each = most if torques.ndim > 1 else [most] * len(speeds)
            for client, own, forces in zip(self.clients, speeds.tolist(), each, strict=True):
                motors(body, joints, mode, targetVelocities=own, forces=forces, physicsClientId=client)
        for client in self.clients:
            simulate(client)
        self._readings.clear()
        self._stale.clear()

    def read(self, sensor: Sensor, *arguments: Any) -> np.ndarray:
        if self._stale:
            for key, old in self._readings.items():
                self._readings[key] = new = old.copy()
                for world in self._stale:
                    new[world] = key[0](self.clients[world], *key[1])
            self._stale.clear()
        readings = self._readings.get((sensor, arguments))
        if readings is None:
            readings = np.array([sensor(client, *arguments) for client in self.clients], float)
            self._readings[sensor, arguments] = readings
        return readings

    def joint_states(self) -> tuple[np.ndarray, np.ndarray]:
        states = self.read(self.angles_and_speeds)
        count = len(self.driven)
        return states[:, :count], states[:, count:]

    def angles_and_speeds(self, client: int) -> tuple[float, ...]:
        angles, speeds, _, _ = zip(*pybullet.getJointStates(self.body, self.driven, client))  # noqa: B905
        return angles + speeds

    def pose(self, link: str | None) -> np.ndarray:
        return self.read(self._pose, self._link(link))

    def velocity(self, link: str | None) -> np.ndarray:
        return self.read(self._velocity, self._link(link))

    def contacts(self, links: Sequence[str]) -> np.ndarray:
        return self.read(self._touching, *map(self._link, links)) > 0

    def set_joints(self, world: int, angles: dict[str, float]) -> None:
        client = self.clients[world]
        for name, angle in angles.items():
            pybullet.resetJointState(self.body, self._joints[name], angle, 0, client)
            if name in self._rotors:
                pybullet.resetJointState(self._rotor_body, self._rotors[name], 0, 0, client)
        self._stale.add(world)

    def place(self, world: int, position: Any, orientation: Any) -> None:
        arm, turn = pybullet.multiplyTransforms(_ZERO, orientation, *self._centre)
        pybullet.resetBasePositionAndOrientation(self.body, np.add(position, arm), turn, self.clients[world])
        self._stale.add(world)

    def push(self, world: int, velocity: np.ndarray) -> None:
        linear, angular = pybullet.getBaseVelocity(self.body, self.clients[world])
        pybullet.resetBaseVelocity(self.body, velocity + linear, angular, self.clients[world])
        self._stale.add(world)

    def photograph(self, world: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray:
        return self._connections[world].photograph(*view, size)

    def show(self, view: View) -> None:
        self._connections[0].show(*view, self._scene.seconds)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _load(self, world: int, file: str, build: Callable[[int], None]) -> int:
        scene = self._scene
        robot = self._scene.robot
        client = self.clients[world]
        pybullet.setGravity(*robot.gravity, client)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=scene.seconds / scene.motors.updates,
            numSolverIterations=scene.solver_iterations,
            numSubSteps=self._substeps if self._substeps > 1 else 0,
            deterministicOverlappingPairs=1,
            physicsClientId=client,
        )
        if not self._own_reader:  # by default, a joint that has gone far beyond its limit is not brought back
            pybullet.setPhysicsEngineParameter(useSplitImpulse=0, physicsClientId=client)
        pybullet.setAdditionalSearchPath(str(DATA), client)
        if scene.floor or robot.floor_height is not None:
            self._floor = load_floor(client, robot.floor_height or 0)
        build(client)
        if self._own_reader:
            self.body = load_mjcf(client, robot.path, scene.load_flags)
        else:
            self.body = load_robot(client, robot, file, scene.load_flags, self._floor)
        if world == 0:
            self._survey(client)
        for name, angle in scene.motors.start.items():
            if angle:
                pybullet.resetJointState(self.body, self._joints[name], angle, 0, client)
        if inertias := {self._joints[name]: own for name, own in self._inertias.items()}:
            self._rotor_body = add_rotors(client, self.body, inertias)
        self._settle(client, may_lower=scene.floor)
        self._stood_at = pybullet.getBasePositionAndOrientation(self.body, client)[0]
        return pybullet.saveState(client)

    def _survey(self, client: int) -> None:
        """Learn from the first world what holds in all."""
        scene = self._scene
        self._links, self._joints = names(client, self.body)
        self._links[None] = self._links[scene.robot.base]
        self.driven = [self._joints[name] for name in scene.motors.names]
        infos = {link: pybullet.getDynamicsInfo(self.body, link, client) for link in self._links.values()}
        self._nominal = {link: info[:3] for link, info in infos.items()}
        self._centre = infos[BASE][3:5]
        self._to_frame = pybullet.invertTransform(*self._centre)
        # A floor of the task's own is a body that never moves, and that spreads beneath the whole base.
        self._grounds = []
        if scene.robot.is_free and (scene.floor or not (self._own_reader or scene.robot.spec)):
            low, high = np.array(pybullet.getAABB(self.body, BASE, client))[:, :2]
            for body in (pybullet.getBodyUniqueId(own, client) for own in range(pybullet.getNumBodies(client))):
                start, end = np.array(pybullet.getAABB(body, BASE, client))[:, :2]
                is_beneath = (start < low).all() and (end > high).all()
                if body == self._floor or (is_beneath and not pybullet.getDynamicsInfo(body, BASE, client)[0]):
                    self._grounds.append(body)

    def _settle(self, client: int, may_lower: bool) -> None:
        if self._grounds and may_lower:
            self._lift(client, -self._clearance(client, self._grounds[0], _FAR))
        for _ in range(_LIFTS if self._grounds else 0):  # only a plane tells the whole depth at once
            depth = -min(self._clearance(client, ground, 0) for ground in self._grounds)
            if depth < _SUNK:
                break
            self._lift(client, depth)

    def _clearance(self, client: int, ground: int, within: float) -> float:
        points = pybullet.getClosestPoints(self.body, ground, within, physicsClientId=client)
        return min((point[8] for point in points), default=0.0)

    def _lift(self, client: int, height: float) -> None:
        if abs(height) > 1e-9:
            (x, y, z), turn = pybullet.getBasePositionAndOrientation(self.body, client)
            velocity = pybullet.getBaseVelocity(self.body, client)
            pybullet.resetBasePositionAndOrientation(self.body, (x, y, z + height), turn, client)
            pybullet.resetBaseVelocity(self.body, *velocity, client)

    def _link(self, name: str | None) -> int:
        if name not in self._links:
            raise unknown_name("link", name, filter(None, self._links))
        return self._links[name]

    def _pose(self, client: int, link: int) -> tuple[float, ...]:
        if link != BASE:
            _, _, _, _, position, turn = pybullet.getLinkState(self.body, link, 0, 1, client)
            return position + turn
        (x, y, z), turn = pybullet.getBasePositionAndOrientation(self.body, client)  # of the principal axes
        (east, north, up), turn = pybullet.multiplyTransforms(_ZERO, turn, *self._to_frame)
        return x + east, y + north, z + up, *turn

    def _velocity(self, client: int, link: int) -> tuple[float, ...]:
        """PyBullet gives that of the centre of mass."""
        if link == BASE:
            turn = pybullet.getBasePositionAndOrientation(self.body, client)[1]
            x, y, z = pybullet.multiplyTransforms(_ZERO, turn, self._to_frame[0], _UPRIGHT)[0]
            (vx, vy, vz), (wx, wy, wz) = pybullet.getBaseVelocity(self.body, client)
        else:
            centre, _, _, _, origin, _, (vx, vy, vz), (wx, wy, wz) = pybullet.getLinkState(
                self.body, link, 1, 1, client
            )
            x = origin[0] - centre[0]
            y = origin[1] - centre[1]
            z = origin[2] - centre[2]
        return vx + wy * z - wz * y, vy + wz * x - wx * z, vz + wx * y - wy * x, wx, wy, wz

    def _touching(self, client: int, *links: int) -> list[float]:
        pressed = set()
        for point in pybullet.getContactPoints(self.body, physicsClientId=client):
            if point[9] > 0:
                pressed.update(point[3:5] if point[2] == self.body else point[3:4])
        return [link in pressed for link in links]
