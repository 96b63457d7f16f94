"""What a run on another machine needs from this one: the user's Python files, and the policy that it starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curvrl.envs.making.entries import require_unchanged
from curvrl.envs.making.origins import Code
from curvrl.errors import require
from curvrl.runs.run.folder import LATEST


@dataclass
class RayUploads:
    """`places` has the path here of each path in the settings."""

    places: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def pack(settings: Mapping[str, Any], has_begun: bool) -> "RayUploads":
        require_unchanged(settings)
        uploads = RayUploads()
        paths = list[Path]()
        for where, origin in settings.get("code", {}).items():
            code = Code(where, origin["folder"])
            uploads.places |= {code.folder: code.folder} | ({where: code.module} if where.endswith(".py") else {})
            paths += filter(Path.is_file, code.files.values())
        if (start := settings.get("init_from")) and not has_begun:
            path = next(filter(Path.is_file, (Path(start, LATEST), Path(start), Path(f"{start}.zip"))), None)
            require(path, f"There is no checkpoint, run folder or saved model {start}.")
            paths.append(Path(path or "").resolve())
            uploads.places[start] = str(paths[-1])
        uploads.files = {str(path): path.read_bytes() for path in paths}
        return uploads

    def unpack(self, settings: Mapping[str, Any], root: Path) -> dict[str, str]:
        """Copy the files under `root`, and give the stand-ins. Code that this node has too runs beside its data."""

        def copy_of(path: str) -> Path:
            return root.joinpath(*Path(path).parts[1:])

        for path, data in self.files.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(data)
        origins = settings.get("code", {}).items()
        has_code = all(Code(where, origin["folder"]).digest == origin["sha256"] for where, origin in origins)
        names = [name for name in self.places if not has_code or name == settings.get("init_from")]
        return {name: str(copy_of(self.places[name]).resolve()) for name in names}
