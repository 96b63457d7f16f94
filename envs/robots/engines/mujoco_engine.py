"""A batch of robots in MuJoCo, which steps them all in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import PICTURE, Engine, Scene, View
from curvrl.envs.robots.engines.mujoco_model import OURS, build_model
from curvrl.envs.robots.engines.rendering import Renderer
from curvrl.envs.robots.files.frames import from_quaternions
from curvrl.envs.robots.files.mjcf_parts import find_floor, mujoco, solid_geoms
from curvrl.envs.robots.steadying import mobility
from curvrl.errors import TrainingError, import_extra, require, unknown_name

_NONE = int(mujoco.mjtStage.mjSTAGE_NONE)
_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)
_UNSTABLE = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{own}")) for own in ("QPOS", "QVEL", "QACC")]
_XYZW = [1, 2, 3, 0]
_WXYZ = [3, 0, 1, 2]
_FAR = 1e3
_MARGIN = 2


class MujocoEngine(Engine):
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._is_stale = True
        self._renderer: Renderer | None = None

    def load(self, build: Callable[[int], None]) -> None:
        scene = self._scene
        robot = self._scene.robot
        motors = self._scene.motors
        self._model = model = build_model(scene)
        self._data = mujoco.MjData(model)
        self.batch = batch = import_extra("mujoco.batch", "mujoco").Batch(model, scene.count, 1, persistent=True)
        self._qpos, self._qvel, self._ctrl, self._applied = map(batch.bind, ("qpos", "qvel", "ctrl", "qfrc_applied"))
        self._derived = {name: batch.bind(name) for name in ("xpos", "xquat", "cvel", "subtree_com")}
        self._sensed = batch.bind("sensordata")
        self._forces = np.zeros(self._sensed.shape)
        bodies = {model.body(body).name: body for body in range(model.nbody)}
        self._bodies = {name: body for name, body in bodies.items() if not name.startswith(OURS)}
        self._base = base = self._bodies[robot.base]
        self._places = {name: int(model.joint(name).qposadr[0]) for name in robot.movable}
        self._dofs = {name: int(model.joint(name).dofadr[0]) for name in robot.movable}
        self._angles = np.array([self._places[name] for name in motors.names], int)
        self._speeds = np.array([self._dofs[name] for name in motors.names], int)
        self._is_ours = np.array([name in robot.links and name != "world" for name in bodies])
        if robot.is_free:
            self._pose_at = model.jnt_qposadr[model.body_jntadr[base]]
            self._velocity_at = model.body_dofadr[base]
            self._pose_columns = self._pose_at + np.array([0, 1, 2, 4, 5, 6, 3])
        if motors.is_native:
            order = [own.name for own in robot.actuators]
            self._controls = np.array([order.index(own.name) for own in motors.actuators])
        if motors.is_limited:  # the pacers come last
            self._paces = self._qvel[:, -len(motors.names) :]
            self._grips = batch.expand("tendon_frictionloss")[:, -len(motors.names) :]
        self._varied: list[tuple[float, float | None, float]] = [(1.0, None, 1.0)] * scene.count
        self._sensors: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._start = model.qpos0.copy()
        self._start[[self._places[name] for name in motors.start]] = list(motors.start.values())
        self._floor = None
        if scene.floor and robot.is_free:
            self._floor = find_floor(model)[0]
            self._solid = np.flatnonzero(solid_geoms(model) & self._is_ours[model.geom_bodyid]).tolist()
            self._start[self._pose_at + 2] -= self._clearance(self._start)
        if motors.is_limited:
            mobile = np.diag(mobility(robot, motors.start))
            driven = [list(robot.movable).index(name) for name in motors.names]
            self._reaches = _MARGIN * scene.seconds / motors.updates * mobile[driven] + 1e9 * motors.is_servo
        if scene.window:
            self.has_window = self._open().has_window

    def restart(self, world: int) -> None:
        self.batch.reset([world], stage=_NONE)
        self._qpos[world] = self._start
        self._forces[world] = 0
        self._is_stale = True

    def stand(self, world: int) -> None:
        self._is_stale = True  # the task may have moved anything
        if self._floor is not None:
            qpos = self._qpos[world]
            place = slice(self._pose_at, self._pose_at + 3)
            clearance = self._clearance(qpos)
            if clearance < 0 or (qpos[place] == self._start[place]).all():
                qpos[self._pose_at + 2] -= clearance

    def vary(self, world: int, mass: float, friction: float | None, strength: float) -> None:
        model = self._model
        expand = self.batch.expand
        (last_mass, last_friction, last_strength), self._varied[world] = self._varied[world], (mass, friction, strength)
        if friction != last_friction:
            for name, columns in (("geom_friction", 1), ("pair_friction", 2)):
                if (own := getattr(model, name)).size:
                    expand(name)[world, :, :columns] = own[:, :columns] if friction is None else friction
        if strength != last_strength and self._scene.motors.is_native:
            is_linear = model.actuator_gaintype <= int(mujoco.mjtGain.mjGAIN_AFFINE)
            require(is_linear.all(), "Only the strength of motors and servos can be randomised.")
            for name in ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "jnt_actfrcrange"):
                expand(name)[world] = strength * getattr(model, name)
        if mass != last_mass:
            for name in ("body_mass", "body_inertia"):
                expand(name)[world, self._is_ours] = mass * getattr(model, name)[self._is_ours]
            self.batch.set_const([world])

    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        scene = self._scene
        if scene.motors.is_native:
            self._ctrl[:, self._controls] = torques
        elif speeds is None:
            self._applied[:, self._speeds] = torques
        else:
            # A pacer slows the solver, and one that is out of a joint's reach only gives it the whole torque.
            gaps = speeds - self._qvel.take(self._speeds, 1)
            is_near = np.abs(gaps) < self._reaches * torques
            self._paces[:], self._grips[:] = speeds * is_near, torques * is_near
            self._applied[:, self._speeds] = np.copysign(torques, gaps) * ~is_near
        try:
            self.batch.step(nstep=scene.substeps // scene.motors.updates)
        except RuntimeError as error:
            raise TrainingError(f"MuJoCo failed on {scene.robot.path.name}: {error}") from error
        if self.batch.warning.any() and self.batch.warning.reshape(scene.count, -1, 2)[:, _UNSTABLE, 1].any():
            raise TrainingError(f"The simulation of {scene.robot.path.name} became unstable. Give it more substeps.")
        self._forces[:] = self._sensed
        self._is_stale = True

    def joint_states(self) -> tuple[np.ndarray, np.ndarray]:
        return self._qpos.take(self._angles, 1), self._qvel.take(self._speeds, 1)

    def pose(self, link: str | None) -> np.ndarray:
        body = self._body(link)
        if body == self._base and self._scene.robot.is_free:  # which spares a pass over the whole tree
            return self._qpos.take(self._pose_columns, 1)
        return np.concatenate([self._now("xpos")[:, body], self._now("xquat")[:, body, _XYZW]], 1)

    def velocity(self, link: str | None) -> np.ndarray:
        """MuJoCo gives that of the point at the whole tree's centre of mass."""
        body = self._body(link)
        if body == self._base and self._scene.robot.is_free:  # its spin is along its own axes
            velocity = self._qvel[:, self._velocity_at : self._velocity_at + 6].copy()
            velocity[:, 3:, None] = from_quaternions(self.pose(link)[:, 3:]) @ velocity[:, 3:, None]
            return velocity
        angular = self._now("cvel")[:, body, :3]
        linear = self._now("cvel")[:, body, 3:]
        arm = self._now("xpos")[:, body] - self._now("subtree_com")[:, self._model.body_rootid[body]]
        ahead, behind = [1, 2, 0], [2, 0, 1]  # np.cross takes longer than a step of a small robot
        swing = angular.take(ahead, 1) * arm.take(behind, 1) - angular.take(behind, 1) * arm.take(ahead, 1)
        return np.concatenate([linear + swing, angular], 1)

    def contacts(self, links: Sequence[str]) -> np.ndarray:
        if (key := tuple(links)) not in self._sensors:
            names = [OURS + self._model.body(self._body(link)).name for link in links]
            found = np.array([mujoco.mj_name2id(self._model, mujoco.mjtObj.mjOBJ_SENSOR, name) for name in names])
            self._sensors[key] = found >= 0, self._model.sensor_adr[found[found >= 0], None] + np.arange(3)
        is_solid, columns = self._sensors[key]
        touching = np.zeros((self._scene.count, len(links)), bool)
        touching[:, is_solid] = self._forces[:, columns].any(axis=2)
        return touching

    def set_joints(self, world: int, angles: dict[str, float]) -> None:
        self._qpos[world, [self._places[name] for name in angles]] = list(angles.values())
        self._qvel[world, [self._dofs[name] for name in angles]] = 0
        self._is_stale = True

    def place(self, world: int, position: Any, orientation: Any) -> None:
        self._qpos[world, self._pose_at : self._pose_at + 7] = *position, *np.take(orientation, _WXYZ)
        self._qvel[world, self._velocity_at : self._velocity_at + 6] = 0
        self._is_stale = True

    def push(self, world: int, velocity: np.ndarray) -> None:
        self._qvel[world, self._velocity_at : self._velocity_at + 3] += velocity
        self._is_stale = True

    def photograph(self, world: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray:
        return self._posed(world).photograph(*view, size)

    def show(self, view: View) -> None:
        self._posed(0).show(*view, self._scene.seconds)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()

    def _open(self) -> Renderer:
        if self._renderer is None:
            self._renderer = Renderer(self._scene, self._model)
        return self._renderer

    def _posed(self, world: int) -> Renderer:
        self._open().pose(self._now("xpos")[world], self._now("xquat")[world][:, _XYZW])
        return self._open()

    def _now(self, name: str) -> np.ndarray:
        """After a step, MuJoCo's poses are those from before its last substep."""
        if self._is_stale:
            self.batch.forward(stage=_VELOCITIES)
            self._is_stale = False
        return self._derived[name]

    def _body(self, name: str | None) -> int:
        if name is not None and name not in self._bodies:
            raise unknown_name("link", name, self._bodies)
        return self._base if name is None else self._bodies[name]

    def _clearance(self, qpos: np.ndarray) -> float:
        model = self._model
        data = self._data
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        return min(
            (mujoco.mj_geomDistance(model, data, self._floor, own, _FAR, None) for own in self._solid), default=0
        )
