"""Reading a robot's file, of whichever format."""

import re
from pathlib import Path

from curvrl.common.files import NotText, decode
from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.paths import find_model
from curvrl.envs.robots.files.urdf import read_urdf
from curvrl.envs.robots.files.xacro_macros import XacroArgs
from curvrl.errors import UserError, require

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


def read_robot(model: str | Path, fixed_base: bool = False, xacro_args: XacroArgs = None) -> Description:
    """Read a URDF or MJCF file. Its root element, not its suffix, decides the format."""
    path = find_model(model)
    text = _read_xml(path)
    root = re.search(r"<([A-Za-z][\w:]*)", re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL))
    if root and root[1] == "robot":
        return read_urdf(text, path, fixed_base, xacro_args)
    if root and root[1] == "mujoco":
        from curvrl.envs.robots.files.mjcf import read_mjcf

        return read_mjcf(text, path, fixed_base, xacro_args)
    raise UserError(f"{path} is neither URDF, which starts with <robot>, nor MJCF, with <mujoco>.")


def _read_xml(path: Path) -> str:
    """Return an XML file's text, in the encoding that it declares, or else as any other text file is read."""
    data = path.read_bytes()
    declaration = _DECLARED_ENCODING.match(data)
    encoding = declaration[1].decode() if declaration else None
    if encoding and encoding.lower().startswith("utf"):  # editors keep this line when they save in another encoding
        encoding = None
    advice = 'Save it in UTF-8, with encoding="utf-8" if its first line names an encoding.'
    try:
        text, name = decode(data, path, encoding)
    except LookupError:
        raise UserError(f"{path} declares the unknown encoding {encoding!r}. {advice}") from None
    except NotText as error:
        raise UserError(f"{error} {advice}") from None
    require("\0" not in text.rstrip("\0\x1a \t\r\n"), f"{path} is not text in {name}. {advice}")
    return text
