"""Rotations as matrices, and frames as 4 by 4 matrices."""

import math
from typing import Any

import numpy as np


def frame(position: Any = (0, 0, 0), rotation: np.ndarray | None = None) -> np.ndarray:
    """Return the 4 by 4 transform with this translation and rotation matrix."""
    result = np.eye(4)
    result[:3, 3] = position
    if rotation is not None:
        result[:3, :3] = rotation
    return result


def about(axis: Any, angle: float) -> np.ndarray:
    """Return the matrix of a rotation by `angle` about a unit axis (Rodrigues' formula)."""
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def from_rpy(roll: float, pitch: float, yaw: float) -> np.ndarray:
    (sr, cr), (sp, cp), (sy, cy) = ((math.sin(angle), math.cos(angle)) for angle in (roll, pitch, yaw))
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def to_rpy(rotation: np.ndarray) -> tuple[float, float, float]:
    """Return a rotation's roll, pitch and yaw.

    The yaw is undone first, so that the roll compensates for it at a pitch of 90°, where the yaw is undetermined.
    """
    yaw = math.atan2(rotation[1, 0], rotation[0, 0])
    rest = from_rpy(0, 0, -yaw) @ rotation[:3, :3]
    return math.atan2(-rest[1, 2], rest[1, 1]), math.atan2(-rest[2, 0], rest[0, 0]), yaw


def _products() -> np.ndarray:
    """Return the (16, 9) linear map from the products of a quaternion's components to its rotation matrix."""
    weights = np.zeros((4, 4, 3, 3))
    eye = np.eye(3)
    weights[3, 3] = eye
    for first in range(3):
        weights[first, 3] = 2 * np.cross(eye, eye[first])
        for second in range(3):
            weights[first, second] = 2 * np.outer(eye[first], eye[second]) - eye * (first == second)
    return weights.reshape(16, 9)


_PRODUCTS = _products()


def from_quaternions(quaternions: np.ndarray) -> np.ndarray:
    """Convert quaternions (x, y, z, w) of shape (n, 4) to rotation matrices of shape (n, 3, 3).

    Each row has its own matrix product, so that rounding does not depend on n.
    """
    products = quaternions[:, :, None] * quaternions[:, None]
    return (products.reshape(-1, 1, 16) @ _PRODUCTS).reshape(-1, 3, 3)
