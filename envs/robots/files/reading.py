"""Reading a robot's file, of whichever format."""

import re
from pathlib import Path

import charset_normalizer

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.paths import find_model
from curvrl.envs.robots.files.urdf import read_urdf
from curvrl.envs.robots.files.xacro_macros import XacroArgs
from curvrl.errors import UserError


def read_robot(model: str | Path, fixed_base: bool = False, xacro_args: XacroArgs = None) -> Description:
    """Read a URDF or MJCF file. Its root element, not its suffix, decides the format."""
    path = find_model(model)
    text = str(charset_normalizer.from_bytes(path.read_bytes()).best() or "")
    root = re.search(r"<([A-Za-z][\w:]*)", re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL))
    if root and root[1] == "robot":
        return read_urdf(text, path, fixed_base, xacro_args)
    if root and root[1] == "mujoco":
        from curvrl.envs.robots.files.mjcf import read_mjcf

        return read_mjcf(text, path, fixed_base, xacro_args)
    raise UserError(f"{path} is neither URDF, which starts with <robot>, nor MJCF, with <mujoco>.")
