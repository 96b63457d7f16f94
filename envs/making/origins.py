"""The user's Python files behind a name: their location, a hash of their contents, and their import priority."""

import ast
import hashlib
import importlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from curvrl.envs.making.modules import UNREADABLE, ModuleFinder, importable, is_installed, parse, with_packages
from curvrl.errors import UserError, require

#: On a cluster node: maps paths on the machine that started the run to their local copies.
STAND_INS: dict[str, Path] = {}


def local_path(path: str) -> Path:
    """The local path for `path`: its copy on a cluster node, otherwise itself."""
    return STAND_INS.get(path, Path(path))


def local_data(text: str) -> str:
    """The name of a file or a Minari data set: that of its copy on a cluster node, otherwise `text` itself."""
    return str(STAND_INS.get(text, text))


def local_teacher(text: str) -> str:
    """What to pass to `imitate` for the setting `text`. On a cluster node, that names the copy of the teacher."""
    if text not in STAND_INS:
        return text
    if STAND_INS[text].is_file():
        return str(STAND_INS[text])
    where, _, name = text.rpartition(":")  # a teacher that is code stands for the folder that it is found from
    return f"{Code(where, str(STAND_INS[text])).enter()}:{name}"


@dataclass(frozen=True)
class Code:
    """The user's file or module `where` (the part of a name before the colon), resolved from `folder`."""

    where: str
    folder: str

    @staticmethod
    def typed(where: str) -> "Code | None":
        """Resolve `where` from the working directory and `sys.path`. None if it is installed or is not found."""
        if where.endswith(".py"):
            code = Code(where, str(Path.cwd()))
        elif where.partition(".")[0].isidentifier() and (top := importable(where.partition(".")[0])):
            code = Code(where, str(_root(top)))
        else:
            return None
        return code if code.files else None

    @cached_property
    def module(self) -> str:
        """The module's name or the file's absolute path, as `ModuleFinder` takes it."""
        if not self.where.endswith(".py"):
            return self.where
        try:
            return str(STAND_INS.get(self.where) or (local_path(self.folder) / Path(self.where).expanduser()).resolve())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{self.where!r:.200} is no path: {error}") from None

    @cached_property
    def finder(self) -> ModuleFinder:
        beside = [Path(self.module).parent] if self.where.endswith(".py") else []
        return ModuleFinder((*beside, local_path(self.folder)))

    @cached_property
    def files(self) -> dict[str, Path]:
        """The main file under the key "", and by module name the user's files that it imports, even indirectly."""
        main_file = self.finder.find(self.module)
        if main_file is None or not (self.where.endswith(".py") or self._is_user_module(self.where)):
            return {}
        files = {"": main_file}
        visited = {self.module}
        waiting = [
            *self.finder.imports(self.module),
            *([] if self.where.endswith(".py") else with_packages(self.where)),
        ]
        for name in waiting:
            if name not in visited and (path := self._is_user_module(name) and self.finder.find(name)):
                files[name] = path
                waiting += self.finder.imports(name)
            visited.add(name)
        return files

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the files' syntax trees, so that comments, layout and line ends do not count."""
        shapes = [(name, _contents(path)) for name, path in sorted(self.files.items()) if path.is_file()]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def origin(self) -> dict[str, str]:
        return {"folder": self.folder, "sha256": self.digest}

    def enter(self) -> str:
        """Adjust `sys.path` so that imports find these files and no namesakes, here and in workers.

        Returns the module name or path to load.
        """
        require(self.files, f"There is no {self.where} in {self.folder}.")
        is_file = self.where.endswith(".py")
        main_file = self.files[""]
        top_names = {name.partition(".")[0] for name in (*self.files, "" if is_file else self.where)} - {""}
        places = {top: path for top in top_names if (path := self.finder.find(top))}
        if is_file and main_file.stem.isidentifier():
            places.setdefault(main_file.stem, main_file)
        for top, path in places.items():
            if (root := str(_root(path))) not in sys.path:
                sys.path.append(root)  # last, so that it hides nothing but what has to be hidden
            importlib.invalidate_caches()
            if (
                (namesake := importable(top)) not in (None, path)
                and top not in sys.modules
                and not is_installed(namesake)
            ):
                sys.path.insert(0, root)
            if importable(top) != path and path.is_file():
                is_file = True
                require(
                    path == main_file and main_file.stem != "__init__",
                    f"{self.where} needs {path}, but another {top} is imported already. Start Python afresh.",
                )
        return str(main_file) if is_file else self.where

    def _is_user_module(self, module: str) -> bool:
        top = self.finder.find(module.partition(".")[0])
        return top is not None and not is_installed(top) and _root(top) in self.finder.roots


def _root(top: Path) -> Path:
    """The folder from which a top-level module or package is imported."""
    return top.parents[1] if top.stem == "__init__" else top.parent


def _contents(path: Path) -> Any:
    """What is hashed of a file: its syntax tree, or its bytes if it cannot be parsed."""
    with suppress(RecursionError):
        if (tree := parse(path)) is not UNREADABLE:
            return _shape(tree)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _shape(node: Any) -> Any:
    """Like `ast.dump`, but the same in every version of Python."""
    if isinstance(node, ast.AST):
        parts = ((name, part) for name, part in ast.iter_fields(node) if part is not None and part != [])
        return type(node).__name__, sorted((name, _shape(part)) for name, part in parts)
    return [_shape(part) for part in node] if isinstance(node, list) else node
