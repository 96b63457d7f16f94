"""Choosing the physics step and PyBullet's solver iterations with which a robot passes its trial."""

import dataclasses
from contextlib import closing
from typing import NamedTuple

from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.trial import Finding, run_trial

_MAX_REFINEMENT = 64
_MAX_CAUTIOUS_REFINEMENT = 4  # the finest that is chosen only for a safety margin at the joints' limits
_MORE_ITERATIONS = (200, 1000, 5000, 25000)
# The mean error in speed that the solver may leave, in rad/s or m/s: if we choose its iterations, and if the task does.
_CONVERGED_ERROR = 0.002
_TOLERABLE_ERROR = 0.25


class Outcome(NamedTuple):
    """A scene, and what still goes wrong in it."""

    scene: Scene
    findings: list[Finding]


def converge(engine_name: str, scene: Scene, may_refine: bool, may_iterate_more: bool) -> Outcome:
    """Repeat the trial with more iterations or half the timestep, until it passes or nothing is left to try."""
    if engine_name == "mujoco" and scene.robot.spec is not None:  # an MJCF file chooses its own timestep and solver
        return Outcome(scene, [])
    max_solver_error = _CONVERGED_ERROR if may_iterate_more else _TOLERABLE_ERROR
    while True:
        findings = []
        is_cautious = may_refine and scene.refinement < _MAX_CAUTIOUS_REFINEMENT
        with closing(run_trial(engine_name, scene, max_solver_error, is_cautious)) as trial:
            for finding in trial:
                if finding.cause == "solver" and may_iterate_more and scene.solver_iterations < _MORE_ITERATIONS[-1]:
                    iterations = next(count for count in _MORE_ITERATIONS if count > scene.solver_iterations)
                    scene = dataclasses.replace(scene, solver_iterations=iterations)
                    break
                if finding.cause != "solver" and may_refine and scene.refinement < _MAX_REFINEMENT:
                    scene = dataclasses.replace(scene, refinement=2 * scene.refinement)
                    break
                findings.append(finding)
                if may_refine and may_iterate_more:  # the robot is refused, so the rest of the trial is of no use
                    return Outcome(scene, findings)
            else:
                return Outcome(scene, findings)


def explain(scene: Scene, finding: Finding) -> str:
    """Return a message that gives a finding's cause and remedy."""
    motors = scene.motors
    opening = f"In a trial of {scene.robot.path.name} with random actions, {finding.message}."
    if finding.cause == "solver":
        return f"{opening} Use the engine mujoco, or set solver_iterations higher."
    if scene.refinement < _MAX_REFINEMENT and finding.cause == "timestep":
        return f"{opening} Give it more substeps, or leave substeps unset and set the strength in the class."
    if motors.control == "actuators":
        return f"{opening} Use the engine mujoco, or lower its actuators' gains."
    return (
        f"{opening} Its motors, with a strength of up to {motors.strength.max():g}, are too strong for its links. "
        "Set strength in the class, or the file's effort and velocity, to those of the real motors."
    )
