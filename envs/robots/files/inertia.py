"""Masses and inertias that an engine can take, and what is wrong with those of a file."""

import itertools

import numpy as np

from curvrl.envs.robots.files.description import Description, Link
from curvrl.envs.robots.files.frames import frame

#: The mass and inertia of a link that moves and has none, as between the two hinges of a universal joint.
_SLIGHT = 1e-10
_THINNEST = 1e-3  # in metres: a point or a line that spins about itself would take any speed
_ROUNDING = 1e-3  # of the largest moment: files give a thin rod's or a plate's to a few digits
_ORDERS = [list(order) for order in itertools.permutations(range(3))]


def principal(link: Link) -> tuple[np.ndarray, np.ndarray]:
    """The principal moments, and their frame: the one that is nearest to the file's inertial frame."""
    if not np.triu(link.inertia, 1).any():
        return np.diag(link.inertia).clip(0), link.centre
    moments, axes = np.linalg.eigh(link.inertia)
    order = max(_ORDERS, key=lambda own: np.abs(np.diag(axes[:, own])).sum())
    axes = axes[:, order] * np.copysign(1, np.diag(axes[:, order]))
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    return moments[order].clip(0), link.centre @ frame(rotation=axes)


def is_lopsided(moments: np.ndarray, tolerance: float = -1e-9) -> bool:
    """Whether one moment exceeds the sum of the others. Neither engine reads such moments, but both can hold them."""
    return bool(2 * moments.max() - moments.sum() > tolerance * moments.max())


def settle_masses(robot: Description) -> None:
    """GoalRewardFunction each rigid part, which is a link with those that are welded to it: only their sum has an effect."""
    moved = {joint.child: joint for joint in robot.movable.values()}
    for name in [robot.root.name] * robot.is_free + list(moved):
        head = robot.links[name]
        part = list(robot.below(name, only_welded=True))
        flawed = [link.name for link, _ in part if _flaw(link)]
        # PyBullet fixes a root that has no mass.
        if len(part) > 1 and (flawed or (head is robot.root and not head.mass)):
            _gather(head, part)
        mass = sum(link.mass for link, _ in part)
        where = f"link {name!r}" + (f", which joint {moved[name].name!r} moves," if name in moved else "")
        if flaw := _flaw(head):
            blamed = f" See the inertia of {', '.join(map(repr, flawed))}." if flawed != [name] else ""
            (robot.faults if "negative" in flaw else robot.doubts).append(f"The {where} has {flaw}.{blamed}")
        elif flawed:
            robot.notes.append(f"No body has the inertia of {', '.join(flawed)}, but its sum with {name}'s is sound.")
        if (
            name in moved
            and moved[name].leader is None
            and not mass
            and not any(link.mass for link, _ in robot.below(name))
        ):
            robot.faults.append(f"Joint {moved[name].name!r} moves nothing with a mass. Give {name!r} an <inertial>.")
        head.mass = max(head.mass, _SLIGHT)
        head.inertia = head.inertia + max(_SLIGHT + _THINNEST**2 * head.mass - principal(head)[0].min(), 0) * np.eye(3)
        if (radius := np.sqrt(abs(np.trace(head.inertia)) / 2 / max(mass, 1e-3))) > 10:
            robot.doubts.append(f"The {where} has the inertia of a body {radius:.0f} m in radius. Is it in kg m²?")


def _flaw(link: Link) -> str | None:
    moments = np.linalg.eigvalsh(link.inertia.round(16))  # exporters leave their rounding errors for zeros
    if moments[0] < -_ROUNDING * moments[2]:
        return f"a negative moment of inertia, {moments[0]:.3g}"
    if link.mass and not moments.any():
        return "a mass but no inertia, and so is a point"
    if is_lopsided(moments, _ROUNDING):
        return "an inertia that no body has, since one moment exceeds the sum of the others"
    return None


def _gather(head: Link, part: list[tuple[Link, np.ndarray]]) -> None:
    """Give the first link all the mass of its part."""
    mass = sum(link.mass for link, _ in part)
    centres = [place @ link.centre for link, place in part]
    middle = np.average([own[:3, 3] for own in centres], 0, [link.mass for link, _ in part] if mass else None)
    inertia = np.zeros((3, 3))
    for (link, _), centre in zip(part, centres, strict=True):
        turn = centre[:3, :3]
        arm = centre[:3, 3] - middle
        inertia += turn @ link.inertia @ turn.T + link.mass * (arm @ arm * np.eye(3) - np.outer(arm, arm))
        link.mass = 0.0
        link.inertia = np.zeros((3, 3))
    head.mass, head.centre, head.inertia = mass, frame(middle), inertia
