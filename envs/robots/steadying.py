"""Extra inertia that keeps light joints stable under strong damping or gains, the same in both engines."""

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.frames import about, frame

# Thresholds on the fraction of its speed that a joint loses while a damping torque is held. From 2 on, it is unstable.
_NEGLIGIBLE = 0.2
_MAX_STABLE = 1.3


def mobility(robot: Description, angles: dict[str, float]) -> np.ndarray:
    """Return the movable joints' block of the inverse mass matrix: their accelerations per unit of torque.

    It is computed here, since PyBullet gives no mass matrix for a robot with an impossible inertia, as many files have.
    """
    movable = list(robot.movable)
    base_dofs = 6 * len(robot.free_roots)
    armatures = [0] * base_dofs + [joint.armature for joint in robot.movable.values()]
    mass_matrix = np.diag(armatures) + 1e-12 * np.eye(base_dofs + len(movable))
    # Each link's frame, and its (6, dofs) Jacobian: angular velocity, then linear velocity at the global origin.
    roots = robot.links.keys() - {joint.child for joint in robot.joints.values()}
    frames = {root: frame() for root in roots}
    jacobians = {root: np.zeros((6, len(mass_matrix))) for root in roots}
    for index, root in enumerate(robot.free_roots):
        jacobians[root] = np.eye(6, len(mass_matrix), 6 * index)
    for joint in robot.joints.values():
        transform = frames[joint.parent] @ joint.origin
        jacobian = jacobians[joint.parent].copy()
        if joint.kind != "fixed":
            axis = transform[:3, :3] @ joint.axis
            angle = angles[joint.name]
            column = base_dofs + movable.index(joint.name)
            if joint.kind == "hinge":
                jacobian[:, column] = (*axis, *np.cross(transform[:3, 3], axis))
                transform = transform @ frame(rotation=about(joint.axis, angle))
            else:
                jacobian[:, column] = (0, 0, 0, *axis)
                transform = transform @ frame(angle * joint.axis)
        frames[joint.child] = transform
        jacobians[joint.child] = jacobian
    for name, link in robot.links.items():
        centre = frames[name] @ link.centre
        jacobian = jacobians[name]
        angular = centre[:3, :3].T @ jacobian[:3]
        linear = jacobian[3:] + np.cross(jacobian[:3].T, centre[:3, 3]).T
        mass_matrix += link.mass * linear.T @ linear + angular.T @ link.inertia @ angular
    return np.linalg.inv(mass_matrix)[base_dofs:, base_dofs:]


def steadying_inertia(damping: np.ndarray, gains: np.ndarray, inverse_mass: np.ndarray, steps: float) -> np.ndarray:
    """Return the inertia to add to each joint, so that a damping torque held over an interval acts as a continuous one.

    Held damping slows a joint as if it were lighter, and makes a light one oscillate and diverge. With the added
    inertia, its speed decays by exactly `exp(-damping / inertia)` in the interval. A real controller holds its torque
    too, so its `gains` count only where they would be unstable.

    `damping` and `gains` have shape (joints,), and are already multiplied by their intervals: a physics step, and the
    time between motor updates, which is `steps` physics steps. `inverse_mass` is the result of `mobility`. A joint gets
    no inertia only if its damping could be held for a whole update, as PyBullet then does.
    """
    root = np.sqrt(damping + gains)
    is_unstable = np.linalg.eigvalsh(root[:, None] * inverse_mass * root)[-1] > _MAX_STABLE
    gains = gains if is_unstable else np.zeros_like(gains)
    inertia = 1 / np.diag(inverse_mass)
    is_steadied = (steps * damping + gains) / inertia > _NEGLIGIBLE
    ratio = np.where(is_steadied, (damping + gains) / inertia, 1)
    return np.where(is_steadied, (damping + gains) / -np.expm1(-ratio) - inertia, 0)
