"""Choosing the physics step and PyBullet's solver with which a robot passes its trial."""

import dataclasses
from contextlib import closing
from typing import Any, NamedTuple

from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.trial import Finding, run_trial

_MAX_REFINEMENT = 32
# What PyBullet tries after its default. Iterating comes first, since it models contacts better.
_SOLVERS: list[dict[str, Any]] = [
    {"solver_iterations": 200},
    {"solver_iterations": 5000, "prefers_direct_solver": True},
]


class Outcome(NamedTuple):
    """A scene, and what still goes wrong in it."""

    scene: Scene
    findings: list[Finding]


def converge(engine_name: str, scene: Scene, may_refine: bool, may_change_solver: bool) -> Outcome:
    """Repeat the trial with a better solver or half the timestep, until it passes or nothing is left to try."""
    if engine_name == "mujoco" and scene.robot.spec is not None:  # an MJCF file chooses its own timestep and solver
        return Outcome(scene, [])
    solvers = list(_SOLVERS) if may_change_solver else []
    while True:
        findings = []
        changes: dict[str, Any] = {}
        with closing(run_trial(engine_name, scene)) as trial:
            for finding in trial:
                if finding.cause == "solver" and solvers:
                    changes = solvers.pop(0)
                elif finding.cause != "solver" and may_refine and scene.refinement < _MAX_REFINEMENT:
                    changes = {"refinement": 2 * scene.refinement}
                else:
                    findings.append(finding)
                if changes or (findings and may_refine and may_change_solver):
                    break
        if not changes:
            return Outcome(scene, findings)
        scene = dataclasses.replace(scene, **changes)


def explain(scene: Scene, finding: Finding) -> str:
    """Return a message that gives a finding's cause and remedy."""
    motors = scene.motors
    opening = f"In a trial of {scene.robot.path.name} with random actions, {finding.message}."
    if finding.cause == "solver":
        return f"{opening} Use the engine mujoco, or set solver_iterations higher."
    if scene.refinement < _MAX_REFINEMENT and finding.cause == "timestep":
        return f"{opening} Give it more substeps, or set the strength in the class and leave substeps unset."
    if motors.control == "actuators":
        return f"{opening} Use the engine mujoco, or lower its actuators' gains."
    return (
        f"{opening} Its motors, with a strength of up to {motors.strength.max():g}, are too strong for its links. "
        "Set strength, or the file's effort and velocity, to those of the real motors."
    )
