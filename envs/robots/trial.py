"""Driving a robot with test actions, to find out whether its simulation can be trusted."""

import dataclasses
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

import numpy as np

from curvrl.envs.robots.engines.base import Engine, Scene
from curvrl.envs.robots.engines.factory import make_engine
from curvrl.envs.robots.files.description import Description, Joint
from curvrl.errors import TrainingError

_STEPS = 120
_HOLDS = (12, 24, 12)  # the steps for which the first actions are held: all up, all down, and alternating
_MAX_OVERSHOOT = 0.04  # in radians, for each full turn in a hinge's range
_MAX_TURNS = 4
_MAX_SLIDE_OVERSHOOT = (0.004, 0.04)  # in metres: between these, 2% of the slide's range
_TRAVEL_WEIGHT = 0.8  # so that a hinge may travel 0.05 rad in a physics step
_MAX_TURN = 0.25  # in radians per physics step: beyond this, the centrifugal forces are integrated badly
# No motor swings a limb from rest to this speed, in rad/s, within these seconds.
_MAX_LAUNCH_SPEED = 500
_LAUNCH_SECONDS = 0.02


class Finding(NamedTuple):
    """Something that went wrong in a trial.

    Attributes:
        cause: `solver` if the constraints were not solved, `timestep` if shorter physics steps may help, and `strength`
            if the motors are too strong for any timestep.
        message: what happened, as a clause.
    """

    cause: Literal["solver", "timestep", "strength"]
    message: str


def in_free_space(scene: Scene) -> Scene:
    """Return the scene of one robot without contacts. Without its shapes, it loads in milliseconds."""
    robot = scene.robot
    links = {name: dataclasses.replace(link, collisions=[], visuals=[]) for name, link in robot.links.items()}
    bare_robot = dataclasses.replace(robot, links=links, has_floor=False)
    return dataclasses.replace(scene, robot=bare_robot, count=1, floor=False, window=False, has_contacts=False)


def trial_actions(size: int, steps: int) -> np.ndarray:
    """Return the same actions at every call, of shape (steps, 1, size): full ones held long, then random ones."""
    random = np.random.default_rng(0)
    signs = (np.ones(size), -np.ones(size), (-1.0) ** np.arange(size))
    actions = [action for action, hold in zip(signs, _HOLDS, strict=True) for _ in range(hold)]
    while len(actions) < steps:
        actions += [random.uniform(-2, 2, size).clip(-1, 1)] * random.integers(1, 9)
    return np.array(actions[:steps])[:, None]


def drive(engine: Engine, scene: Scene, actions: np.ndarray) -> Iterator[None]:
    """Load an engine and play `actions` from within the joints' limits. Yields after each `Engine.advance`."""
    motors = scene.motors
    engine.load(lambda client: None)
    engine.restart(0)
    joints = scene.robot.joints
    engine.set_joints(0, {name: float(np.clip(angle, *joints[name].stops)) for name, angle in motors.start.items()})
    engine.stand(0)
    for action in actions:
        targets = motors.targets(action)
        for _ in range(motors.updates):
            command = motors.command(targets, engine.joint_states, None)
            for _ in range(scene.steps_per_update // scene.steps_per_advance):
                engine.advance(*command)
                yield
        engine.end_step()


def run_trial(
    engine_name: str, scene: Scene, max_solver_error: float, is_cautious: bool
) -> Generator[Finding, None, None]:
    """Drive the robot in free space, and yield each kind of problem when it first occurs.

    `max_solver_error` bounds the solver's mean error in speed. An engine stops a joint only once it is past its limit,
    so the overshoot is a random part of one physics step's travel. If `is_cautious`, a joint that hits a limit
    is judged by its longest travel in any physics step.
    """
    scene = dataclasses.replace(in_free_space(scene), is_trial=True)
    joints = list(scene.robot.movable.values())
    lower, upper = np.reshape([joint.stops for joint in joints], (-1, 2)).T
    tolerances = np.array([overshoot_tolerance(joint) for joint in joints])
    swings = np.array([_swings_mass(scene.robot, joint) for joint in joints], bool)
    max_speed = _MAX_TURN / scene.timestep
    error_budget = max_solver_error * _STEPS * scene.substeps * scene.refinement
    has_hit_limit = np.zeros(len(joints), bool)
    top_speeds = np.zeros(len(joints))
    is_accurate = True
    with closing(make_engine(engine_name, scene)) as engine:
        try:
            for step, _ in enumerate(drive(engine, scene, trial_actions(len(scene.motors.scale), _STEPS))):
                error_budget -= engine.solver_error()
                if error_budget < 0:
                    error_budget = math.inf
                    message = f"PyBullet's solver does not converge in {scene.solver_iterations} iterations"
                    yield Finding("solver", message)
                (angles,), (speeds,) = engine.movable_states()
                swing_speeds = np.where(swings, np.abs(speeds), 0)
                overshoots = np.maximum(lower - angles, angles - upper)
                if is_cautious:
                    has_hit_limit |= overshoots > 0
                    top_speeds = np.maximum(top_speeds, np.abs(speeds))
                    overshoots = np.maximum(overshoots, has_hit_limit * _TRAVEL_WEIGHT * top_speeds * scene.timestep)
                is_launched = (
                    step * scene.timestep < _LAUNCH_SECONDS and swing_speeds.max(initial=0) > _MAX_LAUNCH_SPEED
                )
                if not is_launched and (swing_speeds <= max_speed).all() and (overshoots <= tolerances).all():
                    continue
                fastest = swing_speeds.argmax()
                too_fast = f"joint {joints[fastest].name!r} reaches {swing_speeds[fastest]:.3g} rad/s"
                if is_launched:
                    yield Finding("strength", too_fast)
                    return
                if is_accurate:
                    is_accurate = False
                    worst = (overshoots / tolerances).argmax()
                    too_far = passing(joints[worst], overshoots[worst])
                    yield Finding("timestep", too_fast if swing_speeds[fastest] > max_speed else too_far)
        except TrainingError:
            yield Finding("strength", "the simulation diverges")


def overshoot_tolerance(joint: Joint) -> float:
    """Return how far a joint may pass its limits."""
    span = joint.limits[1] - joint.limits[0]
    if joint.kind == "hinge":
        return _MAX_OVERSHOOT * float(np.clip(span / math.tau, 1, _MAX_TURNS))
    return float(np.clip(0.02 * span, *_MAX_SLIDE_OVERSHOOT))


def passing(joint: Joint, overshoot: float) -> str:
    return f"joint {joint.name!r} passes its limit by {overshoot:.2g} {unit(joint)}"


def unit(joint: Joint) -> str:
    return "rad" if joint.kind == "hinge" else "m"


def _swings_mass(robot: Description, joint: Joint) -> bool:
    """Return whether a joint is a hinge that swings a limb, and does not just spin a balanced wheel."""
    if joint.kind != "hinge":
        return False
    parts = list(robot.below(joint.child))
    if len(parts) > len(list(robot.below(joint.child, only_welded=True))):
        return True
    moment = sum(link.mass * (transform @ link.centre)[:3, 3] for link, transform in parts)
    return bool(np.linalg.norm(np.cross(joint.axis, moment)) > 1e-3 * sum(link.mass for link, _ in parts))
