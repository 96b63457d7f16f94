"""The part of `curvrl inspect` that builds a robot as a task would, and drives it in each engine."""

import dataclasses
import importlib.util
import math
import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.engines.factory import make_engine
from curvrl.envs.robots.robot_worlds import RobotWorlds
from curvrl.envs.robots.trial import in_free_space, overshoot_tolerance, passing, unit
from curvrl.errors import TrainingError, UserError

_SECONDS = 1
_HOLD_SECONDS = 0.1  # for which a random action is held
_GENTLE = 0.2  # the size of the actions with which the engines are compared
# In multiples of a joint's `overshoot_tolerance`, which is 0.04 rad for a hinge.
_NOTABLE_OVERSHOOT = 1.25
_MAX_OVERSHOOT = 2.5
_MAX_SOFT_OVERSHOOT = 25  # an MJCF file's limits are soft in MuJoCo
_MAX_DISAGREEMENT = 2.5


@dataclasses.dataclass
class EngineChecks:
    """What happened to a robot in the engines.

    Attributes:
        default: the engine that a task gets if it names none, or None if the robot is refused.
        results: by engine, the `error` that stopped it, or else its settings and the largest overshoot of a limit.
        disagreement: the largest difference between the engines in a joint's position, if both ran.
    """

    default: str | None = None
    results: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    disagreement: float | None = None
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


class _Task(RobotWorlds):
    def observe(self) -> np.ndarray:
        return self.angles

    def reward(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros(self.count)


def check_engines(settings: Mapping[str, Any]) -> EngineChecks:
    """Build a task with these class attributes in its default engine, then in the other, and drive it in each."""
    checks = EngineChecks()
    try:
        task = _build(settings, None)
    except UserError as error:
        checks.problems.append(str(error))
        return checks
    checks.default = default = str(task.engine)
    scenes = {default: _drive(task, checks)}
    other = "mujoco" if default == "pybullet" else "pybullet"
    if importlib.util.find_spec(other) is None:
        checks.notes.append(f"It was tried in {default} only, since {other} is not installed.")
        return checks
    try:
        scenes[other] = _drive(_build(settings, other), checks)
    except UserError as error:
        checks.results[other] = {"error": str(error)}
        checks.notes.append(f"It does not run in {other}. {error}")
    if not any(result["error"] for result in checks.results.values()):
        _compare(scenes, checks)
    return checks


def _build(settings: Mapping[str, Any], engine: str | None) -> _Task:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the report lists the file's doubts itself
        return type("Task", (_Task,), dict(settings))(1, engine=engine)


def _drive(task: _Task, checks: EngineChecks) -> Scene:
    """Play random actions for a second, record in `checks` what happens, close the task and return its scene."""
    scene = task._scene
    name = str(task.engine)
    joints = list(scene.robot.movable.values())
    lower, upper = np.reshape([joint.stops for joint in joints], (-1, 2)).T
    overshoots = np.zeros(len(joints))
    random = np.random.default_rng(0)
    with closing(task):
        if ((scene.motors.rest_pose < task.limits[:, 0]) | (scene.motors.rest_pose > task.limits[:, 1])).any():
            task.set_angles(0, scene.motors.rest_pose.clip(*task.limits.T))
            task._engine.stand(0)
        try:
            for _ in range(round(_SECONDS / _HOLD_SECONDS)):
                actions = random.uniform(-1, 1, (1, len(scene.motors.scale)))
                for _ in range(math.ceil(_HOLD_SECONDS / scene.seconds - 1e-9)):
                    task.step(actions)
                    (angles,), _ = task._engine.movable_states()
                    overshoots = np.max([overshoots, lower - angles, angles - upper], axis=0)
        except TrainingError as error:
            checks.results[name] = {"error": str(error)}
            checks.problems.append(f"In {name}, with random actions: {error}")
            return scene
    checks.results[name] = {
        "error": None,
        "timestep": scene.timestep,
        "solver_iterations": scene.solver_iterations if name == "pybullet" else None,
        "overshoot": float(overshoots.max(initial=0)),
    }
    ratios = overshoots / [overshoot_tolerance(joint) for joint in joints]
    if ratios.max(initial=0) > _NOTABLE_OVERSHOOT:
        is_soft = name == "mujoco" and scene.robot.spec is not None
        worst = ratios.argmax()
        remedy = "The file's solreflimit sets how soft it is." if is_soft else "Lower strength, or add substeps."
        is_problem = ratios[worst] > (_MAX_SOFT_OVERSHOOT if is_soft else _MAX_OVERSHOOT)
        messages = checks.problems if is_problem else checks.notes
        messages.append(f"In {name}, with random actions, {passing(joints[worst], overshoots[worst])}. {remedy}")
    return scene


def _compare(scenes: dict[str, Scene], checks: EngineChecks) -> None:
    """Record in `checks` how far the engines' trajectories differ without contacts."""
    joints = list(scenes["mujoco"].robot.movable.values())
    if not joints:
        return
    try:
        first, second = (_bursts(name, scene) for name, scene in scenes.items())
    except TrainingError as error:
        checks.problems.append(f"From random poses, with random actions: {error}")
        return
    gaps = np.nan_to_num(np.abs(first - second)).max(axis=0)
    checks.disagreement = float(gaps.max())
    ratios = gaps / [overshoot_tolerance(joint) for joint in joints]
    if ratios.max() > _MAX_DISAGREEMENT:
        joint = joints[ratios.argmax()]
        checks.problems.append(
            f"The engines disagree by {gaps[ratios.argmax()]:.2g} {unit(joint)} on joint {joint.name!r} within "
            f"{_HOLD_SECONDS} s, without contacts. Lower strength, or add substeps."
        )


def _bursts(engine_name: str, scene: Scene) -> np.ndarray:
    """Return the joints' positions, of shape (steps, joints), in short runs from rest in random poses.

    A long run would be chaotic, and so differ even between exact engines. The positions are NaN once a joint has passed
    a limit in that run, since the engines model impacts differently.
    """
    scene = in_free_space(scene)
    motors = scene.motors
    lower, upper = np.reshape([joint.stops for joint in scene.robot.movable.values()], (-1, 2)).T
    spans = np.where(np.isfinite(motors.limits), motors.limits, motors.rest_pose[:, None])
    random = np.random.default_rng(0)
    positions = []
    with closing(make_engine(engine_name, scene)) as engine:
        engine.load(lambda client: None)
        for _ in range(round(_SECONDS / _HOLD_SECONDS)):
            engine.restart(0)
            pose = spans[:, 0] + random.uniform(0.3, 0.7, len(spans)) * (spans[:, 1] - spans[:, 0])
            engine.set_joints(0, scene.robot.with_followers(dict(zip(motors.names, pose.tolist(), strict=True))))
            targets = motors.targets(random.uniform(-_GENTLE, _GENTLE, (1, len(motors.scale))))
            has_hit_limit = False
            for _ in range(math.ceil(_HOLD_SECONDS / scene.seconds - 1e-9)):
                for _ in range(motors.updates):
                    engine.advance(*motors.command(targets, engine.joint_states, None))
                engine.end_step()
                (angles,), _ = engine.movable_states()
                has_hit_limit |= bool(((angles < lower - 1e-3) | (angles > upper + 1e-3)).any())
                positions.append(np.where(has_hit_limit, np.nan, angles))
    return np.array(positions)
