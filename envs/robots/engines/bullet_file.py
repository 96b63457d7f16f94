"""Writing a `Description` as a URDF from which PyBullet builds exactly that robot."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from curvrl.envs.robots.files.description import Joint, Link, Shape
from curvrl.envs.robots.files.frames import to_rpy
from curvrl.envs.robots.files.inertia import principal
from curvrl.envs.robots.files.meshes import is_binary_stl, read_mesh, write_stl
from curvrl.errors import UserError

_FAR = 1e30


class Writer:
    """Writes URDF and mesh files into a folder, which must exist until the robots are loaded."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._counter = itertools.count()

    def urdf(self, links: Iterable[Link], joints: Iterable[Joint] = (), shown: bool = True) -> str:
        """Write a URDF file and return its path. Visual shapes are included only if `shown`."""
        tree = Element("robot", name="robot")
        tree.extend([*(self._link(link, shown) for link in links), *map(_joint, joints)])
        indent(tree)  # PyBullet breaks a long line anywhere, even within a number
        path = self._new_path(".urdf")
        ElementTree(tree).write(path, "utf-8")
        return str(path)

    def _new_path(self, suffix: str) -> Path:
        return self._folder / f"{next(self._counter)}{suffix}"

    def _link(self, link: Link, shown: bool) -> Element:
        element = Element("link", name=link.name)
        moments, centre = principal(link)
        inertial = SubElement(element, "inertial")
        _origin(inertial, centre)
        _add(inertial, "mass", value=link.mass)
        _add(inertial, "inertia", ixx=moments[0], iyy=moments[1], izz=moments[2], ixy=0, ixz=0, iyz=0)
        contact = SubElement(element, "contact")
        for tag, value in link.contact.items():
            _add(contact, tag, value=value)
        for shape in link.collisions:
            element.append(self._shape("collision", shape))
        for shape in link.visuals if shown else ():
            try:
                element.append(self._shape("visual", shape))
            except UserError:  # an unreadable visual does not affect the physics
                continue
        return element

    def _shape(self, tag: str, shape: Shape) -> Element:
        element = Element(tag)
        _origin(element, shape.origin)
        geometry = SubElement(element, "geometry")
        if shape.kind == "mesh":
            _add(geometry, "mesh", scale=shape.size).set("filename", str(self._mesh(shape.mesh, tag)))
        elif shape.kind == "box":
            _add(geometry, "box", size=shape.size)
        else:
            _add(geometry, shape.kind, **dict(zip(("radius", "length"), shape.size, strict=False)))
        if tag == "visual" and (shape.colour or shape.texture):
            material = SubElement(element, "material", name=f"material {next(self._counter)}")
            _add(material, "color", rgba=shape.colour or (1, 1, 1, 1))
            if shape.texture:
                SubElement(material, "texture", filename=str(shape.texture))
        return element

    def _mesh(self, mesh: Any, tag: str) -> Path:
        """Return a mesh file that PyBullet reads correctly, converting the mesh to binary STL if necessary.

        PyBullet silently drops a mesh that it cannot read, and rotates a COLLADA mesh where ROS does not.
        """
        if not isinstance(mesh, Path):
            return write_stl(self._new_path(".stl"), mesh)
        if is_binary_stl(mesh) or (mesh.suffix.lower() == ".obj" and (tag == "visual" or b"\nf" in mesh.read_bytes())):
            return mesh
        return write_stl(self._new_path(".stl"), read_mesh(mesh)[0])


def _joint(joint: Joint) -> Element:
    is_limited = any(map(math.isfinite, joint.stops))
    kind = {"fixed": "fixed", "slide": "prismatic", "hinge": "revolute" if is_limited else "continuous"}[joint.kind]
    element = Element("joint", name=joint.name, type=kind)
    SubElement(element, "parent", link=joint.parent)
    SubElement(element, "child", link=joint.child)
    _origin(element, joint.origin)
    if joint.kind != "fixed":
        lower, upper = np.clip(joint.stops, -_FAR, _FAR) if is_limited else (0, -1)
        effort, speed = (limit if math.isfinite(limit) else 0 for limit in (joint.torques[1], joint.speed))
        _add(element, "axis", xyz=joint.axis)
        _add(element, "limit", lower=lower, upper=upper, effort=effort, velocity=speed)
        _add(element, "dynamics", damping=joint.damping, friction=joint.friction)
    return element


def _origin(owner: Element, transform: np.ndarray) -> None:
    _add(owner, "origin", xyz=transform[:3, 3], rpy=to_rpy(transform))


def _add(owner: Element, tag: str, **values: Any) -> Element:
    """Add a child element whose attributes are numbers or lists of numbers, at full precision."""
    texts = {name: " ".join(map(repr, np.ravel(value).astype(float).tolist())) for name, value in values.items()}
    return SubElement(owner, tag, texts)
