"""The user's own Python files behind a name: where they lie, what they hold, and how they come before others."""

import ast
import hashlib
import importlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from curvrl.common.outline import UNREADABLE, Outline, importable, is_installed, parse, with_packages
from curvrl.errors import UserError, require

#: On a cluster's node: the copies that stand for the files and folders of the machine that started the run.
STAND_INS: dict[str, Path] = {}


def here(path: str) -> Path:
    return STAND_INS.get(path, Path(path))


@dataclass(frozen=True)
class Code:
    """The file or module `where`, which stands before a name's colon, as it is seen from `folder`."""

    where: str
    folder: str

    @staticmethod
    def typed(where: str) -> "Code | None":
        """As it is seen from here. None for what is installed, or is nowhere."""
        if where.endswith(".py"):
            code = Code(where, str(Path.cwd()))
        elif where.partition(".")[0].isidentifier() and (top := importable(where.partition(".")[0])):
            code = Code(where, str(_root(top)))
        else:
            return None
        return code if code.files else None

    @cached_property
    def module(self) -> str:
        """For `outline`."""
        if not self.where.endswith(".py"):
            return self.where
        try:
            return str(STAND_INS.get(self.where) or (here(self.folder) / Path(self.where).expanduser()).resolve())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{self.where!r:.200} is no path: {error}") from None

    @cached_property
    def outline(self) -> Outline:
        beside = [Path(self.module).parent] if self.where.endswith(".py") else []
        return Outline((*beside, here(self.folder)))

    @cached_property
    def files(self) -> dict[str, Path]:
        """Its own file, under "", and by their names the modules in its folders that it imports, however indirectly."""
        own = self.outline.find(self.module)
        if own is None or not (self.where.endswith(".py") or self._is_own(self.where)):
            return {}
        files = {"": own}
        seen = {self.module}
        waiting = [
            *self.outline.imports(self.module),
            *([] if self.where.endswith(".py") else with_packages(self.where)),
        ]
        for name in waiting:
            if name not in seen and (path := self._is_own(name) and self.outline.find(name)):
                files[name] = path
                waiting += self.outline.imports(name)
            seen.add(name)
        return files

    @cached_property
    def digest(self) -> str:
        """Of what the files say: comments, layout and line ends do not count."""
        shapes = [(name, _contents(path)) for name, path in sorted(self.files.items()) if path.is_file()]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def origin(self) -> dict[str, str]:
        return {"folder": self.folder, "sha256": self.digest}

    def enter(self) -> str:
        """Have imports find these files and no others of their names, here and in workers. Gives what to load."""
        require(self.files, f"There is no {self.where} in {self.folder}.")
        is_file = self.where.endswith(".py")
        own = self.files[""]
        tops = {name.partition(".")[0] for name in (*self.files, "" if is_file else self.where)} - {""}
        places = {top: path for top in tops if (path := self.outline.find(top))}
        if is_file and own.stem.isidentifier():
            places.setdefault(own.stem, own)
        for top, path in places.items():
            if (root := str(_root(path))) not in sys.path:
                sys.path.append(root)  # last, so that it hides nothing but what has to be hidden
            importlib.invalidate_caches()
            if (other := importable(top)) not in (None, path) and top not in sys.modules and not is_installed(other):
                sys.path.insert(0, root)
            if importable(top) != path and path.is_file():
                is_file = True
                require(
                    path == own and own.stem != "__init__",
                    f"{self.where} needs {path}, but another {top} is imported already. Start Python afresh.",
                )
        return str(own) if is_file else self.where

    def _is_own(self, module: str) -> bool:
        top = self.outline.find(module.partition(".")[0])
        return top is not None and not is_installed(top) and _root(top) in self.outline.roots


def _root(top: Path) -> Path:
    """The folder from which a module or package of one word is imported."""
    return top.parents[1] if top.stem == "__init__" else top.parent


def _contents(path: Path) -> Any:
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
