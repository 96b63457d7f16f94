"""Finding a robot's file, and the files that it names."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pybullet_data

from curvrl.errors import UserError

DATA = Path(pybullet_data.getDataPath())
_IN_PACKAGE = re.compile(r"(?:(?:package|model):/{2,}|(?:file://)?\$\(find +)([^/)]+)\)?/+(.*)")


def find_model(name: str | Path) -> Path:
    in_package = Finder(Path.cwd()).find(str(name)) if _IN_PACKAGE.match(str(name)) else None
    for path in (in_package or Path(name).expanduser(), DATA / name):
        if path.is_file():
            return path.resolve()
    raise UserError(f"There is no file {str(name)!r}, here or in pybullet_data.")


class Finder:
    """Of the meshes and textures that a file in `folder` names."""

    def __init__(self, folder: Path) -> None:
        self._above, self._packages = [folder, *folder.parents], functools.cache(_crawl)

    def find(self, name: str) -> Path | None:
        """Exporters on Windows are careless of slashes and case."""
        name = name.strip().replace("\\", "/")
        for spelling in dict.fromkeys([name, unquote(name)]):
            for path in self._places(spelling):
                with suppress(OSError):
                    if path.is_file():
                        return path
                    for other in path.parent.iterdir():
                        if other.name.lower() == path.name.lower() and other.is_file():
                            return other
        return None

    def _places(self, name: str) -> Iterator[Path]:
        above = self._above
        if not (match := _IN_PACKAGE.match(name)):
            name = re.sub(r"^file://(/(?=\w:))?", "", name)
            yield from (own / name for own in [*above, Path.cwd(), DATA])  # where PyBullet looks
            return
        package, rest = match.groups()
        yield from (own / rest for own in above if package in (own.name, _package_name(own)))
        yield from (Path(own, "share", package, rest) for own in _listed("AMENT_PREFIX_PATH"))
        for root in [*map(Path, _listed("ROS_PACKAGE_PATH")), *[own for own in above if own.name == "src"][:1]]:
            yield root / package / rest
            yield from (own / rest for own in self._packages(root) if _package_name(own) == package)
        yield from (own / package / rest for own in above)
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


def _crawl(root: Path) -> list[Path]:
    """As ROS crawls: at any depth, but not inside a package."""
    found = []
    for folder, inner, files in os.walk(root):
        inner[:] = [] if "package.xml" in files else sorted(own for own in inner if not own.startswith("."))
        found += [Path(folder)] if "package.xml" in files else []
    return found
