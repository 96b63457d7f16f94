"""From a task's settings to its scene and the choice of its engine."""

import importlib.util
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from curvrl.envs.robots.convergence import converge, explain
from curvrl.envs.robots.engines.base import DEFAULT_SOLVER_ITERATIONS, Scene
from curvrl.envs.robots.engines.bullet_body import describe_mjcf
from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.paths import find_model
from curvrl.envs.robots.files.reading import read_robot
from curvrl.envs.robots.motors import Control, Motors
from curvrl.errors import UserError, require, require_choice

_DEFAULT_STEP_SECONDS = 1 / 60
_DEFAULT_SUBSTEPS = 4
_NOTABLE_COST = 100  # in multiples of the solver iterations of a step that needs no refinement
_PROBLEMS_SHOWN = 3  # how many of a file's problems a message quotes


def make_scene(task: Any, builds: bool) -> tuple[str, Scene]:
    """Validate a task's settings, and return its engine's name and its scene.

    `builds` says whether the task adds bodies of its own, which requires PyBullet.
    """
    require_choice("engine", task.engine or "pybullet", ("pybullet", "mujoco"))
    require(task.reader in (None, "pybullet"), f'reader must be None or "pybullet", not {task.reader!r}.')
    if task.reader:
        require(
            task.engine != "mujoco", f"{type(task).__name__} is defined by PyBullet's reader, so MuJoCo cannot run it."
        )
        require(not task.fixed_base, "fixed_base is for URDF files. An MJCF file fixes a body by giving it no joint.")
        robot = describe_mjcf(find_model(task.model))
    else:
        robot = read_robot(task.model, task.fixed_base, task.xacro_args)
    require(not robot.faults, summary(robot, robot.faults))
    engine = task.engine or ("pybullet" if robot.spec is None or builds else "mujoco")
    require(
        not (builds and engine == "mujoco"),
        f"{type(task).__name__}.build calls PyBullet, so MuJoCo cannot run it. For a floor in both, set floor = True.",
    )
    seconds, substeps = timing(robot, task.step_seconds, task.substeps)
    has_gains = task.stiffness is not None and task.damping is not None
    require(task.control or not has_gains, 'stiffness and damping are for control = "pd". Say which control you mean.')
    control = Control(*(getattr(task, name) for name in Control._fields))
    motors = Motors(robot, control, seconds, substeps, engine == "mujoco")
    require(motors.scale.size, f"No joint of {robot.path.name} is driven.")
    require(builds or isinstance(task.floor, bool | None), f"floor must be True or False, not {task.floor!r}.")
    floor = task.floor is True
    require(
        not floor or robot.can_touch_floor,
        f"No floor can hold {robot.path.name}, since its flags disable contacts or no geom has a contype. "
        "Enable its contacts, or leave floor unset.",
    )
    iterations = DEFAULT_SOLVER_ITERATIONS if task.solver_iterations is None else task.solver_iterations
    require(isinstance(iterations, int | np.integer) and iterations >= 1, "solver_iterations must be 1, 2 or more.")
    scene = Scene(
        robot,
        motors,
        task.count,
        seconds,
        substeps,
        floor,
        window=task.render_mode == "human",
        solver_iterations=iterations,
        load_flags=task.load_flags,
        varies_friction=isinstance(task.randomise, Mapping) and "friction" in task.randomise,
    )
    return (engine, scene) if task.reader else _converged(task, engine, scene, builds)


def _converged(task: Any, engine: str, scene: Scene, builds: bool) -> tuple[str, Scene]:
    """Return the engine and the scene with which the robot passes its trial.

    MuJoCo is the default for a robot that passes only there. A task's own `substeps` or `solver_iterations` are kept,
    and if the trial then fails, that is only a warning.
    """
    may_refine = task.substeps is None
    may_iterate_more = task.solver_iterations is None
    converged, findings = converge(engine, scene, may_refine, may_iterate_more)
    if findings and may_refine and may_iterate_more:
        may_switch = task.engine is None and not builds and findings[0].cause != "strength"
        if may_switch and importlib.util.find_spec("mujoco"):
            in_mujoco = converge("mujoco", scene, may_refine, may_iterate_more)
            if not in_mujoco.findings:
                return "mujoco", in_mujoco.scene
        raise UserError(explain(converged, findings[0]))
    for finding in findings:
        warnings.warn(explain(converged, finding), stacklevel=4)
    cost = converged.refinement * converged.solver_iterations / scene.solver_iterations
    if engine == "pybullet" and task.engine is None and not builds and cost > _NOTABLE_COST:
        steps = converged.substeps * converged.refinement
        warnings.warn(
            f"PyBullet needs {steps} physics steps of {converged.solver_iterations} "
            f'solver iterations for each action of {scene.robot.path.name}. engine = "mujoco" is much faster.',
            stacklevel=4,
        )
    return engine, converged


def timing(robot: Description, seconds: Any, substeps: Any) -> tuple[float, int]:
    """Return the length of a step in seconds and its number of substeps.

    What the task leaves unset follows from an MJCF file's timestep, which a substep then does not exceed.
    """
    require(
        seconds is None or (isinstance(seconds, float | int | np.number) and 0 < seconds < math.inf),
        "step_seconds must be above 0.",
    )
    require(
        substeps is None or (isinstance(substeps, int | np.integer) and substeps >= 1), "substeps must be 1, 2 or more."
    )
    if robot.timestep is None:
        return float(seconds or _DEFAULT_STEP_SECONDS), int(substeps or _DEFAULT_SUBSTEPS)
    if seconds is None:
        substeps = int(substeps or max(round(_DEFAULT_STEP_SECONDS / robot.timestep), 1))
        return substeps * robot.timestep, substeps
    return float(seconds), int(substeps or math.ceil(seconds / robot.timestep - 1e-9))


def summary(robot: Description, problems: list[str]) -> str:
    """Join the first few of a file's problems into one message."""
    more = f" `curvrl inspect` lists {len(problems) - _PROBLEMS_SHOWN} more." if len(problems) > _PROBLEMS_SHOWN else ""
    return f"{robot.path.name}: {' '.join(problems[:_PROBLEMS_SHOWN])}{more}"
