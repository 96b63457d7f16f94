"""Checking a file's masses and inertias, and adjusting them so that an engine can simulate them."""

import itertools

import numpy as np

from curvrl.envs.robots.files.description import Description, Link
from curvrl.envs.robots.files.frames import frame

#: The mass and inertia given to a massless moving link, such as the one between the hinges of a universal joint.
_TINY_MASS = 1e-10
_MIN_THICKNESS = 1e-3  # in metres: a point or a line would spin about itself at an unbounded speed
_ROUNDING = 1e-3  # relative to the largest moment: files round a thin rod's or a plate's to a few digits
_ORDERS = [list(order) for order in itertools.permutations(range(3))]


def principal(link: Link) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal moments, and the frame of principal axes that is nearest to the file's inertial frame."""
    if not np.triu(link.inertia, 1).any():
        return np.diag(link.inertia).clip(0), link.centre
    moments, axes = np.linalg.eigh(link.inertia)
    order = max(_ORDERS, key=lambda permutation: np.abs(np.diag(axes[:, permutation])).sum())
    axes = axes[:, order] * np.copysign(1, np.diag(axes[:, order]))
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    return moments[order].clip(0), link.centre @ frame(rotation=axes)


def is_lopsided(moments: np.ndarray, tolerance: float = -1e-9) -> bool:
    """Return whether one moment exceeds the sum of the others.

    Neither engine accepts such moments from a file, but both can simulate them if they are set after loading.
    """
    return bool(2 * moments.max() - moments.sum() > tolerance * moments.max())


def settle_masses(robot: Description) -> None:
    """Check and repair the mass and inertia of each rigid part, in place, and record the problems in `robot`.

    A rigid part is a link together with the links that are welded to it. Only their sum affects the dynamics.
    """
    joint_by_child = {joint.child: joint for joint in robot.movable.values()}
    for name in [*robot.free_roots, *joint_by_child]:
        head = robot.links[name]
        part = list(robot.below(name, only_welded=True))
        flawed = [link.name for link, _ in part if _flaw(link)]
        # PyBullet fixes a root that has no mass.
        if len(part) > 1 and (flawed or (head is robot.root and not head.mass)):
            _merge_masses(head, part)
        mass = sum(link.mass for link, _ in part)
        joint = joint_by_child.get(name)
        where = f"link {name!r}" if joint is None else f"link {name!r}, which joint {joint.name!r} moves,"
        if flaw := _flaw(head):
            blamed = f" See the inertia of {', '.join(map(repr, flawed))}." if flawed != [name] else ""
            messages = robot.faults if "negative" in flaw else robot.doubts
            messages.append(f"The {where} has {flaw}.{blamed}")
        elif flawed:
            robot.notes.append(f"No body has the inertia of {', '.join(flawed)}, but its sum with {name}'s is sound.")
        carries_no_mass = not mass and not any(link.mass for link, _ in robot.below(name))
        if joint is not None and joint.leader is None and carries_no_mass:
            robot.faults.append(f"Joint {joint.name!r} moves nothing with a mass. Give {name!r} an <inertial>.")
        head.mass = max(head.mass, _TINY_MASS)
        min_moment = _TINY_MASS + _MIN_THICKNESS**2 * head.mass
        head.inertia = head.inertia + max(min_moment - principal(head)[0].min(), 0) * np.eye(3)
        if (radius := np.sqrt(abs(np.trace(head.inertia)) / 2 / max(mass, 1e-3))) > 10:
            robot.doubts.append(f"The {where} has the inertia of a body {radius:.0f} m in radius. Is it in kg m²?")


def _flaw(link: Link) -> str | None:
    """Describe what is physically impossible about a link's inertia, or return None."""
    moments = np.linalg.eigvalsh(link.inertia.round(16))  # exporters write rounding errors in place of zeros
    if moments[0] < -_ROUNDING * moments[2]:
        return f"a negative moment of inertia, {moments[0]:.3g}"
    if link.mass and not moments.any():
        return "a mass but no inertia, and so is a point"
    if is_lopsided(moments, _ROUNDING):
        return "an inertia that no body has, since one moment exceeds the sum of the others"
    return None


def _merge_masses(head: Link, part: list[tuple[Link, np.ndarray]]) -> None:
    """Move the mass and inertia of all links of a rigid part into its first link, `head`."""
    mass = sum(link.mass for link, _ in part)
    centres = [transform @ link.centre for link, transform in part]
    weights = [link.mass for link, _ in part] if mass else None
    centre_of_mass = np.average([centre[:3, 3] for centre in centres], 0, weights)
    inertia = np.zeros((3, 3))
    for (link, _), centre in zip(part, centres, strict=True):
        rotation = centre[:3, :3]
        arm = centre[:3, 3] - centre_of_mass
        inertia += rotation @ link.inertia @ rotation.T + link.mass * (arm @ arm * np.eye(3) - np.outer(arm, arm))
        link.mass = 0.0
        link.inertia = np.zeros((3, 3))
    head.mass = mass
    head.centre = frame(centre_of_mass)
    head.inertia = inertia
