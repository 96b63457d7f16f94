"""Finding the parts of a URDF that would change its dynamics, but that the reader does not read."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from curvrl.envs.robots.files.description import Description

_POSE = {"xyz", "rpy", "quat_xyzw"}
# The attributes that are read, by the path from their link or joint.
_LINK_ATTRIBUTES = {
    "inertial": set(),
    "inertial/origin": _POSE,
    "inertial/mass": {"value"},
    "inertial/inertia": {"ixx", "ixy", "ixz", "iyy", "iyz", "izz"},
    "collision/origin": _POSE,
    "collision/geometry/box": {"size"},
    "collision/geometry/sphere": {"radius"},
    "collision/geometry/cylinder": {"radius", "length"},
    "collision/geometry/capsule": {"radius", "length"},
    "collision/geometry/mesh": {"filename", "scale"},
}
_FIXED_JOINT_ATTRIBUTES = {"origin": _POSE}
_MOVABLE_JOINT_ATTRIBUTES = _FIXED_JOINT_ATTRIBUTES | {
    "axis": {"xyz"},
    "limit": {"lower", "upper", "effort", "velocity"},
    "dynamics": {"damping", "friction"},
    "mimic": {"joint", "multiplier", "offset"},
}
# Attributes that no simulator reads: labels, and the notes on their drives in Franka's and ANYbotics's files.
_INERT_ATTRIBUTES = {"name", "D", "K", "mu_coulomb", "mu_viscous", "command_effort", "current", "gear_velocity"}
_JOINT_CHILDREN = {*_MOVABLE_JOINT_ATTRIBUTES, "parent", "child", "calibration", "safety_controller"}
# Other simulators' extensions, by their path from <robot>, and the values with which they change nothing.
_OFF = ("0", "false")
_EXTENSIONS = {
    ("gazebo", "springStiffness"): _OFF,
    ("transmission", "actuator", "drake:rotor_inertia"): _OFF,
    ("drake:joint",): (),
    ("drake:linear_bushing_rpy",): (),
    ("drake:linear_spring_damper",): (),
    ("drake:ball_constraint",): (),
    ("loop_joint",): (),
    ("constraint",): (),
}
_NEGLIGIBLE_MASS_SHARE = 0.01


def report_unread(tree: Element, robot: Description) -> None:
    """Record in `robot` a fault for each unread attribute or extension, and a doubt for each unknown element."""
    for link in tree.findall("link"):
        robot.faults += _unread_attributes(link, _LINK_ATTRIBUTES)
    for joint in tree.findall("joint"):
        is_fixed = joint.get("type") == "fixed"
        robot.faults += _unread_attributes(joint, _FIXED_JOINT_ATTRIBUTES if is_fixed else _MOVABLE_JOINT_ATTRIBUTES)
        for child in joint:
            is_all_zero = not len(child) and {_plain(value) for value in child.attrib.values()} == {"0"}
            if child.tag not in _JOINT_CHILDREN and not (is_fixed or is_all_zero):
                robot.doubts.append(f"Joint {joint.get('name')!r} has a <{child.tag}>, which is not part of URDF.")
    for tags, inert_values in _EXTENSIONS.items():
        elements = [tree]
        for tag in tags:
            elements = [child for element in elements for child in element if child.tag == tag]
        if any(_value(element) not in inert_values for element in elements):
            place = "".join(f"<{tag}>" for tag in tags)
            robot.faults.append(f"{place} is not simulated. Delete it, or describe the robot in MJCF.")
    _report_weightless_links(tree, robot)
    if tree.find("gazebo/joint") is not None:
        robot.doubts.append("The joints in its <gazebo> elements are left out.")
    if tree.find("mujoco/option") is not None:
        robot.doubts.append("Its <mujoco><option> is left out. Only an MJCF file sets MuJoCo's options.")


def _report_weightless_links(tree: Element, robot: Description) -> None:
    """Refuse Gazebo's switches for gravity, unless they are on parts as light as a camera's frames."""
    for tag, inert_values in {"turnGravityOff": _OFF, "gravity": ("1", "true")}.items():
        references = {
            gazebo.get("reference")
            for gazebo in tree.findall("gazebo")
            if any(_value(switch) not in inert_values for switch in gazebo.findall(tag))
        }
        mass = sum(link.mass for name, link in robot.links.items() if references & {name, None})
        if mass:
            messages = robot.faults if mass > _NEGLIGIBLE_MASS_SHARE * robot.mass else robot.notes
            messages.append(f"<gazebo><{tag}> is not simulated, so {mass:.3g} kg would keep their weight. Delete it.")


def _unread_attributes(owner: Element, known: dict[str, set[str]]) -> Iterator[str]:
    """Yield a message for each attribute of a link or joint that is neither read nor 0."""
    for path, names in known.items():
        for element in owner.findall(path):
            for name, value in element.attrib.items():
                if name not in names | _INERT_ATTRIBUTES and not name.startswith("xmlns") and _plain(value) != "0":
                    where = f"<{element.tag}> of {owner.tag} {owner.get('name')!r}"
                    yield f'The {where} has {name}="{value}", which is not simulated. Correct it or delete it.'


def _value(element: Element) -> str:
    return _plain(element.get("value", element.text or ""))


def _plain(value: str) -> str:
    """Return a value in lower case, with any list of zeros as "0"."""
    try:
        numbers = [float(word) for word in value.split()]
    except ValueError:
        return value.strip().lower()
    return " ".join(f"{number:g}" for number in numbers) if any(numbers) else "0"
