"""A batch of robots in PyBullet, with a client for each environment."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import Client, pybullet
from curvrl.envs.robots.engines.base import PICTURE, Engine, Scene, View
from curvrl.envs.robots.engines.bullet_body import (
    BASE,
    add_friction,
    add_rotor,
    drive_rotor,
    load_floor,
    load_mjcf,
    load_robot,
    names,
    set_rotor_speed,
)
from curvrl.envs.robots.engines.bullet_file import Writer
from curvrl.envs.robots.files.frames import to_rpy
from curvrl.envs.robots.files.paths import DATA
from curvrl.envs.robots.steadying import mobility
from curvrl.envs.worlds import clients
from curvrl.errors import unknown_name

Sensor = Callable[..., Sequence[float]]
_ZERO = (0, 0, 0)
_UPRIGHT = (0, 0, 0, 1)
_PENETRATION_TOLERANCE = 1e-3  # in metres: a robot that is deeper in the ground is lifted
_MAX_LIFTS = 20
_CONTACT_ERP = 0.08  # PyBullet's default: the fraction of a penetration that is corrected in a substep
_FAR = 1e3


class BulletEngine(Engine):
    """The PyBullet engine. With `pybullet_reader`, PyBullet's own MJCF reader loads the file, and nothing is added."""

    def __init__(self, scene: Scene, pybullet_reader: bool = False) -> None:
        self._scene = scene
        self._pybullet_reader = pybullet_reader
        self._readings: dict[tuple[Sensor, tuple[Any, ...]], np.ndarray] = {}
        self._stale_envs: set[int] = set()
        self._physics_steps = scene.steps_per_advance
        self._solver_reports: Sequence[dict[str, Any]] = ()
        self._rotors: dict[str, int] = {}
        self._is_placed = scene.motors.keyframe is not None and scene.motors.keyframe.origin is not None
        self._min_clearance = 0.0
        self._floor: int | None = None
        self._mass_and_friction: list[tuple[float, float | None]] = [(1.0, None)] * scene.count
        movable = scene.robot.movable
        armatures = [joint.armature for joint in movable.values()]
        inertias = scene.motors.steadying(scene.timestep) + armatures
        self._inertias = {name: inertia for name, inertia in zip(movable, inertias.tolist(), strict=True) if inertia}
        with clients.default_reserved():  # once for all connections: reserving takes as long as connecting
            self._connections = [Client(scene.window) for _ in range(scene.count)]
        self._heavy_rotors = _heavy_rotors(scene, self._inertias) if self._inertias else set()
        self._driven_rotors = {
            index: name for index, name in enumerate(scene.motors.names) if name in self._heavy_rotors
        }
        self.clients = [connection.id for connection in self._connections]
        self.has_window = self._connections[0].has_window

    def load(self, build: Callable[[int], None]) -> None:
        robot = self._scene.robot
        with tempfile.TemporaryDirectory() as folder:
            file = "" if self._pybullet_reader else Writer(folder).urdf(robot.links.values(), robot.joints.values())
            self._initial_states = [self._load(env_index, file, build) for env_index in range(self._scene.count)]

    def restart(self, env_index: int) -> None:
        if self._scene.robot.is_free and not self._pybullet_reader:
            # Move the robot away first: overlapping pairs survive restoreState and would change the order of contacts.
            pybullet.resetBasePositionAndOrientation(self.body, (0, 0, _FAR), _UPRIGHT, self.clients[env_index])
            pybullet.performCollisionDetection(self.clients[env_index])
        pybullet.restoreState(self._initial_states[env_index], physicsClientId=self.clients[env_index])
        self._stale_envs.add(env_index)

    def stand(self, env_index: int) -> None:
        self._stale_envs.add(env_index)  # the task may have moved anything
        if self._grounds:
            position = pybullet.getBasePositionAndOrientation(self.body, self.clients[env_index])[0]
            may_lower = self._scene.floor and not self._is_placed and position == self._standing_position
            self._settle(self.clients[env_index], may_lower)

    def vary(self, env_index: int, mass: float, friction: float | None, strength: float) -> None:
        last_mass, last_friction = self._mass_and_friction[env_index]
        client = self.clients[env_index]
        self._mass_and_friction[env_index] = mass, friction
        for link, (nominal_mass, nominal_friction, moments) in self._nominal.items():
            changes: dict[str, Any] = {}
            if mass != last_mass and nominal_mass:  # given only a mass, PyBullet would recompute the inertia
                changes = {"mass": mass * nominal_mass, "localInertiaDiagonal": [mass * moment for moment in moments]}
            if friction != last_friction:
                changes["lateralFriction"] = nominal_friction if friction is None else friction
            if changes:
                pybullet.changeDynamics(self.body, link, **changes, physicsClientId=client)

    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        set_motors = pybullet.setJointMotorControlArray
        simulate = pybullet.stepSimulation
        body = self.body
        joints = self.driven
        if speeds is not None:  # PyBullet allows a motor the impulse of a whole step in each substep
            torques = torques / self._physics_steps
        if self._driven_rotors:
            torques = self._drive_rotors(torques, speeds)
        # Each kind of call is made for all environments in turn, which keeps its code in the processor's cache.
        if speeds is None:
            for client, forces in zip(self.clients, torques.tolist(), strict=True):
                set_motors(body, joints, pybullet.TORQUE_CONTROL, forces=forces, physicsClientId=client)
        else:
            max_forces = torques.tolist()
            mode = pybullet.VELOCITY_CONTROL
            forces_by_env = max_forces if torques.ndim > 1 else [max_forces] * len(speeds)
            for client, targets, forces in zip(self.clients, speeds.tolist(), forces_by_env, strict=True):
                set_motors(body, joints, mode, targetVelocities=targets, forces=forces, physicsClientId=client)
        for client in self.clients:
            self._solver_reports = simulate(client)
        self._readings.clear()
        self._stale_envs.clear()

    def end_step(self) -> None:
        if self._pybullet_reader:  # PyBullet's own cap on speeds applies
            return
        self._check_speeds(self.joint_states()[1])
        if self._scene.robot.is_free:
            self._check_speeds(np.array([pybullet.getBaseVelocity(self.body, client) for client in self.clients]))

    def solver_error(self) -> float:
        squared_errors = [report["remainingResidual"] for report in self._solver_reports]  # -1 without constraints
        return math.sqrt(max([0, *squared_errors]))

    def movable_states(self) -> tuple[np.ndarray, np.ndarray]:
        states = [
            [state[:2] for state in pybullet.getJointStates(self.body, self._movable, client) or ()]
            for client in self.clients
        ]
        angles, speeds = np.reshape(states, (len(self.clients), -1, 2)).transpose(2, 0, 1)
        return angles, speeds

    def read(self, sensor: Sensor, *arguments: Any) -> np.ndarray:
        """Return `sensor(client, *arguments)` for every environment, one row each, cached until the state changes."""
        if self._stale_envs:
            for key, cached in self._readings.items():
                cached_sensor, cached_arguments = key
                self._readings[key] = refreshed = cached.copy()
                for env_index in self._stale_envs:
                    refreshed[env_index] = cached_sensor(self.clients[env_index], *cached_arguments)
            self._stale_envs.clear()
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
        return self.read(self._pose, self._link_index(link))

    def velocity(self, link: str | None) -> np.ndarray:
        return self.read(self._velocity, self._link_index(link))

    def contacts(self, links: Sequence[str]) -> np.ndarray:
        return self.read(self._touching, *map(self._link_index, links)) > 0

    def set_joints(self, env_index: int, angles: dict[str, float]) -> None:
        client = self.clients[env_index]
        for name, angle in angles.items():
            self._set_joint(client, name, angle, 0)
        self._stale_envs.add(env_index)

    def place(self, env_index: int, position: Any, orientation: Any) -> None:
        offset, quaternion = pybullet.multiplyTransforms(_ZERO, orientation, *self._inertial_frame)
        pybullet.resetBasePositionAndOrientation(
            self.body, np.add(position, offset), quaternion, self.clients[env_index]
        )
        self._stale_envs.add(env_index)

    def push(self, env_index: int, velocity: np.ndarray) -> None:
        linear, angular = pybullet.getBaseVelocity(self.body, self.clients[env_index])
        pybullet.resetBaseVelocity(self.body, velocity + linear, angular, self.clients[env_index])
        self._stale_envs.add(env_index)

    def render_robot(self, env_index: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray:
        return self._connections[env_index].render_robot(*view, size)

    def show(self, view: View) -> None:
        self._connections[0].show(*view, self._scene.seconds)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _drive_rotors(self, torques: np.ndarray, speeds: np.ndarray | None) -> np.ndarray:
        """Set the motors that act through heavy rotors, and return the torques that are left for the joints."""
        torques = np.broadcast_to(torques, (len(self.clients), len(self.driven))).copy()
        for index, name in self._driven_rotors.items():
            for env_index, client in enumerate(self.clients):
                speed = None if speeds is None else speeds[env_index, index]
                drive_rotor(client, self._rotors[name], torques[env_index, index], speed)
            torques[:, index] = 0
        return torques

    def _load(self, env_index: int, file: str, build: Callable[[int], None]) -> int:
        """Build one environment, and return the id of its saved initial state."""
        scene = self._scene
        robot = self._scene.robot
        client = self.clients[env_index]
        pybullet.setGravity(*robot.gravity, client)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=scene.timestep if scene.is_trial else scene.seconds / scene.motors.updates,
            numSolverIterations=scene.solver_iterations,
            numSubSteps=self._physics_steps if self._physics_steps > 1 else 0,
            reportSolverAnalytics=int(scene.is_trial),
            deterministicOverlappingPairs=1,
            physicsClientId=client,
        )
        if not self._pybullet_reader:
            pybullet.setPhysicsEngineParameter(
                useSplitImpulse=0,  # otherwise a joint that has gone far beyond its limit is not brought back
                erp=scene.limit_erp,
                contactERP=_CONTACT_ERP / scene.refinement,
                physicsClientId=client,
            )
        pybullet.setAdditionalSearchPath(str(DATA), client)
        if scene.floor or robot.has_floor:
            self._floor = load_floor(client, robot.floor_height or 0)
        build(client)
        if self._pybullet_reader:
            self.body = load_mjcf(client, robot.path, scene.load_flags)
        else:
            self.body = load_robot(client, robot, file, scene.load_flags, self._floor)
        if env_index == 0:
            self._read_layout(client)
        for name, inertia in self._inertias.items():
            self._rotors[name] = add_rotor(client, self.body, self._joints[name], inertia, scene.timestep)
        for name, joint in robot.movable.items():
            if joint.friction:
                rotor = self._rotors[name] if name in self._heavy_rotors else None
                add_friction(client, self.body, self._joints[name], joint.friction, rotor)
        self._set_initial_state(env_index)
        self._standing_position = pybullet.getBasePositionAndOrientation(self.body, client)[0]
        return pybullet.saveState(client)

    def _set_initial_state(self, env_index: int) -> None:
        """Put the robot in its rest pose, or in the state of its keyframe."""
        scene = self._scene
        client = self.clients[env_index]
        keyframe = scene.motors.keyframe
        for name, angle in scene.motors.start.items():
            speed = keyframe.speeds[name] if keyframe else 0
            if angle or speed:
                self._set_joint(client, name, angle, speed)
        if keyframe and keyframe.origin is not None:
            self.place(env_index, keyframe.origin[:3, 3], pybullet.getQuaternionFromEuler(to_rpy(keyframe.origin)))
            # A keyframe may rest its feet a little inside a soft floor.
            self._min_clearance = min([0, *(self._clearance(client, ground, 0) for ground in self._grounds)])
        else:
            self._settle(client, may_lower=scene.floor)
        if keyframe and keyframe.velocity.any():
            linear, angular = keyframe.velocity.reshape(2, 3)
            centre = pybullet.getBasePositionAndOrientation(self.body, client)[0]
            arm = np.subtract(centre, self._pose(client, BASE)[:3])
            pybullet.resetBaseVelocity(self.body, linear + np.cross(angular, arm), angular, client)

    def _set_joint(self, client: int, name: str, angle: float, speed: float) -> None:
        pybullet.resetJointState(self.body, self._joints[name], angle, speed, client)
        if name in self._rotors:
            set_rotor_speed(client, self._rotors[name], speed)

    def _read_layout(self, client: int) -> None:
        """Read from the first environment what all share: indices, nominal dynamics and the ground bodies."""
        scene = self._scene
        self._links, self._joints = names(client, self.body)
        self._links[None] = self._links[scene.robot.base]
        self.driven = [self._joints[name] for name in scene.motors.names]
        self._movable = [self._joints[name] for name in scene.robot.movable]
        infos = {link: pybullet.getDynamicsInfo(self.body, link, client) for link in self._links.values()}
        self._nominal = {link: info[:3] for link, info in infos.items()}
        self._inertial_frame = infos[BASE][3:5]
        self._to_frame = pybullet.invertTransform(*self._inertial_frame)
        # A body that the task built counts as ground if it is static and extends beneath the whole base.
        self._grounds = []
        if scene.robot.is_free and (scene.floor or not (self._pybullet_reader or scene.robot.spec)):
            low, high = np.array(pybullet.getAABB(self.body, BASE, client))[:, :2]
            for body in (pybullet.getBodyUniqueId(index, client) for index in range(pybullet.getNumBodies(client))):
                start, end = np.array(pybullet.getAABB(body, BASE, client))[:, :2]
                is_beneath = (start < low).all() and (end > high).all()
                if body == self._floor or (is_beneath and not pybullet.getDynamicsInfo(body, BASE, client)[0]):
                    self._grounds.append(body)

    def _settle(self, client: int, may_lower: bool) -> None:
        """Lower the robot onto the ground if `may_lower`, and lift it until it no longer penetrates."""
        if self._grounds and may_lower:
            self._lift(client, -self._clearance(client, self._grounds[0], _FAR))
        for _ in range(_MAX_LIFTS if self._grounds else 0):  # only a plane reports the full depth in one query
            depth = self._min_clearance - min(self._clearance(client, ground, 0) for ground in self._grounds)
            if depth < _PENETRATION_TOLERANCE:
                break
            self._lift(client, depth)

    def _clearance(self, client: int, ground: int, within: float) -> float:
        """Return the signed distance from the robot to `ground`, or 0 if it is more than `within`."""
        points = pybullet.getClosestPoints(self.body, ground, within, physicsClientId=client)
        return min((point[8] for point in points), default=0.0)

    def _lift(self, client: int, height: float) -> None:
        if abs(height) > 1e-9:
            (x, y, z), quaternion = pybullet.getBasePositionAndOrientation(self.body, client)
            velocity = pybullet.getBaseVelocity(self.body, client)
            pybullet.resetBasePositionAndOrientation(self.body, (x, y, z + height), quaternion, client)
            pybullet.resetBaseVelocity(self.body, *velocity, client)

    def _link_index(self, name: str | None) -> int:
        if name not in self._links:
            raise unknown_name("link", name, filter(None, self._links))
        return self._links[name]

    def _pose(self, client: int, link: int) -> tuple[float, ...]:
        if link != BASE:
            _, _, _, _, position, quaternion = pybullet.getLinkState(self.body, link, 0, 1, client)
            return position + quaternion
        (x, y, z), quaternion = pybullet.getBasePositionAndOrientation(self.body, client)  # the inertial frame
        (east, north, up), quaternion = pybullet.multiplyTransforms(_ZERO, quaternion, *self._to_frame)
        return x + east, y + north, z + up, *quaternion

    def _velocity(self, client: int, link: int) -> tuple[float, ...]:
        """Return the velocity of the link's frame, converted from that of its centre of mass, which PyBullet gives."""
        if link == BASE:
            quaternion = pybullet.getBasePositionAndOrientation(self.body, client)[1]
            x, y, z = pybullet.multiplyTransforms(_ZERO, quaternion, self._to_frame[0], _UPRIGHT)[0]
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
        """Return for each link whether a contact has a positive normal force on it."""
        pressed = set()
        for point in pybullet.getContactPoints(self.body, physicsClientId=client):
            if point[9] > 0:
                pressed.update(point[3:5] if point[2] == self.body else point[3:4])
        return [link in pressed for link in links]


def _heavy_rotors(scene: Scene, rotor_inertias: dict[str, float]) -> set[str]:
    """Return the joints whose rotors have more inertia than their links.

    Their motors and friction act on the rotor, since the solver needs thousands of iterations to pass a force through a
    light link on to a heavy rotor.
    """
    robot = scene.robot
    bare_joints = {name: dataclasses.replace(joint, armature=0) for name, joint in robot.joints.items()}
    mobilities = np.diag(mobility(dataclasses.replace(robot, joints=bare_joints), scene.motors.start))
    return {
        name
        for name, inverse in zip(robot.movable, mobilities, strict=True)
        if rotor_inertias.get(name, 0) * inverse > 1
    }
