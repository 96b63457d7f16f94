"""What will be simulated of a robot's file, and what looks wrong in it."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from curvrl.envs.robots.engine_checks import EngineChecks, check_engines
from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.engines.factory import make_engine
from curvrl.envs.robots.files.description import Description, Joint
from curvrl.envs.robots.motors import Control, Motors, driven_joints
from curvrl.envs.robots.scene import summary, timing
from curvrl.errors import require

_PICTURE = (640, 480)
# Beyond these, in kilograms and metres, the file's units are probably wrong.
_MIN_MASS = 1e-3
_MAX_MASS = 5e3
_MAX_LENGTH = 30


def inspect_robot(robot: Description, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the report of `curvrl inspect` as JSON-compatible values, with None for no limit.

    `settings` are those of a task, with which the robot is tried.
    """
    driven = driven_joints(robot, None)
    problems = [*robot.faults, *robot.doubts]
    notes = list(robot.notes)
    if not _MIN_MASS <= robot.mass <= _MAX_MASS:
        problems.append(f"It weighs {robot.mass:.3g} kg. Are its masses in kilograms?")
    for joint in robot.joints.values():
        if (length := np.linalg.norm(joint.origin[:3, 3])) > _MAX_LENGTH:
            problems.append(f"Joint {joint.name!r} is {length:.0f} m from its parent. Is the file in metres?")
    if robot.is_free and not any(link.collisions for link in robot.links.values()):
        problems.append("No link has a collision shape, so it would fall through a floor.")
    locked = [joint.name for joint in driven if not np.ptp(joint.limits)]
    problems += [f"Joint {name!r} has equal limits, so it cannot move." for name in locked]
    checks = EngineChecks()
    if not robot.faults:
        floor = robot.is_free and robot.can_touch_floor
        checks = check_engines({"model": robot.path, "floor": floor, **(settings or {})})
    for joint in robot.followers:
        notes.append(f"Joint {joint.name!r} is held at {joint.multiplier:g} * {joint.leader} + {joint.offset:g}.")
    if passive := robot.movable.keys() - {joint.name for joint in [*driven, *robot.followers]}:
        notes.append(f"These joints have no actuator: {', '.join(sorted(passive))}.")
    if robot.keyframes:
        notes.append(f"rest_pose may name a keyframe: {', '.join(robot.keyframes)}.")
    if robot.only_in_mujoco and "pybullet" not in checks.results:
        notes.append(f"Only MuJoCo can simulate it, since it has {', '.join(robot.only_in_mujoco)}.")
    uses_actuators = robot.actuators and not any((settings or {}).get(name) for name in ("control", "strength"))
    return {
        "engine": checks.default or _engine(robot),
        "mass": robot.mass,
        "base": robot.base,
        "base_is_free": robot.is_free,
        "actions": len(robot.actuators if uses_actuators else driven),
        "joints": [_joint(joint) for joint in driven],
        "actuators": [
            {"name": actuator.name, "range": _finite(actuator.span), "joints": actuator.joints}
            for actuator in robot.actuators
        ],
        "engines": checks.results,
        "disagreement": checks.disagreement,
        "problems": problems + checks.problems,
        "notes": notes + checks.notes,
    }


def render_robot(robot: Description) -> np.ndarray:
    """Render the robot in its starting pose on a floor."""
    require(not robot.faults, summary(robot, robot.faults))
    seconds, substeps = timing(robot, None, None)
    motors = Motors(robot, Control("torque", joints=[]), seconds, substeps, in_mujoco=False)
    scene = Scene(robot, motors, 1, seconds, substeps, floor=True, window=False, solver_iterations=1, load_flags=0)
    with closing(make_engine(_engine(robot), scene)) as engine:
        engine.load(lambda client: None)
        engine.restart(0)
        names = [name for name, link in robot.links.items() if link.visuals or link.collisions] or [robot.base]
        positions = np.array([engine.pose(name)[0, :3] for name in names])
        sizes = [max(shape.size) / 2 for link in robot.links.values() for shape in link.visuals if shape.kind != "mesh"]
        middle = (positions.min(axis=0) + positions.max(axis=0)) / 2
        size = np.linalg.norm(np.ptp(positions, axis=0))
        eye = middle + min(1.4 * size + 0.3 + 2 * max(sizes, default=0), 20) * np.array([0.65, -0.65, 0.4])
        return engine.render_robot(0, (eye.tolist(), middle.tolist()), _PICTURE)


def _engine(robot: Description) -> str:
    return "pybullet" if robot.spec is None else "mujoco"


def _joint(joint: Joint) -> dict[str, Any]:
    torque, speed = _finite((max(map(abs, joint.torques)), joint.speed))
    return {
        "name": joint.name,
        "kind": joint.kind,
        "limits": _finite(joint.limits),
        "torque": torque,
        "speed": speed,
        "damping": joint.damping,
        "friction": joint.friction,
    }


def _finite(values: tuple[float, ...]) -> list[float | None]:
    """Replace infinite values by None, for JSON."""
    return [float(value) if np.isfinite(value) else None for value in values]
