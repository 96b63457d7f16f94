"""What `module:name` and `file.py:name` refer to, and the ids that a worker must be told of."""

import dataclasses
import hashlib
import importlib
import importlib.util
import json
import pickle
import sys
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from curvrl.errors import UserError, require


def load_module(name: str, purpose: str) -> ModuleType:
    """A module by its name, or by its path if that ends in `.py`."""
    require(
        name.endswith(".py") or (name and not name.startswith(".") and "/" not in name),
        f"Cannot load {purpose}: before the colon goes a module's name, or a path that ends in .py.",
    )
    try:
        return _load_file(Path(name).expanduser().resolve()) if name.endswith(".py") else importlib.import_module(name)
    except (ImportError, SyntaxError, gym.error.DependencyNotInstalled) as error:
        raise UserError(f"Cannot load {purpose}: {error}") from error


def find_callable(module: ModuleType, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if callable(found) else None


def callables(module: ModuleType) -> list[str]:
    return [name for name in dir(module) if not name.startswith("_") and callable(vars(module).get(name))]


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ImportError(f"there is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its neighbours, and for workers; last, so that it hides nothing
    importlib.invalidate_caches()
    with suppress(ValueError):  # a loaded module that has no spec
        known = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if known is not None and known.origin is not None and Path(known.origin).resolve() == path:
            return importlib.import_module(path.stem)
    # Another module has its name. Workers cannot import it under a made-up one, so its contents travel by value.
    name = "curvrl_file_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


class _Packed:
    """An entry point that is unpickled only if it is used, since that may import anything."""

    def __init__(self, creator: Any, keywords: dict[str, Any]) -> None:
        self._pickled = cloudpickle.dumps((load_env_creator(creator) if _is_local(creator) else creator, keywords))

    @cached_property
    def _contents(self) -> tuple[Any, dict[str, Any]]:
        creator, keywords = pickle.loads(self._pickled)
        return load_env_creator(creator) if isinstance(creator, str) else creator, keywords

    @property
    def metadata(self) -> dict[str, Any]:
        return self._contents[0].metadata

    def __call__(self, **options: Any) -> Any:
        creator, keywords = self._contents
        return creator(**keywords | options)


def portable_registry() -> list[EnvSpec]:
    """Gymnasium's registry, in a form that another process can read without importing anything."""
    specs = []
    for spec in gym.registry.values():
        with suppress(Exception):  # an id that cannot travel matters only if it is used, and is then unknown
            try:
                json.dumps(spec.kwargs)
                plain = spec.kwargs
                other = {}
            except TypeError:
                plain = {}
                other = spec.kwargs
            changes: dict[str, Any] = {
                field: _Packed(creator, other)
                for field in ("entry_point", "vector_entry_point")
                if (creator := getattr(spec, field)) and (other or callable(creator) or _is_local(creator))
            }
            specs.append(dataclasses.replace(spec, kwargs=plain, **changes))
    return specs


def adopt_registry(specs: list[EnvSpec]) -> None:
    gym.registry.update({spec.id: spec for spec in specs})
    warnings.filterwarnings("ignore", ".*Overriding environment")  # importing their modules registers them again


def _is_local(creator: Any) -> bool:
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return isinstance(creator, str) and creator.partition(":")[0] in by_value
