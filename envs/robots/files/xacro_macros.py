"""Expanding a xacro file with the `xacro` package."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from curvrl.envs.robots.files.paths import Finder, is_xacro
from curvrl.errors import UserError, import_extra

_PACKAGE_INDEX = "ament_index_python.packages"


def expanded(text: str, path: Path) -> str:
    """Return a file's text, with its macros expanded if its name ends in .xacro.

    The expressions in a xacro file are Python code, so a file that is named as plain data is never expanded.
    """
    if not is_xacro(path):
        return text
    xacro = import_extra("xacro", "xacro")
    try:
        with _package_index(Finder(path.parent)):
            xacro.init_stacks(str(path))
            document = xacro.parse(text.lstrip("\ufeff \t\r\n"))
            xacro.process_doc(document)
    except Exception as error:  # an expression can raise anything
        cause = " ".join(str(error).split()).rstrip(".")
        hint = ' Give it a value with <xacro:arg name="..." default="..."/>.' if "substitution arg" in cause else ""
        raise UserError(f"xacro cannot expand {path.name}: {cause}.{hint}") from None
    return document.toxml()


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
