"""Reading and writing mesh files. trimesh takes a second to import, so it reads only what an engine cannot."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.errors import UserError

Mesh = tuple[np.ndarray, np.ndarray]
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
_STL_HEADER = 84

# Otherwise Python prints trimesh's tracebacks for missing textures, which are not used.
logging.getLogger("trimesh").addHandler(logging.NullHandler())


def is_binary_stl(path: Path) -> bool:
    if path.suffix.lower() != ".stl":
        return False
    with path.open("rb") as file:
        count = int.from_bytes(file.read(_STL_HEADER)[80:], "little")
    return count > 0 and path.stat().st_size == _STL_HEADER + count * _TRIANGLE.itemsize


def read_mesh(path: Path) -> list[Mesh]:
    """Return the vertices and faces of each part of a mesh. As in PyBullet, only an OBJ file has several parts."""
    return _read(path, path.stat().st_mtime_ns)


@functools.lru_cache(256)
def _read(path: Path, _changed_at: int) -> list[Mesh]:
    """Read a mesh with trimesh. `_changed_at` is there to invalidate the cache when the file changes."""
    import trimesh

    try:
        if path.suffix.lower() == ".obj":
            scene = trimesh.load_scene(path, split_objects=True, split_groups=True, skip_materials=True)
            parts: list[Any] = scene.dump()
        else:
            scene = trimesh.load_scene(path, ignore_broken=True)
            # ROS honours COLLADA's unit, but not its up axis.
            is_scaled = path.suffix.lower() == ".dae" and scene.units is not None
            parts = [(scene.convert_units("meters") if is_scaled else scene).to_mesh()]
        meshes = [(np.asarray(part.vertices), np.asarray(part.faces)) for part in parts if len(part.faces)]
    except Exception as error:  # each format's reader has errors of its own
        raise UserError(f"The mesh {path} cannot be read: {error!r:.200}") from error
    if not meshes:
        raise UserError(f"The mesh {path} holds no triangles.")
    return meshes


def write_stl(path: Path, mesh: Mesh) -> Path:
    vertices, faces = mesh
    triangles = np.zeros(len(faces), _TRIANGLE)
    triangles["corners"] = corners = vertices[faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles["normal"] = normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)
    path.write_bytes(bytes(80) + len(faces).to_bytes(4, "little") + triangles.tobytes())
    return path
