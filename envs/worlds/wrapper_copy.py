"""A copy of one wrapper, which can be tried out while the environment stays as it is."""

import copy
import inspect
import io
import itertools
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SPACES = ("action_space", "observation_space", "single_action_space", "single_observation_space")


class Trial:
    """
    Attributes:
        wrapper: the copy. Beneath it is a stand-in, which has the environment's spaces and none of its state.
        actions: those that the stand-in was stepped with.
    """

    def __init__(self, layer: Any) -> None:
        self.actions: list[Any] = []
        self._layer = layer
        self._kept: list[Any] = []
        self._generators: list[tuple[Any, Any]] = []
        kind = type(layer)
        for generator in (random, np.random, *_named_generators(kind)):
            self._watch(generator)
        if hasattr(kind, "__del__"):
            kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
        self.wrapper: Any = object.__new__(kind)
        self.wrapper.__dict__.update({name: self._copy(value) for name, value in vars(layer).items()})

    def has_drawn(self) -> bool:
        """Whether the copy has used a random generator."""
        return any(pickle.dumps(_state(generator)) != pickle.dumps(state) for generator, state in self._generators)

    def _restore(self) -> None:
        for generator, state in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)

    def _watch(self, generator: Any) -> Any:
        self._generators.append((generator, _state(generator)))
        return generator

    def _copy(self, value: Any) -> Any:
        """Unlike `deepcopy`, pickling also copies what a lambda has enclosed."""
        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": lambda _, part: self._keep(part)})
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, index: self._kept[index]})
        try:
            pickler(file).dump(value)
            return unpickler(io.BytesIO(file.getvalue())).load()
        except Exception:
            return _Absent()

    def _keep(self, value: Any) -> int | None:
        """The place of what takes the value's place in the copy, or None to copy it."""
        is_part = isinstance(self._layer, VectorWrapper) and value is vars(self._layer).get("wrapper", self)
        if isinstance(value, type | types.ModuleType):
            kept: Any = value
        elif value is self._layer:
            kept = self.wrapper
        elif isinstance(value, gym.Env | VectorEnv) and not is_part:
            kept = _StandIn(value, self)
        elif isinstance(value, _GENERATORS):
            kept = self._watch(copy.deepcopy(value))
        elif hasattr(type(value), "__del__"):  # the end of a copy would close what the original holds
            kept = _Absent()
        else:
            return None
        self._kept.append(kept)
        return len(self._kept) - 1


@contextmanager
def trying(layer: Any) -> Iterator[Trial]:
    trial = Trial(layer)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield trial
    finally:
        trial._restore()


class _Absent:
    """In the place of what cannot be copied. Any use of it fails."""


class _StandIn:
    def __init__(self, env: Any, trial: Trial) -> None:
        self._env = env
        self._trial = trial

    def __getattr__(self, name: str) -> Any:
        if name in ("env", "unwrapped"):
            value: Any = _StandIn(getattr(self._env, name), self._trial)
        elif name == "np_random":
            value = self._trial._watch(np.random.default_rng(0))
        elif name in (*_SPACES, "num_envs", "metadata"):
            value = self._trial._copy(getattr(self._env, name))
        else:  # not an AttributeError, which `getattr` with a default would hide
            raise LookupError(f"{name} may change as the environment runs.")
        setattr(self, name, value)
        return value

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self._trial.actions.append(copy.deepcopy(action))
        shape = (self.num_envs,) if isinstance(self._env, VectorEnv) else ()
        return self._observation(), np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), {}

    def _observation(self) -> Any:
        if "_seen" not in vars(self):
            space = copy.deepcopy(self._env.observation_space)
            space.seed(0)
            self._seen = itertools.cycle([space.sample() for _ in range(3)])
        return next(self._seen)


def _named_generators(kind: type) -> list[Any]:
    """The generators that a class or its methods name, and that its copy therefore shares."""
    values = [value for parent in kind.__mro__ for value in vars(parent).values()]
    for method in [value for value in values if inspect.isfunction(value)]:
        values += [method.__globals__.get(name) for name in method.__code__.co_names]
        with suppress(ValueError):  # an empty cell
            values += [cell.cell_contents for cell in method.__closure__ or ()]
    return [value for value in values if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
