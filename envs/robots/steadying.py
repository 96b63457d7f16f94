"""Keeping light joints from shaking under strong damping or gains, alike in both engines."""

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.frames import about, frame

# Shares of its speed that a joint loses to damping in the time for which that is held. From 2 on, it shakes.
_NEGLIGIBLE = 0.2
_STEADY = 1.3


def mobility(robot: Description, angles: dict[str, float]) -> np.ndarray:
    """The accelerations of the joints that move, for each unit of their torques: a block of the inverse mass matrix.

    PyBullet would give no mass matrix for a robot with one impossible inertia, as many files have.
    """
    movable = list(robot.movable)
    free = 6 * robot.is_free
    masses = np.diag([0] * free + [joint.armature for joint in robot.movable.values()]) + 1e-12 * np.eye(
        free + len(movable)
    )
    # Each link's frame, and its spin and the velocity of the origin for each unit of each speed.
    frames = {robot.root.name: frame()}
    motions = {robot.root.name: np.eye(6, len(masses)) * robot.is_free}
    for joint in robot.joints.values():
        place = frames[joint.parent] @ joint.origin
        motion = motions[joint.parent].copy()
        if joint.kind != "fixed":
            axis = place[:3, :3] @ joint.axis
            angle = angles[joint.name]
            is_hinge = joint.kind == "hinge"
            column = free + movable.index(joint.name)
            motion[:, column] = (*axis, *np.cross(place[:3, 3], axis)) if is_hinge else (0, 0, 0, *axis)
            place = place @ (frame(rotation=about(joint.axis, angle)) if is_hinge else frame(angle * joint.axis))
        frames[joint.child], motions[joint.child] = place, motion
    for name, link in robot.links.items():
        centre = frames[name] @ link.centre
        motion = motions[name]
        spin = centre[:3, :3].T @ motion[:3]
        velocity = motion[3:] + np.cross(motion[:3].T, centre[:3, 3]).T
        masses += link.mass * velocity.T @ velocity + spin.T @ link.inertia @ spin
    return np.linalg.inv(masses)[free:, free:]


def steadying_inertia(damping: np.ndarray, gains: np.ndarray, mobile: np.ndarray) -> np.ndarray:
    """What to add to each joint's inertia, so that damping that is held for a time acts as if it were not.

    Held damping slows a joint as if it were lighter, and makes a light one shake ever more. With this, its speed decays
    by exactly `exp(-damping / inertia)` in that time, by which `damping` is multiplied. A real controller holds its
    torque too, so its `gains` count only where they would shake.
    """
    root = np.sqrt(damping + gains)
    would_shake = np.linalg.eigvalsh(root[:, None] * mobile * root)[-1] > _STEADY
    held = damping + would_shake * gains
    inertia = 1 / np.diag(mobile)
    ratio = np.maximum(held / inertia, _NEGLIGIBLE)
    return np.where(ratio > _NEGLIGIBLE, held / -np.expm1(-ratio) - inertia, 0)
