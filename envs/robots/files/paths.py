"""Finding a robot's file, and the files that it names."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pybullet_data

from curvrl.errors import UserError, require

DATA = Path(pybullet_data.getDataPath())
_IN_PACKAGE = re.compile(r"(?:(?:package|model):/{2,}|(?:file://)?\$\(find +)([^/)]+)\)?/+(.*)")


def find_model(name: str | Path) -> Path:
    """Resolve a robot's file from a path, a ROS package URL or a name in `pybullet_data`."""
    in_package = Finder(Path.cwd()).find(str(name)) if _IN_PACKAGE.match(str(name)) else None
    for path in (in_package or Path(name).expanduser(), DATA / name):
        if path.is_file():
            target = path.resolve()
            require(is_xacro(path) or not is_xacro(target), f"{name} is a link to a xacro file. Name {target} itself.")
            return target
    raise UserError(f"There is no file {str(name)!r}, here or in pybullet_data.")


def is_xacro(path: Path) -> bool:
    return path.suffix.lower() == ".xacro"


class Finder:
    """Finds the meshes, textures and packages that a robot's file in `folder` refers to."""

    def __init__(self, folder: Path) -> None:
        self._ancestors = [folder, *folder.parents]
        self._packages = functools.cache(_find_packages)

    def find(self, name: str) -> Path | None:
        """Return the file for `name`, or None. Backslashes and wrong case, as from Windows exporters, are accepted."""
        name = name.strip().replace("\\", "/")
        for spelling in dict.fromkeys([name, unquote(name)]):
            for path in self._candidates(spelling):
                with suppress(OSError):
                    if path.is_file():
                        return path
                    for sibling in path.parent.iterdir():
                        if sibling.name.lower() == path.name.lower() and sibling.is_file():
                            return sibling
        return None

    def package(self, name: str) -> Path | None:
        """Return the folder of a ROS package, or None."""
        return next((folder for folder in self._package_folders(name) if folder.is_dir()), None)

    def _package_folders(self, package: str) -> Iterator[Path]:
        """Yield the folders that may be a package's, in order of preference."""
        ancestors = self._ancestors
        yield from (folder for folder in ancestors if package in (folder.name, _package_name(folder)))
        yield from (Path(prefix, "share", package) for prefix in _path_list("AMENT_PREFIX_PATH"))
        workspace = [folder for folder in ancestors if folder.name == "src"][:1]
        for root in [*map(Path, _path_list("ROS_PACKAGE_PATH")), *workspace]:
            yield root / package
            yield from (folder for folder in self._packages(root) if _package_name(folder) == package)
        yield from (folder / package for folder in ancestors)

    def _candidates(self, name: str) -> Iterator[Path]:
        """Yield the paths that `name` may refer to, in order of preference."""
        ancestors = self._ancestors
        if not (match := _IN_PACKAGE.match(name)):
            name = re.sub(r"^file://(/(?=\w:))?", "", name)
            yield from (folder / name for folder in [*ancestors, Path.cwd(), DATA])  # where PyBullet looks
            return
        package, rest = match.groups()
        yield from (folder / rest for folder in self._package_folders(package))
        # The package's folder may have been renamed. Stop at another package: it may have another mesh of that name.
        for folder in ancestors[:3]:
            if _package_name(folder) is not None:
                break
            yield folder / rest


def _path_list(variable: str) -> list[str]:
    """Return the entries of an environment variable that holds a list of paths."""
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _package_name(folder: Path) -> str | None:
    try:
        match = re.search(rb"<name>\s*([\w.-]+)\s*</name>", (folder / "package.xml").read_bytes())
    except OSError:
        return None
    return match[1].decode() if match else None


def _find_packages(root: Path) -> list[Path]:
    """Return the ROS packages under `root`. Like ROS, it searches at any depth but not inside a package."""
    packages = []
    for folder, subfolders, files in os.walk(root):
        if "package.xml" in files:
            packages.append(Path(folder))
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
    return packages
