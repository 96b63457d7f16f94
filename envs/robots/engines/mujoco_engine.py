"""A batch of robots in MuJoCo, which steps them all in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import PICTURE, Engine, Scene, View
from curvrl.envs.robots.engines.mujoco_model import ADDED_PREFIX, build_model
from curvrl.envs.robots.engines.rendering import Renderer
from curvrl.envs.robots.files.frames import from_quaternions
from curvrl.envs.robots.files.mjcf_parts import find_floor, mujoco, solid_geoms
from curvrl.envs.robots.steadying import mobility
from curvrl.errors import TrainingError, import_extra, require, unknown_name

_NONE = int(mujoco.mjtStage.mjSTAGE_NONE)
_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)
_UNSTABLE = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")]
_XYZW = [1, 2, 3, 0]
_WXYZ = [3, 0, 1, 2]
_FAR = 1e3
_MARGIN = 2  # a safety factor on the change of speed that a motor can cause in one update


class MujocoEngine(Engine):
    """The MuJoCo engine, on a `mujoco.batch.Batch`. It renders through PyBullet."""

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
        self._qpos = batch.bind("qpos")
        self._qvel = batch.bind("qvel")
        self._ctrl = batch.bind("ctrl")
        self._applied = batch.bind("qfrc_applied")
        self._derived = {name: batch.bind(name) for name in ("xpos", "xquat", "cvel", "subtree_com")}
        self._sensordata = batch.bind("sensordata")
        self._forces = np.zeros(self._sensordata.shape)
        bodies = {model.body(body).name: body for body in range(model.nbody)}
        self._bodies = {name: body for name, body in bodies.items() if not name.startswith(ADDED_PREFIX)}
        self._base = base = self._bodies[robot.base]
        self._qpos_indices = {name: int(model.joint(name).qposadr[0]) for name in robot.movable}
        self._dofs = {name: int(model.joint(name).dofadr[0]) for name in robot.movable}
        self._angle_columns = np.array([self._qpos_indices[name] for name in motors.names], int)
        self._speed_columns = np.array([self._dofs[name] for name in motors.names], int)
        self._is_robot_body = np.array([name in robot.links and name != "world" for name in bodies])
        if robot.is_free:
            self._base_qpos = model.jnt_qposadr[model.body_jntadr[base]]
            self._base_dof = model.body_dofadr[base]
            self._pose_columns = self._base_qpos + np.array([0, 1, 2, 4, 5, 6, 3])
        if motors.is_native:
            order = [actuator.name for actuator in robot.actuators]
            self._controls = np.array([order.index(actuator.name) for actuator in motors.actuators])
        if motors.is_limited:  # the pacers (see `mujoco_model._add_pacers`) are the last joints and tendons
            self._pacer_speeds = self._qvel[:, -len(motors.names) :]
            self._pacer_frictions = batch.expand("tendon_frictionloss")[:, -len(motors.names) :]
        self._varied: list[tuple[float, float | None, float]] = [(1.0, None, 1.0)] * scene.count
        self._sensors: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._initial_qpos = model.qpos0.copy()
        self._initial_qpos[[self._qpos_indices[name] for name in motors.start]] = list(motors.start.values())
        self._floor = None
        if scene.floor and robot.is_free:
            self._floor = find_floor(model)[0]
            self._solid_geoms = np.flatnonzero(solid_geoms(model) & self._is_robot_body[model.geom_bodyid]).tolist()
            self._initial_qpos[self._base_qpos + 2] -= self._clearance(self._initial_qpos)
        if motors.is_limited:
            mobilities = np.diag(mobility(robot, motors.start))
            driven = [list(robot.movable).index(name) for name in motors.names]
            # Per unit of torque, the gap in speed within which a pacer is engaged. A servo's always is.
            self._pacer_ranges = _MARGIN * scene.seconds / motors.updates * mobilities[driven]
            if motors.is_servo:
                self._pacer_ranges += 1e9
        if scene.window:
            self.has_window = self._get_renderer().has_window

    def restart(self, env_index: int) -> None:
        self.batch.reset([env_index], stage=_NONE)
        self._qpos[env_index] = self._initial_qpos
        self._forces[env_index] = 0
        self._is_stale = True

    def stand(self, env_index: int) -> None:
        self._is_stale = True  # the task may have moved anything
        if self._floor is not None:
            qpos = self._qpos[env_index]
            position = slice(self._base_qpos, self._base_qpos + 3)
            clearance = self._clearance(qpos)
            if clearance < 0 or (qpos[position] == self._initial_qpos[position]).all():
                qpos[self._base_qpos + 2] -= clearance

    def vary(self, env_index: int, mass: float, friction: float | None, strength: float) -> None:
        model = self._model
        expand = self.batch.expand
        last_mass, last_friction, last_strength = self._varied[env_index]
        self._varied[env_index] = (mass, friction, strength)
        if friction != last_friction:
            for name, columns in (("geom_friction", 1), ("pair_friction", 2)):
                if (nominal := getattr(model, name)).size:
                    expand(name)[env_index, :, :columns] = nominal[:, :columns] if friction is None else friction
        if strength != last_strength and self._scene.motors.is_native:
            is_linear = model.actuator_gaintype <= int(mujoco.mjtGain.mjGAIN_AFFINE)
            require(is_linear.all(), "Only the strength of motors and servos can be randomised.")
            for name in ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "jnt_actfrcrange"):
                expand(name)[env_index] = strength * getattr(model, name)
        if mass != last_mass:
            for name in ("body_mass", "body_inertia"):
                expand(name)[env_index, self._is_robot_body] = mass * getattr(model, name)[self._is_robot_body]
            self.batch.set_const([env_index])

    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        scene = self._scene
        if scene.motors.is_native:
            self._ctrl[:, self._controls] = torques
        elif speeds is None:
            self._applied[:, self._speed_columns] = torques
        else:
            # Pacers slow the solver. A joint that cannot reach its target speed gets the full torque directly instead.
            gaps = speeds - self._qvel.take(self._speed_columns, 1)
            is_near = np.abs(gaps) < self._pacer_ranges * torques
            self._pacer_speeds[:] = speeds * is_near
            self._pacer_frictions[:] = torques * is_near
            self._applied[:, self._speed_columns] = np.copysign(torques, gaps) * ~is_near
        try:
            self.batch.step(nstep=scene.substeps // scene.motors.updates)
        except RuntimeError as error:
            raise TrainingError(f"MuJoCo failed on {scene.robot.path.name}: {error}") from error
        if self.batch.warning.any() and self.batch.warning.reshape(scene.count, -1, 2)[:, _UNSTABLE, 1].any():
            raise TrainingError(f"The simulation of {scene.robot.path.name} became unstable. Give it more substeps.")
        self._forces[:] = self._sensordata
        self._is_stale = True

    def joint_states(self) -> tuple[np.ndarray, np.ndarray]:
        return self._qpos.take(self._angle_columns, 1), self._qvel.take(self._speed_columns, 1)

    def pose(self, link: str | None) -> np.ndarray:
        body = self._body_id(link)
        if body == self._base and self._scene.robot.is_free:  # reading qpos avoids a forward pass
            return self._qpos.take(self._pose_columns, 1)
        return np.concatenate([self._fresh("xpos")[:, body], self._fresh("xquat")[:, body, _XYZW]], 1)

    def velocity(self, link: str | None) -> np.ndarray:
        """Return the velocity of the link's frame. MuJoCo gives it at the whole tree's centre of mass instead."""
        body = self._body_id(link)
        if body == self._base and self._scene.robot.is_free:  # qvel has the angular part in the base's frame
            velocity = self._qvel[:, self._base_dof : self._base_dof + 6].copy()
            velocity[:, 3:, None] = from_quaternions(self.pose(link)[:, 3:]) @ velocity[:, 3:, None]
            return velocity
        angular = self._fresh("cvel")[:, body, :3]
        linear = self._fresh("cvel")[:, body, 3:]
        arm = self._fresh("xpos")[:, body] - self._fresh("subtree_com")[:, self._model.body_rootid[body]]
        # The cross product is written out, since np.cross takes longer than a step of a small robot.
        ahead = [1, 2, 0]
        behind = [2, 0, 1]
        tangential = angular.take(ahead, 1) * arm.take(behind, 1) - angular.take(behind, 1) * arm.take(ahead, 1)
        return np.concatenate([linear + tangential, angular], 1)

    def contacts(self, links: Sequence[str]) -> np.ndarray:
        if (key := tuple(links)) not in self._sensors:
            names = [ADDED_PREFIX + self._model.body(self._body_id(link)).name for link in links]
            sensor_ids = np.array([mujoco.mj_name2id(self._model, mujoco.mjtObj.mjOBJ_SENSOR, name) for name in names])
            has_sensor = sensor_ids >= 0
            self._sensors[key] = has_sensor, self._model.sensor_adr[sensor_ids[has_sensor], None] + np.arange(3)
        is_solid, columns = self._sensors[key]
        touching = np.zeros((self._scene.count, len(links)), bool)
        touching[:, is_solid] = self._forces[:, columns].any(axis=2)
        return touching

    def set_joints(self, env_index: int, angles: dict[str, float]) -> None:
        self._qpos[env_index, [self._qpos_indices[name] for name in angles]] = list(angles.values())
        self._qvel[env_index, [self._dofs[name] for name in angles]] = 0
        self._is_stale = True

    def place(self, env_index: int, position: Any, orientation: Any) -> None:
        self._qpos[env_index, self._base_qpos : self._base_qpos + 7] = *position, *np.take(orientation, _WXYZ)
        self._qvel[env_index, self._base_dof : self._base_dof + 6] = 0
        self._is_stale = True

    def push(self, env_index: int, velocity: np.ndarray) -> None:
        self._qvel[env_index, self._base_dof : self._base_dof + 3] += velocity
        self._is_stale = True

    def render_robot(self, env_index: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray:
        return self._posed_renderer(env_index).render_robot(*view, size)

    def show(self, view: View) -> None:
        self._posed_renderer(0).show(*view, self._scene.seconds)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()

    def _get_renderer(self) -> Renderer:
        """Return the renderer, which is created on first use."""
        if self._renderer is None:
            self._renderer = Renderer(self._scene, self._model)
        return self._renderer

    def _posed_renderer(self, env_index: int) -> Renderer:
        """Return the renderer, with its bodies at one environment's current poses."""
        self._get_renderer().pose(self._fresh("xpos")[env_index], self._fresh("xquat")[env_index][:, _XYZW])
        return self._get_renderer()

    def _fresh(self, name: str) -> np.ndarray:
        """Return a derived array such as `xpos`, recomputed if stale: a step leaves it as before the last substep."""
        if self._is_stale:
            self.batch.forward(stage=_VELOCITIES)
            self._is_stale = False
        return self._derived[name]

    def _body_id(self, name: str | None) -> int:
        if name is not None and name not in self._bodies:
            raise unknown_name("link", name, self._bodies)
        return self._base if name is None else self._bodies[name]

    def _clearance(self, qpos: np.ndarray) -> float:
        """Return the signed distance from the robot to the floor in the pose `qpos`."""
        model = self._model
        data = self._data
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        return min(
            (mujoco.mj_geomDistance(model, data, self._floor, geom, _FAR, None) for geom in self._solid_geoms),
            default=0,
        )
