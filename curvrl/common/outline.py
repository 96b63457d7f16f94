"""What Python files define and import, read from their text, so that none of them runs."""

import ast
import functools
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import curvrl

#: Stands for a compiled module, and for a file that is not Python.
UNREADABLE = ast.Module([], [])
#: The subpackages that a checkout has beside curvrl/, and where Python finds them.
_TOP_LEVEL = {name: Path(curvrl.__path__[-1], name) for name in ("agents", "envs", "tasks")}
_MAX_BYTES = 5_000_000
_MOST_STEPS = 300
_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


@dataclass(frozen=True)
class Definition:
    """A class or function in a module that has not been imported."""

    module: str
    node: ast.ClassDef | ast.FunctionDef


@dataclass(frozen=True)
class Outline:
    """A module is a dotted name, or the path of a .py file. `roots` are searched before Python's own path."""

    roots: tuple[Path, ...] = ()

    def find(self, module: str) -> Path | None:
        """Its file, or its folder if it is a package that has no `__init__.py`."""
        if module.endswith(".py"):
            with suppress(OSError):  # a name that is too long for a file
                return Path(module) if Path(module).is_file() else None
            return None
        top, *rest = module.split(".")
        if not all(part.isidentifier() for part in (top, *rest)):
            return None
        found = importable(top)
        if found is None or not is_installed(found):
            found = next((child for root in self.roots if (child := _child(root, top))), found)
        if top == "curvrl" and rest and rest[0] in _TOP_LEVEL:
            found = (_TOP_LEVEL[rest.pop(0)] / "__init__.py").resolve()
        for part in rest:
            if found is None or not (found.is_dir() or found.stem == "__init__"):
                return None
            found = _child(found if found.is_dir() else found.parent, part)
        return found

    def tree(self, module: str) -> ast.Module:
        return parse(path) if (path := self.find(module)) else UNREADABLE

    def imports(self, module: str) -> Iterator[str]:
        """The modules that it may import, also as an entry point in a string, with the packages that hold them."""
        for node in ast.walk(self.tree(module)):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{self._absolute(module, node)}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names = [entry[1]] if (entry := _ENTRY_POINT.fullmatch(node.value)) else []
            for name in names:
                yield from with_packages(name)

    def meanings(self, module: str, name: str, seen: set[tuple[str, str]] | None = None) -> Iterator[Any]:
        """What a dotted `name` may be: an object of a module that is imported already, or else a `Definition`."""
        seen = set() if seen is None else seen
        if not name or (module, name) in seen or len(seen) > _MOST_STEPS:
            return
        seen.add((module, name))
        if self.is_loaded(module):
            with suppress(AttributeError):
                yield functools.reduce(inspect.getattr_static, name.split("."), sys.modules[module])
                return
        head, dot, rest = name.partition(".")
        for node in _statements(self.tree(module)):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                yield Definition(module, node)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    if (alias.asname or alias.name.partition(".")[0]) == head:
                        yield from self.meanings(alias.name if alias.asname else head, rest, seen)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) in (head, "*"):
                        there = name if alias.name == "*" else alias.name + dot + rest
                        yield from self.meanings(self._absolute(module, node), there, seen)
            elif isinstance(node, ast.Assign) and head in map(_dotted, node.targets) and _dotted(node.value):
                yield from self.meanings(module, _dotted(node.value) + dot + rest, seen)
        if rest and not module.endswith(".py"):
            yield from self.meanings(f"{module}.{head}", rest, seen)

    def derives(self, meaning: Any, bases: Collection[str], seen: frozenset[Definition] = frozenset()) -> bool:
        """Whether it is a subclass of any of `bases`, each of which is `module.Class`."""
        if not isinstance(meaning, Definition):
            return inspect.isclass(meaning) and any(full_name(base) in bases for base in meaning.__mro__)
        if not isinstance(meaning.node, ast.ClassDef) or meaning in seen:
            return False
        parents = (parent for base in meaning.node.bases for parent in self.meanings(meaning.module, _dotted(base)))
        is_base = f"{meaning.module}.{meaning.node.name}" in bases
        return is_base or any(self.derives(parent, bases, seen | {meaning}) for parent in parents)

    def is_loaded(self, module: str) -> bool:
        file = getattr(sys.modules.get(module), "__file__", None)
        is_other = file and not is_installed(Path(file).resolve()) and Path(file).resolve() != self.find(module)
        return module in sys.modules and not is_other

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        path = self.find(module)
        package = module if path and path.stem == "__init__" else module.rpartition(".")[0]
        with suppress(ImportError):
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return ""


def importable(top: str) -> Path | None:
    """What `import top` would read. Only for a dotted name would Python import anything to find out."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            places = [str(spec.origin)] if spec.has_location else list(spec.submodule_search_locations or ())
            return Path(places[0] if places else Path(sysconfig.get_path("stdlib"), f"{top}.py")).resolve()
    return None


def is_installed(path: Path) -> bool:
    """Whether it is Python's, curvrl's, or a package's that pip has put in place."""
    return any(path.is_relative_to(folder) for folder in _libraries())


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def with_packages(module: str) -> list[str]:
    return [module.rsplit(".", cut)[0] for cut in range(module.count("."), -1, -1)]


def parse(path: Path) -> ast.Module:
    is_readable = path.suffix == ".py" and path.is_file() and path.stat().st_size <= _MAX_BYTES
    return _parsed(path.read_bytes()) if is_readable else UNREADABLE


@functools.lru_cache(maxsize=512)
def _parsed(text: bytes) -> ast.Module:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return UNREADABLE


@functools.cache
def _libraries() -> list[Path]:
    ours = Path(__file__).resolve().parents[1]
    pythons = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    packages = [folder for folder in (*site.getsitepackages(), site.getusersitepackages()) if "-packages" in folder]
    return [path.resolve() for path in (*map(Path, pythons + packages), ours, *_TOP_LEVEL.values())]


def _child(folder: Path, name: str) -> Path | None:
    with suppress(OSError):  # a name that is too long for a file
        for path in (folder / name / "__init__.py", folder / f"{name}.py"):
            if path.is_file():
                return path.resolve()
        return (folder / name).resolve() if (folder / name).is_dir() else None
    return None


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Those of the module itself, also under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _statements(child)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return _dotted(node.value)
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""
