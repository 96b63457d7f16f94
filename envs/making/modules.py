"""Finds a module's file, and the modules that it imports, without running it."""

import ast
import functools
import importlib.util
import re
import site
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import curvrl

#: Stands for a compiled module, and for a file that is not Python.
UNREADABLE = ast.Module([], [])
#: The subpackages that a checkout has beside curvrl/, and where Python finds them.
_TOP_LEVEL = {name: Path(curvrl.__path__[-1], name) for name in ("agents", "envs", "tasks")}
_MAX_BYTES = 5_000_000
_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


@dataclass(frozen=True)
class ModuleFinder:
    """Finds modules, given by dotted name or by the path of a .py file, in `roots` and then on `sys.path`."""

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

    def imports(self, module: str) -> Iterator[str]:
        """The modules that it may import, also as an entry point in a string, with the packages that hold them."""
        path = self.find(module)
        for node in ast.walk(parse(path) if path else UNREADABLE):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{self._absolute(module, node)}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names = [entry[1]] if (entry := _ENTRY_POINT.fullmatch(node.value)) else []
            for name in names:
                yield from with_packages(name)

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


def with_packages(module: str) -> list[str]:
    """For "a.b.c", the list of "a", "a.b" and "a.b.c"."""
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
    ours = Path(curvrl.__file__).resolve().parent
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
