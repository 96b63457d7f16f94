"""What Python keeps once for a process, kept once for each world: the global generators and PyBullet's client."""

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
#: The ids of what reaches the global generator of `random`, and of what reaches NumPy's.
_PYTHONS = {id(random), *(id(getattr(random, name)) for name in random.__all__ if name.islower())}
_NUMPYS = {id(np.random), *(id(getattr(np.random, name)) for name in np.random.__all__ if name.islower())}
_NUMPYS.discard(id(np.random.default_rng))
#: Libraries that draw from neither unless they are asked to by name, and cannot be asked for another library.
_TAME = {None, *sys.stdlib_module_names, "numpy", "gymnasium", "curvrl"} - {"sys", "importlib"}
#: Until a world has made these steps, all that it draws is seen at once.
WATCHED_STEPS = 100
_numpy: Any = np.random  # its stubs lack the two functions for the bit generator

#: The scopes that are entered, the innermost last.
entered: list["Scope"] = []
#: Whether anything but worlds runs in this process. Saving its generators takes as long as ten CartPole steps.
has_caller = True


class Scope:
    """Inside `with scope:`, the global generators of `random` and NumPy, and PyBullet's default client, are its own.

    Attributes:
        may_draw: whether its code has drawn from `random`, or names a function that does.
        is_needed: False makes `with` do nothing, for code that is known to use none of the three.
    """

    def __init__(self, seed: int | None = None, is_needed: bool = True, stream: int = 0) -> None:
        self._stream = _STREAM + stream  # a shard has the seed of its first world
        self.clients = clients.Clients()
        self.may_draw = False
        self.is_needed = is_needed
        self._is_tame = True
        self._exits: list[ExitStack | None] = []
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Call this from outside the scope."""
        python, numpy = np.random.SeedSequence(seed, spawn_key=(self._stream,)).spawn(2)
        self._sequence = numpy
        generator = random.Random(python.generate_state(4).tobytes())
        self._python, self._next, self._bits = generator.getstate(), generator.getrandbits(32), np.random.MT19937(numpy)

    def read(self, *roots: Any) -> None:
        """Learn from the code of these objects what they use. Call this inside the scope."""
        reached = list(reach(*roots))
        self.may_draw |= any(id(own.value) in _PYTHONS for own in reached)
        self._is_tame &= not any(id(own.value) in _NUMPYS or own.library not in _TAME for own in reached)
        self.clients.read(reached)
        self.is_needed |= self.may_draw or not self._is_tame

    def settle(self) -> None:
        """Do nothing from now on, if its code has not drawn, and shows no way to a generator or to another library."""
        if self._is_tame and not self.may_draw and not self.clients.opened:
            now = self._bits.state["state"]
            then = np.random.MT19937(self._sequence).state["state"]
            self.is_needed = now["pos"] != then["pos"] or not np.array_equal(now["key"], then["key"])

    def enter(self, with_random: bool) -> None:
        """With `leave`, a quick way from one world to the next, inside a `with` that puts the caller's state back."""
        if with_random:
            random.setstate(self._python)
        _numpy.set_bit_generator(self._bits)
        clients.active = self.clients
        if self.clients.copied:
            self.clients.enter()

    def leave(self, with_random: bool) -> None:
        # Reading the state is slow, so one more draw first shows whether it has moved. A spare normal goes unseen.
        if with_random and ((drawn := random.getrandbits(32)) != self._next or self._python[2] is not None):
            version, words, spare = random.getstate()
            self._python, self._next = (version, (*words[:-1], words[-1] - 1), spare), drawn  # as before that draw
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
    if state["has_gauss"]:  # NumPy draws normals in pairs and keeps one, which a change of its bits discards
        np.random.set_state(state)
