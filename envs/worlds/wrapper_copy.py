"""A copy of one wrapper around a stub of its environment, which can be called while the real ones stay as they are."""

import copy
import io
import itertools
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from curvrl.envs.worlds.chains import is_sb3

_CONSTANT_ATTRIBUTES = (
    *("action_space", "observation_space", "single_action_space", "single_observation_space"),
    *("num_envs", "metadata", "render_mode", "spec"),
)


class WrapperCopy:
    """A deep copy of a wrapper, in which a `_StubEnv` replaces each reference to an environment.

    Attributes:
        wrapper: the copy. An attribute that cannot be copied, such as a file or a socket, fails when it is used.
        received: the actions that the stubs were stepped with.
    """

    def __init__(self, layer: Any) -> None:
        self.received: list[Any] = []
        self._layer = layer
        self._replacements: list[Any] = []
        wrapper_class = type(layer)
        if hasattr(wrapper_class, "__del__"):
            wrapper_class = type(wrapper_class.__name__, (wrapper_class,), {"__del__": lambda _: None})
        self.wrapper: Any = object.__new__(wrapper_class)
        vars(self.wrapper).update({name: self._copy(value) for name, value in vars(layer).items()})

    def random_state(self) -> bytes:
        """The state of the global random generators, and of those among the copy's attributes."""
        generator_classes = (np.random.Generator, np.random.RandomState, random.Random)
        generators = [value for value in vars(self.wrapper).values() if isinstance(value, generator_classes)]
        return pickle.dumps((random.getstate(), np.random.get_state(), generators))

    def _copy(self, value: Any) -> Any:
        """Copy by pickling, which unlike `deepcopy` reaches an environment in a lambda's closure."""
        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": lambda _, part: self._replace(part)})
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, i: self._replacements[i]})
        try:
            pickler(file).dump(value)
            return unpickler(io.BytesIO(file.getvalue())).load()
        except Exception:
            return object()

    def _replace(self, value: Any) -> int | None:
        """The index of the value's replacement in `_replacements`, or None if it is to be copied."""
        if isinstance(self._layer, VectorWrapper) and value is vars(self._layer).get("wrapper", self):
            return None  # the single-environment wrapper that a vector wrapper applies to each row
        if isinstance(value, type | types.ModuleType):
            replacement: Any = value
        elif value is self._layer:
            replacement = self.wrapper
        elif isinstance(value, gym.Env | VectorEnv) or is_sb3(value, "VecEnv"):
            replacement = _StubEnv(value, self.received)
        elif hasattr(type(value), "__del__"):  # a copy's finaliser would close what the original holds
            replacement = object()
        else:
            return None
        self._replacements.append(replacement)
        return len(self._replacements) - 1


@contextmanager
def copied(layer: Any) -> Iterator[WrapperCopy]:
    """Yield a copy of the wrapper `layer`. Warnings are silenced, and the global random generators are restored."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield WrapperCopy(layer)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _StubEnv:
    """Has an environment's spaces and none of its state. It records actions, and returns random observations."""

    def __init__(self, env: Any, received: list[Any]) -> None:
        self._env = env
        self._received = received

    def __getattr__(self, name: str) -> Any:
        if name in ("env", "unwrapped"):
            value = _StubEnv(getattr(self._env, name), self._received)
        elif name in _CONSTANT_ATTRIBUTES:
            value = copy.deepcopy(getattr(self._env, name))
        else:  # not an AttributeError, which `getattr` with a default would hide
            raise LookupError(f"{name} may change as the environment runs.")
        setattr(self, name, value)
        return value

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return next(self._observations), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self.step_async(action)
        shape = (self.num_envs,) if isinstance(self._env, VectorEnv) else ()
        return next(self._observations), np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), {}

    def step_async(self, action: Any) -> None:
        self._received.append(copy.deepcopy(action))

    @cached_property
    def _observations(self) -> Iterator[Any]:
        self.observation_space.seed(0)
        return itertools.cycle([self.observation_space.sample() for _ in range(3)])
