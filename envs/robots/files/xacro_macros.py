"""Expanding a xacro file with the `xacro` package."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from curvrl.envs.robots.files.elements import parse
from curvrl.envs.robots.files.paths import Finder, is_xacro
from curvrl.errors import UserError, import_extra, require

XacroArgs = Mapping[str, Any] | None
_PACKAGE_INDEX = "ament_index_python.packages"
_PLAIN_TAGS = {"xacro:arg", "xacro:property"}
_PLAIN_NAME = re.compile(r"\$\{\w+\}|\$\(arg \w+\)")


def expanded(text: str, path: Path, arguments: XacroArgs) -> str:
    """Return a file's text, with its macros expanded.

    The expressions in a xacro file are Python code. So a file that is named as plain data, such as `robot.urdf`, is
    expanded only if it merely defines arguments and properties, and refers to them by name.
    """
    require(arguments is None or isinstance(arguments, Mapping), f"xacro_args must be a dict, not {arguments!r}.")
    if not (is_xacro(path) or _has_only_plain_macros(text, path)):
        require(not arguments, f"xacro_args is set, but {path.name} is no xacro file.")
        return text
    xacro = import_extra("xacro", "xacro")
    values = {
        name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in (arguments or {}).items()
    }
    try:
        with _package_index(Finder(path.parent)):
            xacro.init_stacks(str(path))
            document = xacro.parse(text.lstrip("\ufeff \t\r\n").rstrip("\0\x1a \t\r\n"))
            xacro.process_doc(document, mappings=values)
    except Exception as error:  # an expression can raise anything
        cause = " ".join(str(error).split()).rstrip(".")
        hint = " Give it a value in xacro_args." if "substitution arg" in cause else ""
        raise UserError(f"xacro cannot expand {path.name}: {cause}.{hint}") from None
    return document.toxml()


def _has_only_plain_macros(text: str, path: Path) -> bool:
    """Return whether a file has xacro elements, none of which can run code."""
    if "<xacro:" not in text or "xacro:eval-comments" in text or "<!DOCTYPE" in text:  # comments may hold code too
        return False
    elements = list(parse(text, path).iter())
    tags = {element.tag for element in elements if element.tag.startswith("xacro:")}
    values = [value or "" for element in elements for value in (element.text, element.tail, *element.attrib.values())]
    return bool(tags) and tags <= _PLAIN_TAGS and not any("$" in _PLAIN_NAME.sub("", value) for value in values)


@contextmanager
def _package_index(finder: Finder) -> Iterator[None]:
    """Stand in for the ROS module that xacro asks for `$(find package)`, so that ROS need not be installed."""

    def package_folder(package: str) -> str:
        folder = finder.package(package)
        if folder is None:
            raise UserError(f"The package {package!r} is missing. Add its folder to ROS_PACKAGE_PATH.")
        return str(folder)

    index: Any = ModuleType(_PACKAGE_INDEX)
    index.get_package_share_directory = package_folder
    original = sys.modules.get(_PACKAGE_INDEX)
    sys.modules[_PACKAGE_INDEX] = index
    try:
        yield
    finally:
        if original is None:
            del sys.modules[_PACKAGE_INDEX]
        else:
            sys.modules[_PACKAGE_INDEX] = original
