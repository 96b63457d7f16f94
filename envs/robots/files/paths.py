"""Finding a robot's file, and the files that it names."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pybullet_data

from curvrl.errors import UserError

DATA = Path(pybullet_data.getDataPath())
_IN_PACKAGE = re.compile(r"(?:(?:package|model)://|(?:file://)?\$\(find +)([^/)]+)\)?/+(.*)")


def find_model(name: str | Path) -> Path:
    places = _places(str(name), Path.cwd()) if _IN_PACKAGE.match(str(name)) else (Path(name).expanduser(), DATA / name)
    for path in places:
        if path.is_file():
            return path.resolve()
    raise UserError(f"There is no file {str(name)!r}, here or in pybullet_data.")


def find_named(name: str, folder: Path) -> Path | None:
    """A mesh or texture that a file in `folder` names. Exporters on Windows are careless of slashes and case."""
    name = name.strip().replace("\\", "/")
    for spelling in dict.fromkeys([name, unquote(name)]):
        for path in _places(spelling, folder):
            if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a folder that we may not read
                return path
            if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK):  # noqa: PTH112
                for other in path.parent.iterdir():
                    if other.name.lower() == path.name.lower() and other.is_file():
                        return other
    return None


def _places(name: str, folder: Path) -> Iterator[Path]:
    above = [folder, *folder.parents]
    if not (match := _IN_PACKAGE.match(name)):
        name = re.sub(r"^file://(/(?=\w:))?", "", name)
        yield from (own / name for own in [*above[:3], Path.cwd(), DATA])  # where PyBullet looks
        return
    package, rest = match.groups()
    yield from (own / rest for own in above if package in (own.name, _package_name(own)))
    yield from (Path(own, "share", package, rest) for own in _listed("AMENT_PREFIX_PATH"))
    for root in _listed("ROS_PACKAGE_PATH"):
        yield Path(root, package, rest)
        yield from (own / rest for own in _packages(Path(root)) if _package_name(own) == package)
    yield from (own / package / rest for own in above)
    for workspace in [own for own in above if own.name == "src"][:1]:
        yield from (own / rest for own in _packages(workspace) if _package_name(own) == package)
    # A folder that was renamed. One that calls itself another package may hold another robot's mesh of that name.
    for own in above[:3]:
        if _package_name(own) is not None:
            break
        yield own / rest


def _listed(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _package_name(folder: Path) -> str | None:
    try:
        found = re.search(rb"<name>\s*([\w.-]+)\s*</name>", (folder / "package.xml").read_bytes())
    except OSError:
        return None
    return found[1].decode() if found else None


@functools.cache
def _packages(root: Path) -> list[Path]:
    """As ROS crawls: at any depth, but not inside a package."""
    found = []
    for folder, inner, files in os.walk(root):
        inner[:] = [] if "package.xml" in files else sorted(own for own in inner if not own.startswith("."))
        found += [Path(folder)] if "package.xml" in files else []
    return found
