"""What a run on another machine needs from this one: the user's Python files, and its first weights and data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curvrl.agents.imitation.names import code_named, find_path
from curvrl.envs.making.entries import require_unchanged
from curvrl.envs.making.origins import Code
from curvrl.errors import require
from curvrl.runs.run.folder import LATEST


@dataclass
class RayUploads:
    """The files sent to a Ray node.

    Attributes:
        files: the contents of each file, by its path on this machine.
        data_paths: for each model or file of logged steps in the settings, its path on this machine.
        code_paths: the same for the folders and files of the user's code.
        digests: the hash of the user's code, by the `where` and `folder` of its `Code`.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    data_paths: dict[str, str] = field(default_factory=dict)
    code_paths: dict[str, str] = field(default_factory=dict)
    digests: dict[tuple[str, str], str] = field(default_factory=dict)

    @staticmethod
    def pack(settings: Mapping[str, Any], has_begun: bool) -> "RayUploads":
        """Collect the user's code, and unless the run has already begun, the weights and data that it starts from."""
        require_unchanged(settings)
        uploads = RayUploads()
        for where, origin in settings.get("code", {}).items():
            uploads._add_code(Code(where, origin["folder"]))
        if has_begun:
            return uploads
        if init_from := settings.get("init_from"):
            require(uploads._add_data(init_from), f"There is no checkpoint, run folder or saved model {init_from}.")
        # An installed teacher or a Minari data set must be on the node already.
        if logged_steps := settings.get("add_transitions"):
            uploads._add_data(logged_steps)
        teacher = settings.get("imitate")
        if not teacher or uploads._add_data(teacher):
            return uploads
        if (module_and_name := code_named(teacher)) and (code := Code.typed(module_and_name[0])):
            uploads._add_code(code)
            uploads.code_paths[teacher] = code.folder
        return uploads

    def unpack(self, root: Path) -> dict[str, str]:
        """Copy the files under `root`, and return a map from paths in the settings to their places on this node.

        If this node already has the same code, that code is used in place, so that it runs beside its data.
        """

        def copy_of(path: str) -> Path:
            return root.joinpath(*Path(path).parts[1:]).resolve()

        for path, data in self.files.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(data)
        has_code = all(Code(where, folder).digest == digest for (where, folder), digest in self.digests.items())
        copied = self.data_paths if has_code else self.data_paths | self.code_paths
        return self.code_paths | {name: str(copy_of(path)) for name, path in copied.items()}

    def _add_code(self, code: Code) -> None:
        self.digests[code.where, code.folder] = code.digest
        self.code_paths[code.folder] = code.folder
        if code.where.endswith(".py"):
            self.code_paths[code.where] = code.module
        self.files |= {str(path): path.read_bytes() for path in code.files.values() if path.is_file()}

    def _add_data(self, text: str) -> bool:
        """Add a run's latest checkpoint, or a file, whose suffix `text` may lack. Return whether there is one."""
        for candidate in (Path(text, LATEST), Path(text), Path(f"{text}.zip"), find_path(text)):
            if candidate and candidate.is_file():
                path = candidate.parent.resolve() / candidate.name  # a link keeps its name, whose suffix matters
                self.data_paths[text] = str(path)
                self.files[str(path)] = path.read_bytes()
                return True
        return False
