"""A URDF's links: their masses, shapes and surfaces."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from curvrl.envs.robots.files.description import Description, Link, Shape
from curvrl.envs.robots.files.elements import number, numbers, origin
from curvrl.envs.robots.files.paths import Finder
from curvrl.errors import UserError, require

_SHARED_CONTACT_TAGS = ("lateral_friction", "spinning_friction", "rolling_friction")
_PYBULLET_CONTACT_TAGS = ("restitution", "stiffness", "damping")


class LinkReader:
    """Reads the <link> elements of one URDF file, and records their problems in `robot`."""

    def __init__(self, tree: Element, robot: Description) -> None:
        self._tree = tree
        self._robot = robot
        self._materials = {material.get("name"): material for material in tree.iter("material") if len(material)}
        compiler = tree.find("mujoco/compiler")
        meshdir = "" if compiler is None else compiler.get("meshdir", "")
        self._finder = Finder(robot.path.parent)
        self._meshdir_finder = Finder(robot.path.parent / meshdir)

    def read(self, element: Element) -> Link:
        link = Link(element.get("name", ""))
        where = f"link {link.name!r} in {self._robot.path.name}"
        if (inertial := element.find("inertial")) is not None:
            link.mass = number(inertial, "mass", "value", None, where)
            link.centre = origin(inertial, where)
            require(link.mass >= 0, f"The {where} has a negative mass.")
            names = ("ixx", "ixy", "ixz", "ixy", "iyy", "iyz", "ixz", "iyz", "izz")
            link.inertia = np.reshape([number(inertial, "inertia", name, 0, where) for name in names], (3, 3))
            link.inertia *= number(element, "contact/inertia_scaling", "value", 1, where)
        link.collisions = [
            shape for child in element.findall("collision") if (shape := self._shape(child, link, where))
        ]
        link.visuals = [shape for child in element.findall("visual") if (shape := self._shape(child, link, where))]
        for name in ("concave", "group", "mask"):
            if element.find(f"collision[@{name}]") is not None:
                self._robot.doubts.append(f"PyBullet's attribute {name} of link {link.name!r} is left out.")
        for gazebo in self._tree.findall("gazebo"):
            if gazebo.get("reference") == link.name and (mu1 := gazebo.find("mu1")) is not None:
                attribute = "value" if "value" in mu1.attrib else ""
                link.contact["lateral_friction"] = number(gazebo, "mu1", attribute, None, where)
        for tag in (*_SHARED_CONTACT_TAGS, *_PYBULLET_CONTACT_TAGS):
            if element.find(f"contact/{tag}") is not None:
                link.contact[tag] = number(element, f"contact/{tag}", "value", None, where)
        require(min(link.contact.values(), default=0) >= 0, f"The {where} has a negative value for its contacts.")
        if element.find("contact/friction_anchor") is not None:
            link.contact["friction_anchor"] = 1
        if tags := [tag for tag in _PYBULLET_CONTACT_TAGS if link.contact.get(tag)]:
            self._robot.notes.append(f"Only PyBullet has the contact {' and '.join(tags)} of link {link.name!r}.")
        return link

    def _shape(self, element: Element, link: Link, where: str) -> Shape | None:
        """Read a <collision> or <visual>. If it is unusable, record why and return None."""
        is_solid = element.tag == "collision"
        try:
            shape = self._geometry(element, where)
        except UserError as error:
            messages = self._robot.faults if is_solid else self._robot.notes
            messages.append(str(error))
            return None
        if not all(shape.size[:1] if shape.kind == "capsule" else shape.size):
            self._robot.notes.append(f"Link {link.name!r} has a {shape.kind} of size 0, which is left out.")
            return None
        if not is_solid and (material := element.find("material")) is not None:
            material = material if len(material) else self._materials.get(material.get("name"), material)
            try:
                shape.colour = tuple(numbers(material, "color", "rgba", 4, where))
            except UserError:
                shape.colour = None  # a wrong colour is no reason to refuse a robot
            if (texture := material.find("texture")) is not None:
                shape.texture = self._find(texture.get("filename", ""))
        return shape

    def _geometry(self, element: Element, where: str) -> Shape:
        geometry = element.find("geometry")
        transform = origin(element, where)
        if geometry is None or not len(geometry):
            raise UserError(f"A <{element.tag}> of {where} has no geometry.")
        match kind := geometry[0].tag:
            case "mesh":
                name = geometry[0].get("filename", "")
                hint = " Add its package's folder to ROS_PACKAGE_PATH." if name.startswith("package:") else ""
                require(path := self._find(name), f"The {element.tag} mesh {name!r} of {where} is missing.{hint}")
                is_one_factor = len(geometry[0].get("scale", "").split()) == 1
                scale = numbers(geometry, "mesh", "scale", 1 if is_one_factor else (1, 1, 1), where)
                return Shape("mesh", tuple(scale * 3)[:3], transform, path)
            case "box":
                size = numbers(geometry, kind, "size", 3, where)
            case "sphere" | "cylinder" | "capsule":
                names = ("radius",) if kind == "sphere" else ("radius", "length")
                size = [number(geometry, kind, name, None, where) for name in names]
            case _:
                raise UserError(f"The {where} has a <{kind}>, which is no shape of a robot.")
        require(min(size) >= 0, f"The {where} has a <{kind}> of a negative size.")
        return Shape(kind, tuple(size), transform)

    def _find(self, name: str) -> Path | None:
        return self._finder.find(name) or self._meshdir_finder.find(name)
