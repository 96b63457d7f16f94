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
    """The files sent to a Ray node.

    `places` maps each path in the settings to its location on this machine, and `files` holds the contents by location.
    """

    places: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def pack(settings: Mapping[str, Any], has_begun: bool) -> "RayUploads":
        """Collect the user's code, and the --init-from model unless the run has already begun."""
        require_unchanged(settings)
        uploads = RayUploads()
        paths = list[Path]()
        for where, origin in settings.get("code", {}).items():
            code = Code(where, origin["folder"])
            uploads.places[code.folder] = code.folder
            if where.endswith(".py"):
                uploads.places[where] = code.module
            paths += filter(Path.is_file, code.files.values())
        if (init_from := settings.get("init_from")) and not has_begun:
            candidates = (Path(init_from, LATEST), Path(init_from), Path(f"{init_from}.zip"))
            path = next(filter(Path.is_file, candidates), None)
            require(path, f"There is no checkpoint, run folder or saved model {init_from}.")
            paths.append(Path(path or "").resolve())
            uploads.places[init_from] = str(paths[-1])
        uploads.files = {str(path): path.read_bytes() for path in paths}
        return uploads

    def unpack(self, settings: Mapping[str, Any], root: Path) -> dict[str, str]:
        """Copy the files under `root`, and return a map from paths in the settings to their copies.

        If this node already has the same code, that code is used in place, so that it runs beside its data.
        """

        def copy_of(path: str) -> Path:
            return root.joinpath(*Path(path).parts[1:])

        for path, data in self.files.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(data)
        origins = settings.get("code", {}).items()
        has_code = all(Code(where, origin["folder"]).digest == origin["sha256"] for where, origin in origins)
        names = [name for name in self.places if not has_code or name == settings.get("init_from")]
        return {name: str(copy_of(self.places[name]).resolve()) for name in names}
