"""Loads what `module:name` and `file.py:name` refer to, and sends Gymnasium's registry to workers."""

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
    """The callable at the dotted `name` in `module`, or None."""
    target: Any = module
    for part in name.split("."):
        target = getattr(target, part, None)
    return target if callable(target) else None


def callables(module: ModuleType) -> list[str]:
    return [name for name in dir(module) if not name.startswith("_") and callable(vars(module).get(name))]


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ImportError(f"there is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its neighbours, and for workers; last, so that it hides nothing
    importlib.invalidate_caches()
    with suppress(ValueError):  # a loaded module that has no spec
        existing_spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if (
            existing_spec is not None
            and existing_spec.origin is not None
            and Path(existing_spec.origin).resolve() == path
        ):
            return importlib.import_module(path.stem)
    # Another module has its name. Workers cannot import it under a made-up one, so it is pickled by value.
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
        with suppress(Exception):  # an id that cannot be pickled is left out, and is unknown in workers
            try:
                json.dumps(spec.kwargs)
                json_kwargs = spec.kwargs
                pickled_kwargs = {}
            except TypeError:
                json_kwargs = {}
                pickled_kwargs = spec.kwargs
            changes: dict[str, Any] = {
                field: _Packed(creator, pickled_kwargs)
                for field in ("entry_point", "vector_entry_point")
                if (creator := getattr(spec, field)) and (pickled_kwargs or callable(creator) or _is_local(creator))
            }
            specs.append(dataclasses.replace(spec, kwargs=json_kwargs, **changes))
    return specs


def adopt_registry(specs: list[EnvSpec]) -> None:
    """In a worker: add the specs from `portable_registry` to Gymnasium's registry."""
    gym.registry.update({spec.id: spec for spec in specs})
    warnings.filterwarnings("ignore", ".*Overriding environment")  # importing their modules registers them again


def _is_local(creator: Any) -> bool:
    """Whether an entry point names a module that workers cannot import, so that it must be pickled by value."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return isinstance(creator, str) and creator.partition(":")[0] in by_value
