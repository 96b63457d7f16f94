"""Gives each environment its own copy of process-wide state: global random generators and PyBullet's client."""

import random
import sys
import types
from contextlib import ExitStack
from typing import Any

import numpy as np

from curvrl.envs.worlds import clients
from curvrl.envs.worlds.reach import reach
from curvrl.envs.worlds.routing import routing

_STREAM = 0x636C  # keeps these streams apart from the one that Gymnasium derives from the same seed
#: The ids of the modules and functions that use the global generator of `random`, and of those that use NumPy's.
_PYTHON_RANDOM_IDS = {id(random), *(id(getattr(random, name)) for name in random.__all__ if name.islower())}
_NUMPY_RANDOM_IDS = {id(np.random), *(id(getattr(np.random, name)) for name in np.random.__all__ if name.islower())}
_NUMPY_RANDOM_IDS.discard(id(np.random.default_rng))
#: Libraries that use neither generator except through the functions above, and give no access to other libraries.
_SAFE_LIBRARIES = {None, *sys.stdlib_module_names, "numpy", "gymnasium", "curvrl"} - {"sys", "importlib"}
#: For an environment's first steps, both generators are always swapped, so that any draw is detected at once.
WATCHED_STEPS = 100
_numpy: Any = np.random  # its stubs lack the two functions for the bit generator

#: The scopes that are entered, the innermost last.
entered: list["Scope"] = []
#: Whether other code shares this process, so that its generators must be saved. That costs ten CartPole steps.
has_caller = True


class Scope:
    """Inside `with scope:`, the global generators of `random` and NumPy, and PyBullet's default client, are its own.

    Attributes:
        may_draw: whether the environment's code has drawn from `random`, or refers to a function that does.
        is_needed: False makes `with` do nothing, for code that is known to use none of the three.
    """

    def __init__(self, seed: int | None = None, is_needed: bool = True, stream: int = 0) -> None:
        self._stream = _STREAM + stream  # a shard shares its first environment's seed, so it needs another stream
        self.clients = clients.Clients()
        self.may_draw = False
        self.is_needed = is_needed
        self._looks_safe = True
        self._exits: list[ExitStack | None] = []
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Seed the scope's two generators. Call this from outside the scope."""
        python_seed, numpy_seed = np.random.SeedSequence(seed, spawn_key=(self._stream,)).spawn(2)
        self._sequence = numpy_seed
        generator = random.Random(python_seed.generate_state(4).tobytes())
        self._python_state = generator.getstate()
        self._next_draw = generator.getrandbits(32)  # what that state gives next, which `leave` compares with
        self._bit_generator = np.random.MT19937(numpy_seed)

    def read(self, *roots: Any) -> None:
        """Inspect the code of `roots` for uses of the global generators and PyBullet. Call this inside the scope."""
        reached = list(reach(*roots))
        self.may_draw |= any(id(reference.value) in _PYTHON_RANDOM_IDS for reference in reached)
        self._looks_safe &= not any(
            id(reference.value) in _NUMPY_RANDOM_IDS or reference.library not in _SAFE_LIBRARIES
            for reference in reached
        )
        self.clients.read(reached)
        self.is_needed |= self.may_draw or not self._looks_safe

    def settle(self) -> None:
        """Turn the scope off if the code has drawn nothing, and refers to no generator and no unknown library."""
        if self._looks_safe and not self.may_draw and not self.clients.opened:
            current = self._bit_generator.state["state"]
            initial = np.random.MT19937(self._sequence).state["state"]
            self.is_needed = current["pos"] != initial["pos"] or not np.array_equal(current["key"], initial["key"])

    def enter(self, with_random: bool) -> None:
        """Install this scope's state without saving the previous one.

        With `leave`, this switches quickly between environments. Use it inside a `with`, which restores the caller's
        state. `with_random` also swaps the state of `random`.
        """
        if with_random:
            random.setstate(self._python_state)
        _numpy.set_bit_generator(self._bit_generator)
        clients.active = self.clients
        if self.clients.copied:
            self.clients.enter()

    def leave(self, with_random: bool) -> None:
        """Save the state that has changed since `enter`."""
        # Reading the state is slow, so one extra draw first shows whether it has moved. That draw cannot show the use
        # of a cached Gaussian, so a state that had one is always read.
        if with_random and ((drawn := random.getrandbits(32)) != self._next_draw or self._python_state[2] is not None):
            version, words, spare = random.getstate()
            self._python_state = (version, (*words[:-1], words[-1] - 1), spare)  # rewound to before the extra draw
            self._next_draw = drawn
            self.may_draw = True
        if self.clients.copied:
            self.clients.leave()

    def __enter__(self) -> None:
        if not self.is_needed:
            return self._exits.append(None)
        with ExitStack() as exits:
            exits.enter_context(routing())
            exits.callback(setattr, clients, "active", clients.active)
            if not entered:
                exits.callback(clients.stop_watching)
            if has_caller or entered:
                exits.callback(random.setstate, random.getstate())
                exits.callback(_restore_numpy, _numpy.get_bit_generator(), np.random.get_state(legacy=False))
            self.clients.enter()
            self.enter(with_random=True)
            exits.callback(self.leave, with_random=True)
            entered.append(self)
            exits.callback(entered.pop)
            self._exits.append(exits.pop_all())

    def __exit__(self, *_: object) -> None:
        if exits := self._exits.pop():
            exits.close()


def is_known(value: Any) -> bool:
    """Whether a class or function is Gymnasium's or ours, which use no global generator and no default client."""
    kind = value if isinstance(value, type | types.FunctionType | types.MethodType) else type(value)
    return str(kind.__module__).partition(".")[0] in ("gymnasium", "curvrl")


def _restore_numpy(bits: np.random.BitGenerator, state: Any) -> None:
    _numpy.set_bit_generator(bits)
    if state["has_gauss"]:  # NumPy draws normals in pairs and caches one, which set_bit_generator discards
        np.random.set_state(state)
