"""Reading URDF. The engines' readers disagree with the standard and with each other, so both engines use this one."""

import math
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from curvrl.envs.robots.files.description import UNLIMITED, Description, Joint
from curvrl.envs.robots.files.elements import XACRO_HINT, number, numbers, origin, parse
from curvrl.envs.robots.files.inertia import settle_masses
from curvrl.envs.robots.files.urdf_links import LinkReader
from curvrl.envs.robots.files.urdf_unread import report_unread
from curvrl.envs.robots.files.xacro_macros import XacroArgs, expanded
from curvrl.errors import UserError, require

_KINDS: dict[str, Any] = {"revolute": "hinge", "continuous": "hinge", "prismatic": "slide", "fixed": "fixed"}
_PYBULLETS_UNLIMITED = ((0, -1), (1, -1))


def read_urdf(text: str, path: Path, fixed_base: bool, xacro_args: XacroArgs = None) -> Description:
    """Describe a URDF file's robot, and check that its links form a tree."""
    tree = parse(expanded(text, path, xacro_args), path)
    has_macros = any(element.tag.startswith("xacro:") for element in tree.iter())
    require(not has_macros, f"{path.name} holds xacro macros. {XACRO_HINT}")
    robot = Description(path, {}, {}, "", is_free=False)
    links = _by_name(tree, "link", path)
    require(links, f"{path.name} has no link. If it only defines macros, name the file that calls them.")
    joints = _by_name(tree, "joint", path)
    ends = {name: _ends(element, links, path) for name, element in joints.items()}
    for child, count in Counter(child for _, child in ends.values()).items():
        require(count == 1, f"Link {child!r} of {path.name} is the child of {count} joints, but a URDF is a tree.")
    roots = sorted(links.keys() - {child for _, child in ends.values()})
    require(len(roots) == 1, f"{path.name} must have one link with no parent, but has {roots or 'none'}.")
    root = roots[0]
    root_joints = [name for name in joints if ends[name][0] == roots[0]]
    is_floating = len(root_joints) == 1 and joints[root_joints[0]].get("type") == "floating"
    if is_floating:  # the root link stands for the global frame
        robot.origin = origin(joints.pop(root_joints[0]), f"joint {root_joints[0]!r} in {path.name}")
        del links[root]
        root = ends.pop(root_joints[0])[1]

    reader = LinkReader(tree, robot)
    stack = [(root, "")]
    while stack:
        name, joint = stack.pop()
        robot.links[name] = reader.read(links[name])
        if joint:
            robot.joints[joint] = _joint(joints[joint], *ends[joint], robot)
        stack += reversed([(child, joint_name) for joint_name, (parent, child) in ends.items() if parent == name])
    require(
        len(robot.links) == len(links), f"The links {sorted(links - robot.links.keys())} of {path.name} form a loop."
    )

    has_mass = any(link.mass for link, _ in robot.below(root, only_welded=True))
    robot.base = root
    robot.is_free = not fixed_base and (is_floating or (has_mass and root != "world"))
    if not (robot.is_free or fixed_base):
        robot.notes.append(f"The base is fixed, since link {root!r} {'is the world' if has_mass else 'has no mass'}.")
    if massless := [
        name for name, link in robot.links.items() if link.collisions and links[name].find("inertial") is None
    ]:
        robot.notes.append(f"These links have a shape but no <inertial>, and so no mass: {', '.join(massless)}.")
    report_unread(tree, robot)
    _resolve_mimics(robot)
    settle_masses(robot)
    return robot


def _by_name(tree: Element, tag: str, path: Path) -> dict[str, Element]:
    elements = tree.findall(tag)
    for name, count in Counter(element.get("name") for element in elements).items():
        require(name, f"A {tag} of {path.name} has no name.")
        require(count == 1, f"{path.name} has {count} {tag}s named {name!r}.")
    return {element.attrib["name"]: element for element in elements}


def _ends(joint: Element, links: dict[str, Element], path: Path) -> tuple[str, str]:
    """Return the names of a joint's parent and child links."""
    parent, child = (
        next((element.get("link", "") for element in joint.findall(tag)), "") for tag in ("parent", "child")
    )
    for role, name in (("parent", parent), ("child", child)):
        require(name in links, f"The {role} of joint {joint.get('name')!r}, {name!r}, is no link of {path.name}.")
    return parent, child


def _joint(element: Element, parent: str, child: str, robot: Description) -> Joint:
    name = element.attrib["name"]
    kind = element.get("type", "")
    where = f"joint {name!r} in {robot.path.name}"
    if kind not in _KINDS:
        raise UserError(f"The {where} has the type {kind!r}. Make it of these: {', '.join(_KINDS)}.")
    joint = Joint(name, _KINDS[kind], parent, child, origin(element, where))
    if kind == "fixed":
        return joint
    axis = np.array(numbers(element, "axis", "xyz", (1, 0, 0), where))
    require(axis.any(), f"The {where} has an axis of length 0.")
    joint.axis = axis / np.linalg.norm(axis)
    joint.damping = number(element, "dynamics", "damping", 0, where)
    joint.friction = number(element, "dynamics", "friction", 0, where)
    require(min(joint.damping, joint.friction) >= 0, f"The {where} has a negative damping or friction.")

    effort, speed = (number(element, "limit", attribute, math.inf, where) for attribute in ("effort", "velocity"))
    if unset := [
        f'{attribute}="{value:g}"' for attribute, value in (("effort", effort), ("velocity", speed)) if value <= 0
    ]:
        robot.doubts.append(f"Joint {name!r} has {' and '.join(unset)}, which is taken as no limit.")
    joint.torques = (-effort, effort) if effort > 0 else UNLIMITED
    joint.speed = speed if speed > 0 else math.inf
    if kind != "continuous":
        joint.limits = _limits(element, where, robot)
    joint.start = float(np.clip(0, *joint.limits))
    if (mimic := element.find("mimic")) is not None:
        joint.leader = mimic.get("joint", "")
        joint.multiplier = number(element, "mimic", "multiplier", 1, where)
        joint.offset = number(element, "mimic", "offset", 0, where)
    return joint


def _limits(element: Element, where: str, robot: Description) -> tuple[float, float]:
    """Return a joint's position limits, and record in `robot` what looks wrong with them."""
    name = element.get("name")
    limit = element.find("limit")
    if limit is None or not {"lower", "upper"} & limit.attrib.keys():
        robot.doubts.append(f"Joint {name!r} is {element.get('type')} but has no lower or upper limit, so has none.")
        return UNLIMITED
    lower, upper = (number(element, "limit", side, 0, where) for side in ("lower", "upper"))
    if (lower, upper) in _PYBULLETS_UNLIMITED:
        robot.doubts.append(f"Joint {name!r} has limits from {lower:g} to {upper:g}, which PyBullet takes as none.")
        return UNLIMITED
    if lower > upper:
        robot.faults.append(f"Joint {name!r} has a lower limit, {lower:g}, above its upper one, {upper:g}.")
    elif element.get("type") == "revolute" and 15 <= max(-lower, upper) <= 360:
        robot.doubts.append(f"Joint {name!r} turns from {lower:g} to {upper:g} radians. Are these degrees?")
    soft = [number(element, "safety_controller", f"soft_{side}_limit", 0, where) for side in ("lower", "upper")]
    if soft[0] < soft[1] and (soft[0] > lower or soft[1] < upper):
        robot.notes.append(f"On the real robot, a safety controller keeps joint {name!r} within {soft}.")
    return lower, upper


def _resolve_mimics(robot: Description) -> None:
    """Tie each mimic joint to the head of its chain, and narrow that joint's range and speed to suit its followers."""
    movable = robot.movable
    for joint in robot.followers:
        visited = [joint.name]
        while (leader := movable.get(joint.leader or "")) and leader.leader is not None and leader.name not in visited:
            visited.append(leader.name)
            joint.offset += joint.multiplier * leader.offset
            joint.leader = leader.leader
            joint.multiplier = joint.multiplier * leader.multiplier
        if leader is None or leader.leader is not None:
            problem = "which is no joint that moves" if leader is None else "in a circle"
            raise UserError(f"Joint {joint.name!r} in {robot.path.name} mimics {joint.leader!r}, {problem}.")
        if joint.multiplier:
            leader.speed = min(leader.speed, joint.speed / abs(joint.multiplier))
            low, high = sorted((limit - joint.offset) / joint.multiplier for limit in joint.limits)
            low = max(low, leader.limits[0])
            high = min(high, leader.limits[1])
            if high <= low and leader.limits[0] < leader.limits[1]:
                robot.doubts.append(
                    f"Joint {joint.name!r} could not follow {leader.name!r} within its limits, so has none."
                )
                joint.limits = UNLIMITED
            elif low < high:
                if high - low < 0.99 * (leader.limits[1] - leader.limits[0]):
                    robot.notes.append(f"The limits of joint {joint.name!r} narrow those of {leader.name!r}.")
                leader.limits = (low, high)
                leader.start = float(np.clip(0, low, high))
    for joint in robot.followers:
        joint.start = joint.multiplier * movable[joint.leader or ""].start + joint.offset
