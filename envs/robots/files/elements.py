"""A URDF's XML, and the numbers in it."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from curvrl.envs.robots.files.frames import frame, from_quaternions, from_rpy
from curvrl.errors import UserError, require

XACRO_HINT = "Macros are expanded only in a file whose name ends in .xacro. Rename it if you trust it: they run code."
_OPTENV = re.compile(r"\$\(optenv (\w+) ?([^)]*)\)")  # xacro leaves these in
_STRAY_PUNCTUATION = re.compile(r",$|(?<=\d)\.$")  # as in "0.07, 0, 1" and "1.57.", which PyBullet takes


def parse(text: str, path: Path) -> Element:
    """Parse XML without namespace processing, since Gazebo's tags often have undeclared prefixes."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    stripped = text.lstrip("\ufeff \t\r\n")
    try:
        parser.Parse(stripped.rstrip("\0\x1a \t\r\n"), True)
    except expat.ExpatError as error:
        line = error.lineno + text.count("\n", 0, len(text) - len(stripped))
        raise UserError(f"{path} is not valid XML: {expat.ErrorString(error.code)} in line {line}.") from None
    return builder.close()


def numbers(owner: Element, tag: str, attribute: str, default: Sequence[float] | int, where: str) -> list[float]:
    """Read a list of numbers from an attribute of the child `tag`, or from its text if `attribute` is empty.

    The file must give as many numbers as `default` has. If `default` is an int, the attribute is required and must hold
    that many. `where` names the owner in error messages.
    """
    element = owner.find(tag)
    count = default if isinstance(default, int) else len(default)
    text = None if element is None else element.get(attribute, None if attribute else element.text)
    if text is None and not isinstance(default, int):
        return [float(value) for value in default]
    try:
        values = [
            float(_STRAY_PUNCTUATION.sub("", word)) for word in _OPTENV.sub(_from_environment, text or "").split()
        ]
    except ValueError:
        values = []
    may_be_infinite = tag == "limit"
    are_valid = all(math.isfinite(value) or (may_be_infinite and math.isinf(value)) for value in values)
    if len(values) != count or not are_valid:
        actual = f"no {attribute}" if text is None else f'{attribute}="{text}"'
        expected = "a number" if count == 1 else f"{count} numbers"
        hint = f" {XACRO_HINT}" if "$" in (text or "") else ""
        raise UserError(f"The <{tag.split('/')[-1]}> of {where} has {actual}, but needs {expected}.{hint}")
    return values


def _from_environment(match: re.Match[str]) -> str:
    return os.environ.get(match[1], match[2])


def number(owner: Element, tag: str, attribute: str, default: float | None, where: str) -> float:
    """Read one number. It is required if `default` is None."""
    return numbers(owner, tag, attribute, 1 if default is None else [default], where)[0]


def origin(owner: Element, where: str) -> np.ndarray:
    """Read an element's <origin> as a 4 by 4 transform."""
    position = numbers(owner, "origin", "xyz", (0, 0, 0), where)
    if owner.find("origin[@quat_xyzw]") is None:
        return frame(position, from_rpy(*numbers(owner, "origin", "rpy", (0, 0, 0), where)))
    require(owner.find("origin[@rpy]") is None, f"The <origin> of {where} has both rpy and quat_xyzw. Delete one.")
    quaternion = np.array([numbers(owner, "origin", "quat_xyzw", 4, where)])
    require(quaternion.any(), f"The <origin> of {where} has a quat_xyzw of length 0.")
    return frame(position, from_quaternions(quaternion / np.linalg.norm(quaternion))[0])
