"""A batch of robots in MuJoCo, which steps them all in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import PICTURE, Engine, Scene, View
from curvrl.envs.robots.engines.mujoco_floor import FloorFriction, Footing, robot_bodies
from curvrl.envs.robots.engines.mujoco_model import build_model, hardened_weights
from curvrl.envs.robots.engines.rendering import Renderer
from curvrl.envs.robots.files.frames import from_quaternions
from curvrl.envs.robots.files.mjcf_parts import ADDED_PREFIX, mujoco
from curvrl.envs.robots.steadying import mobility
from curvrl.errors import TrainingError, import_extra, require, unknown_name

_NONE = int(mujoco.mjtStage.mjSTAGE_NONE)
_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)
_ACCELERATIONS = int(mujoco.mjtStage.mjSTAGE_ACC)
_UNSTABLE = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")]
_STRENGTHS = ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "jnt_actfrcrange", "tendon_actfrcrange")
_XYZW = [1, 2, 3, 0]
_WXYZ = [3, 0, 1, 2]
_MARGIN = 2  # a safety factor on the change of speed that a motor can cause in one update


class MujocoEngine(Engine):
    """The MuJoCo engine, on a `mujoco.batch.Batch`. It renders through PyBullet."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._is_stale = True
        self._is_shared = False
        self._physics_steps = scene.steps_per_advance
        self._renderer: Renderer | None = None

    def load(self, build: Callable[[int], None]) -> None:
        scene = self._scene
        robot = self._scene.robot
        motors = self._scene.motors
        self._model = model = build_model(scene)
        self._batch = batch = import_extra("mujoco.batch", "mujoco").Batch(model, scene.count, 1, persistent=True)
        self._qpos = batch.bind("qpos")
        self._qvel = batch.bind("qvel")
        self._ctrl = batch.bind("ctrl")
        self._applied = batch.bind("qfrc_applied")
        self._derived = {name: batch.bind(name) for name in ("xpos", "xquat", "cvel", "subtree_com")}
        self._sensordata = batch.bind("sensordata")
        self._has_file_sensors = robot.spec is not None and bool(robot.spec.sensors)
        self._forces = np.zeros(self._sensordata.shape)
        bodies = {model.body(body).name: body for body in range(model.nbody)}
        self._bodies = {name: body for name, body in bodies.items() if not name.startswith(ADDED_PREFIX)}
        self._base = base = self._bodies[robot.base]
        self._qpos_indices = {name: int(model.joint(name).qposadr[0]) for name in robot.movable}
        self._dofs = {name: int(model.joint(name).dofadr[0]) for name in robot.movable}
        self._angle_columns = np.array([self._qpos_indices[name] for name in motors.names], int)
        self._speed_columns = np.array([self._dofs[name] for name in motors.names], int)
        self._robot_bodies = robot_bodies(model, robot)
        if robot.is_free:
            self._base_qpos = model.jnt_qposadr[model.body_jntadr[base]]
            self._base_dof = model.body_dofadr[base]
            self._pose_columns = self._base_qpos + np.array([0, 1, 2, 4, 5, 6, 3])
        if motors.is_limited:  # the pacers (see `mujoco_model._add_pacers`) are the last joints and tendons
            self._pacer_speeds = self._qvel[:, -len(motors.names) :]
            self._pacer_frictions = batch.expand("tendon_frictionloss")[:, -len(motors.names) :]
        self._hardened = list(hardened_weights(model, scene))
        self._varied: list[tuple[float, float | None, float]] = [(1.0, None, 1.0)] * scene.count
        self._sensors: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._keyframe = -1 if motors.keyframe is None else motors.keyframe.index
        self._initial_qpos = (model.qpos0 if motors.keyframe is None else model.key_qpos[self._keyframe]).copy()
        self._initial_qpos[[self._qpos_indices[name] for name in motors.start]] = list(motors.start.values())
        data = mujoco.MjData(model)
        standing = robot.free_roots if scene.floor else []
        self._footings = [Footing(model, data, self._bodies[root], self._initial_qpos) for root in standing]
        self._floor_friction = FloorFriction(model, robot)
        if motors.is_limited:
            mobilities = np.diag(mobility(robot, motors.start))
            driven = [list(robot.movable).index(name) for name in motors.names]
            # Per unit of torque, the gap in speed within which a pacer is engaged.
            self._pacer_ranges = _MARGIN * scene.seconds / motors.updates * mobilities[driven]
            if motors.is_servo or motors.updates < scene.substeps:  # over several substeps, a load may close any gap
                self._pacer_ranges += 1e9
        if scene.window:
            self.has_window = self._get_renderer().has_window

    def restart(self, env_index: int) -> None:
        self._batch.reset([env_index], self._keyframe, _NONE)
        self._qpos[env_index] = self._initial_qpos
        self._forces[env_index] = 0
        self._is_stale = True

    def stand(self, env_index: int) -> None:
        self._is_stale = True  # the task may have moved anything
        for footing in self._footings:
            footing.stand(self._qpos[env_index])
        if self._is_shared:
            self._batch.forward([env_index])

    def vary(self, env_index: int, mass: float, friction: float | None, strength: float) -> None:
        model = self._model
        expand = self._batch.expand
        last_mass, last_friction, last_strength = self._varied[env_index]
        self._varied[env_index] = (mass, friction, strength)
        if friction != last_friction:
            self._floor_friction.set(self._batch, env_index, friction)
        if strength != last_strength and self._scene.motors.is_native:
            is_linear = model.actuator_gaintype <= int(mujoco.mjtGain.mjGAIN_AFFINE)
            is_linear &= model.actuator_biastype <= int(mujoco.mjtBias.mjBIAS_AFFINE)
            require(is_linear.all(), "Only the strength of motors and servos can be randomised.")
            for name in _STRENGTHS:
                if getattr(model, name).size:
                    expand(name)[env_index] = strength * getattr(model, name)
        if mass != last_mass:
            for name in ("body_mass", "body_inertia"):
                expand(name)[env_index, self._robot_bodies] = mass * getattr(model, name)[self._robot_bodies]
            self._batch.set_const([env_index])
            for name in self._hardened:
                expand(name)[env_index] = getattr(model, name)

    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        scene = self._scene
        if scene.motors.is_native:
            self._ctrl[:, scene.motors.control_indices] = torques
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
            self._batch.step(nstep=self._physics_steps)
        except RuntimeError as error:
            raise TrainingError(f"MuJoCo failed on {scene.robot.path.name}: {error}") from error
        self._is_stale = True

    def end_step(self) -> None:
        warnings = self._batch.warning  # MuJoCo resets a diverged simulation, and counts that here
        if warnings.any() and warnings.reshape(self._scene.count, -1, 2)[:, _UNSTABLE, 1].any():
            raise self._instability()
        self._check_speeds(self._qvel)
        self._forces[:] = self._sensordata
        if self._is_shared:
            self._refresh()

    def shared_batch(self) -> Any:
        """Return the batch for the task to read. From now on, the file's sensors are updated after every change."""
        if self._has_file_sensors and (self._is_stale or not self._is_shared):
            self._is_shared = True
            self._refresh()
        return self._batch

    def movable_states(self) -> tuple[np.ndarray, np.ndarray]:
        return self._qpos.take(list(self._qpos_indices.values()), 1), self._qvel.take(list(self._dofs.values()), 1)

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
            self._refresh()
        return self._derived[name]

    def _refresh(self) -> None:
        """Recompute poses and velocities, and if the task has the batch, also forces and the sensors that read them."""
        self._batch.forward(stage=_ACCELERATIONS if self._is_shared else _VELOCITIES)
        self._is_stale = False

    def _body_id(self, name: str | None) -> int:
        if name is not None and name not in self._bodies:
            raise unknown_name("link", name, self._bodies)
        return self._base if name is None else self._bodies[name]
