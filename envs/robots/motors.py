"""From actions to what each joint's motor does, within the file's limits, alike in both engines."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from curvrl.envs.robots.files.description import Description, Joint
from curvrl.envs.robots.steadying import mobility, steadying_inertia
from curvrl.errors import UserError, require, require_choice, unknown_name

CONTROLS = ("torque", "velocity", "position", "pd", "actuators")
_FAST, _STRONG = 1e3, 1e6  # stand for no limit, where an engine needs a number
_POSITION_GAIN = 0.1  # the share of its error that a position servo makes up in a substep
_TARGETS = {
    "torque": "a torque",
    "velocity": "a speed",
    "position": "a position",
    "pd": "a position, cut to the limits; the torque is stiffness * (target - position) - damping * speed",
    "actuators": "the control of an actuator",
}


class Control(NamedTuple):
    """A task's settings for its motors, as `RobotWorlds` describes them."""

    control: str | None = None
    joints: Sequence[str] | None = None
    strength: Any = None
    stiffness: Any = None
    damping: Any = None
    rest_pose: Any = None
    reach: Any = None


def driven_joints(robot: Description, names: Sequence[str] | None) -> list[Joint]:
    movable = robot.movable
    if names is None:
        names = [name for own in robot.actuators for name in own.joints]
        if not robot.actuators or not all(own.joints for own in robot.actuators):
            names += movable
        return [movable[name] for name in dict.fromkeys(movable[own].leader or own for own in names)]
    require(not isinstance(names, str) and len(set(names)) == len(names), "joints must be a list of different names.")
    for name in names:
        require_choice(f"joint of {robot.path.name}", name, movable)
        require(movable[name].leader is None, f"Joint {name!r} mimics {movable[name].leader!r}: take it out of joints.")
    return [movable[name] for name in names]


def per_joint(setting: str, value: Any, names: Sequence[str], default: Any) -> np.ndarray:
    """From one number, a number for each joint, or a dict whose keys are names or patterns, of which the last wins."""
    result = np.ones(len(names)) * default
    try:
        if isinstance(value, Mapping):
            for key, own in value.items():
                if not (matches := [key] if key in names else fnmatch.filter(names, key)):
                    raise unknown_name(f"driven joint in {setting}", key, names)
                result[[names.index(name) for name in matches]] = own
        elif value is not None:
            result[:] = value
    except (TypeError, ValueError) as error:
        shapes = f"{setting} must be one number, or {len(names)}: one a joint, in a list or by name."
        raise error if isinstance(error, UserError) else UserError(shapes) from None
    return result


class Motors:
    """A target is `offset + scale * action`. A motor is a torque, or a speed with the most torque that may reach it.

    Attributes:
        start: the position of every joint that moves, at the start.
        updates: how many times in a step the motors are set.
        leads: other joints mimic these.
        is_native: MuJoCo runs the file's actuators itself.
        is_limited: motors are given speeds.
    """

    def __init__(self, robot: Description, settings: Control, seconds: float, substeps: int, in_mujoco: bool) -> None:
        has_own = robot.actuators and settings.strength is None
        self.control = control = settings.control or ("actuators" if has_own else "torque")
        require_choice("control", control, CONTROLS)
        self._robot, self._seconds, self._settings = robot, seconds, settings._replace(control=control)
        self._substeps = substeps
        self._in_mujoco = in_mujoco
        self.joints = driven_joints(robot, settings.joints)
        self.names = names = [joint.name for joint in self.joints]
        self.limits = np.reshape([joint.limits for joint in self.joints], (-1, 2))
        self._torques = np.reshape([joint.torques for joint in self.joints], (-1, 2)).T
        self._speeds = np.array([joint.speed for joint in self.joints])
        self.stiffness, self.damping = np.zeros((2, len(names)))
        self.leads = bool(robot.followers)
        self.is_native = control == "actuators" and in_mujoco
        self._rest(settings.rest_pose)
        if control == "actuators":
            self._use_actuators(settings)
        else:
            self._use_motors(settings)
        self.is_servo = control in ("velocity", "position")
        self.is_limited = self.is_servo or bool(np.isfinite(self._speeds).any())
        self._has_gains = bool(self.stiffness.any() or self.damping.any())
        self.updates = substeps if self._has_gains and not self.is_native else 1
        self._gain = (1 - (1 - _POSITION_GAIN) ** substeps) / seconds
        self._rate = self.updates / seconds
        self._lower, self._upper = self.limits.T.copy()
        self._top = np.minimum(self._speeds, _FAST)
        self._bounds, self._bottom = self.limits.T[:, None].copy(), -self._top
        self._most = np.minimum(np.abs(self._torques).max(axis=0), _STRONG)
        is_within = control == "torque" and (self.scale <= np.minimum(-self._torques[0], self._torques[1])).all()
        self._is_plain = is_within and not self.is_limited  # a target needs no more work

    def changed(self, **settings: Any) -> "Motors":
        return Motors(self._robot, self._settings._replace(**settings), self._seconds, self._substeps, self._in_mujoco)

    def targets(self, actions: np.ndarray) -> np.ndarray:
        targets = self.scale * np.minimum(np.maximum(actions, -1), 1)
        if self.control in ("torque", "velocity"):
            return targets
        targets += self.offset
        return np.minimum(np.maximum(targets, self._lower), self._upper) if self.control == "pd" else targets

    def idle(self, angles: np.ndarray) -> np.ndarray:
        """The targets of a robot that has had no action yet: servos stay where they are."""
        if self.control == "position":
            return angles
        targets = self.targets(np.zeros(len(self.scale)))
        for index, own in enumerate(self.actuators if self.control == "actuators" else ()):
            gain, bias, stiffness, _ = own.law or (1, 0, 0, 0)
            held = stiffness * angles[self.names.index(own.joints[0])] if stiffness else 0
            targets[index] = np.clip((held - bias) / gain, *own.span)
        return targets

    def command(self, targets: np.ndarray, read: Any, factors: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Torques, and perhaps speeds. `read()` gives angles and speeds; `factors` scale each world's torques."""
        if self._is_plain or self.is_native:
            return targets if factors is None or self.is_native else factors * targets, None
        angles, speeds = read()
        if self.is_servo:
            wanted = targets if self.control == "velocity" else self._gain * (targets - angles)
            return self._most if factors is None else factors * self._most, self._reachable(wanted, angles)
        torques = targets
        if self.control == "pd":
            torques = self.stiffness * (targets - angles) - self.damping * speeds
        elif self.control == "actuators":
            torques = self._by_control * targets + self._bias - self.stiffness * angles - self.damping * speeds
        torques = np.minimum(np.maximum(torques, self._torques[0]), self._torques[1])
        torques = torques if factors is None else factors * torques
        if not self.is_limited:
            return torques, None
        # A motor gives its torque until the joint is at its top speed, and brakes a joint that its load drives faster.
        too_fast = np.abs(speeds) > 1.01 * self._speeds
        if too_fast.any():
            brakes = np.copysign(self._most if factors is None else factors * self._most, speeds)
            torques = np.where(too_fast, brakes, torques)
        return np.abs(torques), self._reachable(np.copysign(_FAST, torques), angles)

    def steadying(self, damping_seconds: float) -> np.ndarray:
        """The inertia to add to each joint that moves, in an engine that holds the file's damping for that long."""
        movable = self._robot.movable
        interval = self._seconds / self.updates
        own = np.array([joint.damping for joint in movable.values()])
        gains = np.zeros(len(movable))
        for index, place in enumerate(map(list(movable).index, self.names)):
            if self.is_servo and 4 * own[place] * self._fastest(index) < self._most[index]:
                own[place] = 0  # the servo makes up for it
            gains[place] = interval * (self.damping[index] + interval * self.stiffness[index] / 2)
        if not (damping_seconds * own + gains).any():
            return gains
        return steadying_inertia(damping_seconds * own, gains.clip(0), mobility(self._robot, self.start))

    def describe(self) -> dict[str, Any]:
        """All that turns an action into commands for the real motors, as JSON can hold it."""
        arrays = {"limits": self.limits, "torque_limits": self._torques.T, "speed_limits": self._speeds}
        arrays |= {"rest_pose": self.rest_pose, "offset": self.offset, "scale": self.scale}
        if self.control == "pd":
            arrays |= {"stiffness": self.stiffness, "damping": self.damping, "reach": self.scale}
        if self.control != "actuators":
            arrays["strength"] = self.scale if self.control in ("torque", "velocity") else self._most
        described: dict[str, Any] = {"joints": self.names, "control": self.control, "step_seconds": self._seconds}
        described["target"] = f"offset + scale * clip(action, -1, 1) is {_TARGETS[self.control]}"
        described |= {name: np.where(np.isfinite(own), own, None).tolist() for name, own in arrays.items()}  # type: ignore[call-overload]
        if self.control == "actuators":
            terms = ("gain", "bias", "stiffness", "damping")
            described["actuators"] = [
                {"name": own.name, "joints": own.joints, **dict(zip(terms, own.law or (), strict=False))}
                for own in self.actuators
            ]
        if followers := self._robot.followers:
            described["mimics"] = {
                own.name: {"joint": own.leader, "multiplier": own.multiplier, "offset": own.offset} for own in followers
            }
        return described

    def _fastest(self, index: int) -> float:
        return min(self._top[index], self.scale[index] * (1 if self.control == "velocity" else 2 * self._gain))

    def _reachable(self, speeds: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """An engine's joint limits give way to a motor that insists on a speed, so motors brake before them."""
        slowest, fastest = self._rate * (self._bounds - angles)
        speeds = np.minimum(np.maximum(speeds, slowest), fastest)
        return np.minimum(np.maximum(speeds, self._bottom), self._top)

    def _rest(self, pose: Any) -> None:
        robot = self._robot
        start = {name: joint.start for name, joint in robot.movable.items()}
        if isinstance(pose, str):
            require_choice(f"keyframe of {robot.path.name}", pose, robot.poses)
            start |= robot.poses[pose]
        if pose is not None or self.control == "pd":
            start = {name: float(np.clip(own, *robot.joints[name].limits)) for name, own in start.items()}
        if pose is not None and not isinstance(pose, str):
            given = per_joint("rest_pose", pose, self.names, [start[name] for name in self.names])
            for name, angle, (low, high) in zip(self.names, given.tolist(), self.limits, strict=True):
                problem = f"rest_pose puts joint {name!r} at {angle:g}, beyond its limits of {low:g} to {high:g}."
                require(math.isfinite(angle) and low - 1e-3 <= angle <= high + 1e-3, problem)
                start[name] = float(np.clip(angle, low, high))
        self.start = robot.with_followers(start)
        self.rest_pose = np.array([self.start[name] for name in self.names])

    def _use_motors(self, settings: Control) -> None:
        control = self.control
        names = self.names
        self._require(
            self.limits[:, 0] < self.limits[:, 1],
            "equal limits, so it cannot move. Mend them, or leave it out of joints",
        )
        most = np.abs(self._torques).max(axis=0)
        strength = per_joint("strength", settings.strength, names, self._speeds if control == "velocity" else most)
        require((strength > 0).all(), f"strength must be above 0, not {settings.strength}.")
        self._require(np.isfinite(strength), f"no {'speed' if control == 'velocity' else 'torque'} limit: set strength")
        self.offset = np.zeros(len(names))
        self.scale = strength
        if control == "velocity":
            self._require(np.isfinite(most), "no torque limit, which velocity control needs")
        elif control != "torque":
            self._torques = np.array([np.maximum(self._torques[0], -strength), np.minimum(self._torques[1], strength)])
        if control == "position":
            self._require(np.isfinite(self.limits).all(axis=1), "no limits, which position control spans")
            self.offset, self.scale = self.limits.mean(axis=1), np.ptp(self.limits, axis=1) / 2
        if control == "pd":
            self.stiffness, self.damping, self.scale = (
                per_joint(own, getattr(settings, own), names, np.nan) for own in ("stiffness", "damping", "reach")
            )
            for name, values in (("stiffness", self.stiffness), ("damping", self.damping), ("reach", self.scale)):
                self._require(np.isfinite(values) & (values >= 0), f"no {name} of 0 or more, which PD control needs")
            self.offset = self.rest_pose

    def _use_actuators(self, settings: Control) -> None:
        robot = self._robot
        file = self._robot.path.name
        require(settings.strength is None, f"The actuators of {file} have their own strength.")
        self.actuators = robot.actuators
        if settings.joints is not None:
            moving = [[own for own in robot.actuators if name in own.joints] for name in self.names]
            self._require(np.array([bool(own) for own in moving]), "no actuator: set strength")
            self.actuators = list({own.name: own for some in moving for own in some}.values())
        require(self.actuators, f"{file} has no actuators, so control must be another kind.")
        for own in self.actuators:
            require(
                np.isfinite(own.span).all(), f"Actuator {own.name!r} of {file} needs a ctrlrange for actions to span."
            )
        spans = np.array([own.span for own in self.actuators])
        self.offset = spans.mean(axis=1)
        self.scale = np.ptp(spans, axis=1) / 2
        if not self.is_native:
            for index, own in enumerate(self.actuators):
                is_plain = own.law is not None and own.joints == self.names[index : index + 1]
                require(is_plain, f"PyBullet lacks the kind of actuator that {own.name!r} is: use the engine mujoco.")
            self._by_control, self._bias, self.stiffness, self.damping = np.array([own.law for own in self.actuators]).T

    def _require(self, holds: np.ndarray, lack: str) -> None:
        if not holds.all():
            more = f", like {(~holds).sum() - 1} more," if (~holds).sum() > 1 else ""
            raise UserError(f"Joint {self.names[holds.argmin()]!r} of {self._robot.path.name}{more} has {lack}.")
