"""Whether a name or an option that nobody typed is what it is given for. It is judged before anything is imported."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from curvrl.common.outline import Definition, Outline, full_name
from curvrl.envs.making.entries import Entry
from curvrl.envs.making.names import find_callable, load_module
from curvrl.envs.making.origins import Code
from curvrl.envs.worlds.base import Worlds

_BASES = {
    "env": [full_name(kind) for kind in (gym.Env, VectorEnv, Worlds)],
    "wrappers": [full_name(gym.Wrapper)],
    "provider": ["curvrl.providers.base.Provider"],
    "critic_provider": ["curvrl.providers.base.Provider"],
}
_ABOUT_ENVIRONMENTS = {"gymnasium", "curvrl.envs", "envpool"}
_MOST_MODULES = 200
_PLACE = re.compile(r"file|folder|path|dir$")


def is_class_or_id(entry: Entry, code: Code | None) -> bool:
    """The module is imported, and asked again, only if its text says so."""
    outline, module = _outline(entry, code)
    bases = _BASES[entry.setting]
    is_loaded = outline.is_loaded(module)
    is_class = any(
        outline.derives(meaning, bases) and (is_loaded or _is_its_own(meaning, module))
        for meaning in outline.meanings(module, entry.name)
    )
    may_be_id = entry.setting == "env" and not any(outline.meanings(module, entry.name))
    if "__main__" in module or not (is_class or (may_be_id and (is_loaded or _registers(outline, module)))):
        return False
    loaded = load_module(code.enter() if code else entry.where, repr(entry.text))
    found = find_callable(loaded, entry.name)
    return (entry.setting == "env" and (entry.name in gym.registry or not found)) or outline.derives(found, bases)


def is_maker(entry: Entry, code: Code | None) -> bool:
    """Whether it is a function that returns something, in a module about environments; `make...`, if installed."""
    outline, module = _outline(entry, code)
    if entry.setting.endswith("provider") or "__main__" in module or "." in entry.name:
        return False
    if code is None:
        return entry.name.startswith("make") and _is_about_environments(outline, module)
    return _is_about_environments(outline, module) and any(
        isinstance(node, ast.FunctionDef)
        and node.name == entry.name
        and any(isinstance(inner, ast.Return) and inner.value for inner in ast.walk(node))
        for path in code.files.values()
        for node in outline.tree(str(path)).body
    )


def is_plain_option(entry: Entry, name: Any) -> bool:
    """Not if it names code, which an environment may load, or a place, which a wrapper such as RecordVideo writes."""
    value = entry.options[name]
    is_wrapper = entry.setting == "wrappers" or entry.where.startswith(("gymnasium.wrappers", "stable_baselines3"))
    if is_wrapper and isinstance(value, str) and _PLACE.search(str(name)):
        return False
    texts = [*_texts(name), *_texts(value)]
    return not any("entry_point" in text or _names_code(text) for text in texts if texts[1:])


def _outline(entry: Entry, code: Code | None) -> tuple[Outline, str]:
    return (code.outline, code.module) if code else (Outline(), entry.where)


def _is_its_own(meaning: Any, module: str) -> bool:
    """A script that only imports an environment is not about it."""
    home = meaning.module if isinstance(meaning, Definition) else meaning.__module__
    return home == module if module.endswith(".py") else _top(home) == _top(module)


def _registers(outline: Outline, module: str) -> bool:
    """Whether it, or a module of its package that it imports, calls Gymnasium's `register`."""
    for reached_module in _reached(outline, module, within=_top(module)):
        calls = (node.func for node in ast.walk(outline.tree(reached_module)) if isinstance(node, ast.Call))
        names = {getattr(called, "attr", getattr(called, "id", "")) for called in calls}
        if names & {"register", "register_envs"} and "gymnasium" in outline.imports(reached_module):
            return True
    return False


def _is_about_environments(outline: Outline, module: str) -> bool:
    return not _ABOUT_ENVIRONMENTS.isdisjoint(_reached(outline, module))


def _reached(outline: Outline, module: str, within: str | None = None) -> Iterator[str]:
    """It, and the modules that it imports, the nearest first. Python's own are never about environments."""
    found = [module]
    for current in found:
        yield current
        for name in outline.imports(current) if len(found) < _MOST_MODULES else ():
            is_near = within in (None, _top(name)) and _top(name) not in sys.stdlib_module_names
            if is_near and name not in found and outline.find(name):
                found.append(name)


def _names_code(text: str) -> bool:
    """`module:name`, `file.py:name`, or `module.function`."""
    where, colon, _ = text.strip().partition(":")
    outline = Outline()
    if colon:
        return where.endswith(".py") or (outline.find(where) is not None and "://" not in text)
    module, _, name = where.partition(".")
    if not re.fullmatch(r"\w+(\.\w+){1,10}", where):
        return False
    return any(isinstance(meaning, Definition) or callable(meaning) for meaning in outline.meanings(module, name))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _top(module: str) -> str:
    return module if module.endswith(".py") else module.partition(".")[0]
