"""A task's settings, and what happens when one changes after its robots are built."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from curvrl.envs.robots.convergence import converge, explain
from curvrl.envs.robots.domain_randomization import DomainRandomizer
from curvrl.envs.robots.engines.base import Scene
from curvrl.errors import UserError, require

# Only the changeable settings may be assigned once the robots are built.
_BUILT_IN = {"model", "engine", "reader", "joints", "control", "fixed_base", "floor", "step_seconds", "substeps"}
_BUILT_IN |= {"solver_iterations", "load_flags", "xacro_args"}
_PD_SETTINGS = {"stiffness", "damping", "rest_pose"}
_CHANGEABLE = {"strength", "reach", "randomise", "pushes"}
_SETTINGS = _BUILT_IN | _PD_SETTINGS | _CHANGEABLE


class _ReadOnlyDict(dict[str, Any]):
    """A read-only dict. Unlike a mapping proxy, it can be pickled and so sent from a worker."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise UserError("A robot's setting cannot be changed in place. Assign a new dict to it.")

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Settings:
    """The settings of `RobotWorlds`, as a mixin. That class's docstring describes them."""

    model: str | Path
    xacro_args: Mapping[str, Any] | None = None
    engine: Literal["pybullet", "mujoco"] | None = None
    reader: Literal["pybullet"] | None = None
    fixed_base = False
    floor: Any = False
    joints: Sequence[str] | None = None
    control: Literal["torque", "velocity", "position", "pd", "actuators"] | None = None
    strength: Any = None
    stiffness: Any = None
    damping: Any = None
    rest_pose: Any = None
    reach: Any = 0.25
    randomise: Any = None
    pushes: Any = None
    step_seconds: Any = None
    substeps: Any = None
    solver_iterations: int | None = None
    load_flags = 0

    metadata: dict[str, Any]
    _scene: Scene
    _randomizer: DomainRandomizer
    _is_built = _is_starting = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Once the robots are built, apply a changed setting or raise an error, so that no change is ignored."""
        if name not in _SETTINGS or not self._is_built or not self._is_setting(name, value):
            return object.__setattr__(self, name, value)
        previous = getattr(self, name)
        if name not in _CHANGEABLE:
            is_same = np.ndim(previous) == np.ndim(value) == 0 and previous == value
            require(is_same, f"{name} is built into the robots. Set it in the class, or before super().__init__.")
            return None
        require(not self._is_starting, f"The worlds share {name}, so start cannot set it for one. Use randomise.")
        vars(self)[name] = value
        try:
            self._apply_setting(name)
        except UserError:
            vars(self)[name] = previous
            raise
        return self._freeze_setting(name)

    def _guard_settings(self) -> None:
        """Apply the initial randomisation settings, and start to check assignments to all settings."""
        require(not isinstance(getattr(self, "randomize", None), Mapping), "The setting is spelt randomise.")
        self._is_built = True
        self._tried_motors = self._scene.motors
        for name in ("randomise", "pushes"):
            self._apply_setting(name)
        for name in ("joints", "xacro_args", *_CHANGEABLE, *_PD_SETTINGS):
            self._freeze_setting(name)

    def _is_setting(self, name: str, value: Any) -> bool:
        """Return whether `value` is meant as the setting `name`.

        A task may reuse the name of a setting that it does not need, such as `floor` for the id of a floor that it
        built.
        """
        if name in _PD_SETTINGS or name == "reach":
            return self._scene.motors.control == "pd" or (name == "rest_pose" and isinstance(value, Mapping | str))
        if name in ("model", "engine", "reader", "control"):
            return isinstance(value, str | Path)
        if name == "joints":
            return isinstance(value, Sequence) and any(isinstance(item, str) for item in value)
        return isinstance(value, bool) if name == "floor" else not callable(value)

    def _freeze_setting(self, name: str) -> None:
        """Replace a mutable setting by a read-only copy, since a change in place would go unnoticed."""
        value = getattr(self, name)
        if not self._is_setting(name, value):
            return
        if isinstance(value, np.ndarray):
            vars(self)[name] = value = value.copy()
            value.flags.writeable = False
        elif isinstance(value, list | dict):
            vars(self)[name] = tuple(value) if isinstance(value, list) else _ReadOnlyDict(value)

    def _apply_setting(self, name: str) -> None:
        """Pass a changeable setting on to the randomizer or the motors."""
        scene = self._scene
        value = getattr(self, name)
        if name == "randomise":
            self._randomizer.set_ranges({} if value is None or callable(value) else value)
        elif name == "pushes":
            require(not value or scene.robot.is_free, "Only a robot with a free base can be pushed.")
            self._randomizer.set_pushes(value)
        else:
            motors = scene.motors.changed(**{name: value})
            scene = dataclasses.replace(scene, motors=motors)
            self._try_stronger_motors(scene)
            self._scene = scene
            self.metadata["curvrl_robot"] = motors.describe()

    def _try_stronger_motors(self, scene: Scene) -> None:
        """Repeat the trial if the motors are stronger than those tried so far. The timestep is built in by now."""
        motors = scene.motors
        tried = self._tried_motors
        if self.reader or ((motors.strength <= tried.strength).all() and (motors.scale <= tried.scale).all()):
            return
        findings = converge(str(self.engine), scene, may_refine=False, may_iterate_more=False).findings
        for finding in findings:
            require(finding.cause != "strength", explain(scene, finding))
            warnings.warn(explain(scene, finding), stacklevel=4)
        self._tried_motors = motors
