"""What an environment's own code refers to, found by reading it: nothing is run or changed."""

import dis
import inspect
import itertools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_CONTAINERS = (list, tuple, set, dict, deque)
_DATA = (bool, int, float, str, bytes, np.ndarray)
_MOST_ITEMS = 100  # of a container, which may be a whole data set
_MOST_VALUES = 20_000


class _Names(NamedTuple):
    loaded: tuple[str, ...]
    imported: tuple[str, ...]
    without_client: frozenset[str]


class Reached(NamedTuple):
    value: Any
    is_bare: bool  # used anywhere but in a call that names a `physicsClientId`
    library: str | None  # the package that it is from, unless its code is read too


def reach(*roots: Any) -> Iterator[Reached]:
    """All that the roots hold or name, step by step, but not through installed packages other than their own."""
    root_packages = {_package(root) for root in roots} - {"builtins", "functools"}
    seen: dict[tuple[int, bool], Any] = {}
    waiting = [(root, True) for root in roots]
    while waiting and len(seen) < _MOST_VALUES:
        value, is_bare = waiting.pop()
        if (id(value), is_bare) not in seen:
            seen[id(value), is_bare] = value
            yield Reached(value, is_bare, None if _is_read(value, root_packages) else _package(value))
            waiting += (
                _named(value, root_packages) if type(value) is types.FunctionType else _held(value, root_packages)
            )


def _package(value: Any) -> str:
    if issubclass(type(value), types.ModuleType):
        return value.__name__.partition(".")[0]
    kind = value if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return (kind.__module__ or "builtins").partition(".")[0]


def _is_read(value: Any, root_packages: set[str]) -> bool:
    package = _package(value)
    if package == "curvrl" or (package in sys.stdlib_module_names and package not in root_packages):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in root_packages or package == "__main__" or not file.startswith(_LIBRARIES)


def _held(value: Any, root_packages: set[str]) -> list[tuple[Any, bool]]:
    kind = type(value)
    held: list[Any] = []
    if issubclass(kind, _CONTAINERS):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        held = [item for item in items if type(item) not in _DATA]
    elif kind is partial:
        held = [value.func, *value.args, *value.keywords.values()]
    elif kind in (types.MethodType, staticmethod, classmethod):
        held = [value.__func__]
    elif kind is property:
        held = [value.fget, value.fset]
    elif issubclass(kind, type):
        held = [item for parent in value.__mro__ if _is_read(parent, root_packages) for item in vars(parent).values()]
    elif _is_read(kind, root_packages) or kind is types.SimpleNamespace:
        held = [kind, *getattr(value, "__dict__", {}).values()]
    return [(item, True) for item in held]


def _named(function: types.FunctionType, root_packages: set[str]) -> list[tuple[Any, bool]]:
    if not _is_read(function, root_packages):
        return []
    names = _names(function.__code__)
    found = {name: function.__globals__[name] for name in names.loaded if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    values = [(value, name in names.without_client) for name, value in found.items()]
    values += [(value, True) for value in (*(function.__defaults__ or ()), *map(sys.modules.get, names.imported))]
    modules = {id(value): value for value, _ in values if inspect.ismodule(value)}
    waiting = list(modules.values())
    while waiting:
        members = vars(waiting.pop())
        for name in members.keys() & names.loaded:
            value = members[name]
            if type(value) is types.ModuleType and id(value) not in modules:
                waiting.append(modules.setdefault(id(value), value))
            else:
                values.append((value, name in names.without_client))
    return values


def names_client(code: types.CodeType, offset: int) -> bool:
    """Whether the instruction at this offset begins or makes a call that names a `physicsClientId`."""
    return _starts(code)[offset // 2] in _calls_with_client(code)


@cache
def _starts(code: types.CodeType) -> list[tuple[Any, Any]]:
    return [(line, column) for line, _, column, _ in code.co_positions()]


@cache
def _calls_with_client(code: types.CodeType) -> set[tuple[Any, Any]]:
    constants = [
        (instruction, code.co_consts[instruction.arg or 0])
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasconst
    ]
    naming = [
        instruction for instruction, value in constants if isinstance(value, tuple) and "physicsClientId" in value
    ]
    return {_starts(code)[instruction.offset // 2] for instruction in naming}


@cache
def _names(code: types.CodeType) -> _Names:
    loads = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname or instruction.opcode in dis.hasfree
    ]
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    imported = [instruction.argval for instruction in loads if instruction.opname == "IMPORT_NAME"]
    bare = frozenset(instruction.argval for instruction in loads if not names_client(code, instruction.offset))
    return _Names(
        (*code.co_names, *(name for nested in inner for name in nested.loaded)),
        (*imported, *(name for nested in inner for name in nested.imported)),
        bare.union(*(nested.without_client for nested in inner)),
    )
