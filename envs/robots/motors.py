"""Converting actions to motor commands that respect the file's limits and act the same in both engines."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from curvrl.envs.robots.files.description import Description, Joint, Keyframe
from curvrl.envs.robots.steadying import mobility, steadying_inertia
from curvrl.errors import UserError, require, require_choice, unknown_name

CONTROLS = ("torque", "velocity", "position", "pd", "actuators")
# These stand for no limit, where an engine needs a finite number.
_MAX_SPEED = 1e3
_MAX_TORQUE = 1e6
_POSITION_GAIN = 0.1  # the fraction of its error that a position servo corrects in a substep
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
    """Return the named joints, or by default the actuated ones (all movable ones if the file does not say).

    In the default, a mimic joint is replaced by its leader.
    """
    movable = robot.movable
    if names is None:
        names = [name for actuator in robot.actuators for name in actuator.joints]
        if not robot.actuators or not all(actuator.joints for actuator in robot.actuators):
            names += movable
        return [movable[name] for name in dict.fromkeys(movable[name].leader or name for name in names)]
    require(not isinstance(names, str) and len(set(names)) == len(names), "joints must be a list of different names.")
    for name in names:
        require_choice(f"joint of {robot.path.name}", name, movable)
        require(movable[name].leader is None, f"Joint {name!r} mimics {movable[name].leader!r}: take it out of joints.")
    return [movable[name] for name in names]


def per_joint(setting: str, value: Any, names: Sequence[str], default: Any) -> np.ndarray:
    """Expand a setting to an array of shape (joints,).

    `value` is one number, a number for each joint, or a dict whose keys are names or glob patterns. The last matching
    key wins.
    """
    result = np.ones(len(names)) * default
    try:
        if isinstance(value, Mapping):
            for key, number in value.items():
                if not (matches := [key] if key in names else fnmatch.filter(names, key)):
                    raise unknown_name(f"driven joint in {setting}", key, names)
                result[[names.index(name) for name in matches]] = number
        elif value is not None:
            result[:] = value
    except (TypeError, ValueError) as error:
        message = f"{setting} must be one number, or {len(names)}: one a joint, in a list or by name."
        raise error if isinstance(error, UserError) else UserError(message) from None
    return result


class Motors:
    """Converts actions to motor commands.

    An action first becomes a target, `offset + scale * action`, whose meaning depends on `control`. A target then
    becomes a command for the engine: either a torque, or a target speed with a torque limit.

    Attributes:
        start: the position of every joint that moves, at the start.
        keyframe: the MJCF keyframe that `rest_pose` names, or None.
        updates: how many times in a step the motors are set.
        leads: whether the robot has mimic joints.
        is_native: whether MuJoCo runs the file's actuators itself.
        is_limited: whether commands are target speeds with torque limits, as for servos and under a speed limit.
    """

    def __init__(self, robot: Description, settings: Control, seconds: float, substeps: int, in_mujoco: bool) -> None:
        has_actuators = robot.actuators and settings.strength is None
        self.control = control = settings.control or ("actuators" if has_actuators else "torque")
        require_choice("control", control, CONTROLS)
        self._robot = robot
        self._seconds = seconds
        self._settings = settings._replace(control=control)
        self._substeps = substeps
        self._in_mujoco = in_mujoco
        self.joints = driven_joints(robot, settings.joints)
        self.names = names = [joint.name for joint in self.joints]
        self.limits = np.reshape([joint.limits for joint in self.joints], (-1, 2))
        self._torque_limits = np.reshape([joint.torques for joint in self.joints], (-1, 2)).T
        self._speed_limits = np.array([joint.speed for joint in self.joints])
        self.stiffness, self.damping = np.zeros((2, len(names)))
        self.leads = bool(robot.followers)
        self.is_native = control == "actuators" and in_mujoco
        self._set_rest_pose(settings.rest_pose)
        if control == "actuators":
            self._use_actuators(settings)
        else:
            self._use_motors(settings)
        self.is_servo = control in ("velocity", "position")
        self.is_limited = self.is_servo or bool(np.isfinite(self._speed_limits).any())
        self._has_gains = bool(self.stiffness.any() or self.damping.any())
        self.updates = substeps if self._has_gains and not self.is_native else 1
        self._servo_gain = (1 - (1 - _POSITION_GAIN) ** substeps) / seconds
        self._update_rate = self.updates / seconds
        self._lower, self._upper = self.limits.T.copy()
        self._max_speeds = np.minimum(self._speed_limits, _MAX_SPEED)
        self._stops = np.reshape([joint.stops for joint in self.joints], (-1, 2)).T[:, None].copy()
        self._min_speeds = -self._max_speeds
        self._max_torques = np.minimum(np.abs(self._torque_limits).max(axis=0), _MAX_TORQUE)
        is_within_limits = (
            control == "torque" and (self.scale <= np.minimum(-self._torque_limits[0], self._torque_limits[1])).all()
        )
        self._targets_are_torques = is_within_limits and not self.is_limited

    def changed(self, **settings: Any) -> "Motors":
        """Return new motors with some settings replaced."""
        return Motors(self._robot, self._settings._replace(**settings), self._seconds, self._substeps, self._in_mujoco)

    @property
    def strength(self) -> np.ndarray:
        """The `strength` setting of each driven joint, with the file's limits as its default."""
        return self.scale if self.control in ("torque", "velocity") else self._max_torques

    def targets(self, actions: np.ndarray) -> np.ndarray:
        """Clip actions to [-1, 1], and map them to the motors' targets."""
        targets = self.scale * np.minimum(np.maximum(actions, -1), 1)
        if self.control in ("torque", "velocity"):
            return targets
        targets += self.offset
        return np.minimum(np.maximum(targets, self._lower), self._upper) if self.control == "pd" else targets

    def idle(self, angles: np.ndarray) -> np.ndarray:
        """Return the targets for one robot that has had no action yet: servos hold their current angles."""
        if self.control == "position":
            return angles
        if self.control == "actuators" and self.keyframe is not None and self.keyframe.controls.any():
            return self.keyframe.controls[self.control_indices]
        targets = self.targets(np.zeros(len(self.scale)))
        for index, actuator in enumerate(self.actuators if self.control == "actuators" else ()):
            gain, bias, stiffness, _ = actuator.law or (1, 0, 0, 0)
            holding_torque = stiffness * angles[self.names.index(actuator.joints[0])] if stiffness else 0
            targets[index] = np.clip((holding_torque - bias) / gain, *actuator.span)
        return targets

    def command(self, targets: np.ndarray, read: Any, factors: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the arguments of `Engine.advance`: torques and None, or torque limits and target speeds.

        `read()` returns the joints' angles and speeds. `factors`, of shape (envs, 1) or None, scales each environment's
        torques.
        """
        if self._targets_are_torques or self.is_native:
            if factors is None or self.is_native:
                return targets, None
            return factors * targets, None
        angles, speeds = read()
        if self.is_servo:
            target_speeds = targets if self.control == "velocity" else self._servo_gain * (targets - angles)
            torque_limits = self._max_torques if factors is None else factors * self._max_torques
            return torque_limits, self._clip_speeds(target_speeds, angles)
        torques = targets
        if self.control == "pd":
            torques = self.stiffness * (targets - angles) - self.damping * speeds
        elif self.control == "actuators":
            torques = self._control_gains * targets + self._bias - self.stiffness * angles - self.damping * speeds
        torques = np.minimum(np.maximum(torques, self._torque_limits[0]), self._torque_limits[1])
        torques = torques if factors is None else factors * torques
        if not self.is_limited:
            return torques, None
        # A motor gives its torque until the joint is at its top speed, and brakes a joint that its load drives faster.
        too_fast = np.abs(speeds) > 1.01 * self._speed_limits
        if too_fast.any():
            brakes = np.copysign(self._max_torques if factors is None else factors * self._max_torques, speeds)
            torques = np.where(too_fast, brakes, torques)
        return np.abs(torques), self._clip_speeds(np.copysign(_MAX_SPEED, torques), angles)

    def steadying(self, damping_seconds: float) -> np.ndarray:
        """Return the inertia to add to each movable joint, to keep its damping and gains stable.

        `damping_seconds` is how long the engine holds the torque of the file's damping constant: a physics step, or 0
        if its integrator keeps that damping stable.
        """
        movable = self._robot.movable
        interval = self._seconds / self.updates
        joint_damping = np.array([joint.damping for joint in movable.values()])
        gains = np.zeros(len(movable))
        for index, movable_index in enumerate(map(list(movable).index, self.names)):
            if (
                self.is_servo
                and 4 * joint_damping[movable_index] * self._top_servo_speed(index) < self._max_torques[index]
            ):
                joint_damping[movable_index] = 0  # the servo is strong enough to cancel this damping
            gains[movable_index] = interval * (self.damping[index] + interval * self.stiffness[index] / 2)
        if not (damping_seconds * joint_damping + gains).any():
            return gains
        steps = interval / (damping_seconds or interval)
        inverse_mass = mobility(self._robot, self.start)
        return steadying_inertia(damping_seconds * joint_damping, gains.clip(0), inverse_mass, steps)

    def describe(self) -> dict[str, Any]:
        """Return all that is needed to turn an action into commands for real motors, as JSON-compatible values."""
        arrays = {"limits": self.limits, "torque_limits": self._torque_limits.T, "speed_limits": self._speed_limits}
        arrays |= {"rest_pose": self.rest_pose, "offset": self.offset, "scale": self.scale}
        if self.control == "pd":
            arrays |= {"stiffness": self.stiffness, "damping": self.damping, "reach": self.scale}
        if self.control != "actuators":
            arrays["strength"] = self.strength
        description: dict[str, Any] = {"joints": self.names, "control": self.control, "step_seconds": self._seconds}
        description["target"] = f"offset + scale * clip(action, -1, 1) is {_TARGETS[self.control]}"
        description |= {name: np.where(np.isfinite(array), array, None).tolist() for name, array in arrays.items()}  # type: ignore[call-overload]
        if self.control == "actuators":
            terms = ("gain", "bias", "stiffness", "damping")
            description["actuators"] = [
                {"name": actuator.name, "joints": actuator.joints, **dict(zip(terms, actuator.law or (), strict=False))}
                for actuator in self.actuators
            ]
        if followers := self._robot.followers:
            description["mimics"] = {
                joint.name: {"joint": joint.leader, "multiplier": joint.multiplier, "offset": joint.offset}
                for joint in followers
            }
        return description

    def _top_servo_speed(self, index: int) -> float:
        """Return the highest speed that a joint's servo can ask for."""
        speed_per_scale = 1 if self.control == "velocity" else 2 * self._servo_gain
        return min(self._max_speeds[index], self.scale[index] * speed_per_scale)

    def _clip_speeds(self, speeds: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Clip target speeds to the speed limits, and so that no joint passes its position limits in one update.

        A motor with a target speed would otherwise overpower the engine's joint limits.
        """
        slowest, fastest = self._update_rate * (self._stops - angles)
        speeds = np.minimum(np.maximum(speeds, slowest), fastest)
        return np.minimum(np.maximum(speeds, self._min_speeds), self._max_speeds)

    def _set_rest_pose(self, pose: Any) -> None:
        """Set `start` and `rest_pose` from the `rest_pose` setting: None, a keyframe's name, or joint positions."""
        robot = self._robot
        start = {name: joint.start for name, joint in robot.movable.items()}
        self.keyframe: Keyframe | None = None
        if isinstance(pose, str):
            require_choice(f"keyframe of {robot.path.name}", pose, robot.keyframes)
            self.keyframe = robot.keyframes[pose]
            start = self.keyframe.angles
        elif pose is not None or self.control == "pd":
            defaults = [np.clip(joint.start, *joint.limits) for joint in self.joints]
            angles = per_joint("rest_pose", pose, self.names, defaults)
            for name, angle, (low, high) in zip(self.names, angles.tolist(), self.limits, strict=True):
                problem = f"rest_pose puts joint {name!r} at {angle:g}, beyond its limits of {low:g} to {high:g}."
                require(math.isfinite(angle) and low - 1e-3 <= angle <= high + 1e-3, problem)
                start[name] = float(np.clip(angle, low, high))
        self.start = start if self.keyframe else robot.with_followers(start)
        self.rest_pose = np.array([self.start[name] for name in self.names])

    def _use_motors(self, settings: Control) -> None:
        """Set the offset, scale, gains and torque limits for torque, velocity, position or PD control."""
        control = self.control
        names = self.names
        self._require(
            self.limits[:, 0] < self.limits[:, 1],
            "equal limits, so it cannot move. Mend them, or leave it out of joints",
        )
        max_torques = np.abs(self._torque_limits).max(axis=0)
        default_strength = self._speed_limits if control == "velocity" else max_torques
        strength = per_joint("strength", settings.strength, names, default_strength)
        require((strength > 0).all(), f"strength must be above 0, not {settings.strength}.")
        self._require(np.isfinite(strength), f"no {'speed' if control == 'velocity' else 'torque'} limit: set strength")
        self.offset = np.zeros(len(names))
        self.scale = strength
        if control in ("position", "pd"):
            self._torque_limits = np.array(
                [np.maximum(self._torque_limits[0], -strength), np.minimum(self._torque_limits[1], strength)]
            )
        if control == "position":
            self._require(
                np.isfinite(self.limits).all(axis=1), 'no limits, which position control spans: use control = "pd"'
            )
            self.offset = self.limits.mean(axis=1)
            self.scale = np.ptp(self.limits, axis=1) / 2
        if control == "pd":
            self.stiffness = per_joint("stiffness", settings.stiffness, names, np.nan)
            self.damping = per_joint("damping", settings.damping, names, np.nan)
            self.scale = per_joint("reach", settings.reach, names, np.nan)
            for name, values in (("stiffness", self.stiffness), ("damping", self.damping), ("reach", self.scale)):
                self._require(np.isfinite(values) & (values >= 0), f"no {name} of 0 or more, which PD control needs")
            self.offset = self.rest_pose

    def _use_actuators(self, settings: Control) -> None:
        """Set the offset and scale from an MJCF file's actuators, and their gains if PyBullet is to emulate them."""
        robot = self._robot
        file = self._robot.path.name
        require(settings.strength is None, f"The actuators of {file} have their own strength.")
        self.actuators = robot.actuators
        if settings.joints is not None:
            actuators_by_joint = [
                [actuator for actuator in robot.actuators if name in actuator.joints] for name in self.names
            ]
            self._require(np.array([bool(group) for group in actuators_by_joint]), "no actuator: set strength")
            self.actuators = list(
                {actuator.name: actuator for group in actuators_by_joint for actuator in group}.values()
            )
        require(self.actuators, f"{file} has no actuators, so control must be another kind.")
        for actuator in self.actuators:
            require(
                np.isfinite(actuator.span).all(),
                f"Actuator {actuator.name!r} of {file} needs a ctrlrange for actions to span.",
            )
        order = [actuator.name for actuator in robot.actuators]
        self.control_indices = np.array([order.index(actuator.name) for actuator in self.actuators])
        spans = np.array([actuator.span for actuator in self.actuators])
        self.offset = spans.mean(axis=1)
        self.scale = np.ptp(spans, axis=1) / 2
        if not self.is_native:
            for index, actuator in enumerate(self.actuators):
                require(
                    actuator.is_enabled,
                    f"{file} disables actuator {actuator.name!r}, by its group or the flag 'actuation', and PyBullet "
                    "cannot: use the engine mujoco.",
                )
                is_supported = actuator.law is not None and actuator.joints == self.names[index : index + 1]
                require(
                    is_supported,
                    f"PyBullet lacks the kind of actuator that {actuator.name!r} is: use the engine mujoco.",
                )
            laws = np.array([actuator.law for actuator in self.actuators])
            self._control_gains, self._bias, self.stiffness, self.damping = laws.T

    def _require(self, holds: np.ndarray, problem: str) -> None:
        """Raise a `UserError` that names the first joint for which `holds` is false, and its problem."""
        if not holds.all():
            more = f", like {(~holds).sum() - 1} more," if (~holds).sum() > 1 else ""
            raise UserError(f"Joint {self.names[holds.argmin()]!r} of {self._robot.path.name}{more} has {problem}.")
