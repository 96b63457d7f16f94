"""Gives each environment its own state of the global generators of `random` and NumPy."""

import random
import types
from contextlib import ExitStack
from typing import Any

import numpy as np

from curvrl.envs.worlds.clients import explain_missing_connection

_STREAM = 0x636C  # keeps these streams apart from the one that Gymnasium derives from the same seed
_numpy: Any = np.random  # its stubs lack the two functions for the bit generator

#: The scopes that are entered, the innermost last.
_entered: list["Scope"] = []
#: Whether other code shares this process, so that its generators must be saved. That costs ten CartPole steps.
has_caller = True


class Scope:
    """Inside `with scope:`, the global generators of `random` and NumPy are the scope's own.

    All of a user's environment code runs in one, so this is also where PyBullet's "Not connected" gets its remedy.

    Attributes:
        is_needed: False makes `with` do nothing, for Gymnasium's code and ours.
    """

    def __init__(self, seed: int | None = None, is_needed: bool = True, stream: int = 0) -> None:
        self._stream = _STREAM + stream  # a shard shares its first environment's seed, so it needs another stream
        self.is_needed = is_needed
        self._exits: list[ExitStack | None] = []
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Seed the scope's two generators. Call this from outside the scope."""
        python_seed, numpy_seed = np.random.SeedSequence(seed, spawn_key=(self._stream,)).spawn(2)
        generator = random.Random(python_seed.generate_state(4).tobytes())
        self._python_state = generator.getstate()
        self._next_draw = generator.getrandbits(32)  # what that state gives next, which `leave` compares with
        self._bit_generator = np.random.MT19937(numpy_seed)

    def enter(self) -> None:
        """Install this scope's state without saving the previous one.

        With `leave`, this switches quickly between environments. Use it inside a `with`, which restores the caller's
        state.
        """
        random.setstate(self._python_state)
        _numpy.set_bit_generator(self._bit_generator)

    def leave(self) -> None:
        """Save the state of `random`, if it has changed since `enter`."""
        # Reading the state is slow, so one extra draw first shows whether it has moved. That draw cannot show the use
        # of a cached Gaussian, so a state that had one is always read.
        drawn = random.getrandbits(32)
        if drawn != self._next_draw or self._python_state[2] is not None:
            version, words, spare = random.getstate()
            self._python_state = (version, (*words[:-1], words[-1] - 1), spare)  # rewound to before the extra draw
            self._next_draw = drawn

    def __enter__(self) -> None:
        if not self.is_needed:
            return self._exits.append(None)
        with ExitStack() as exits:
            if has_caller or _entered:
                exits.callback(random.setstate, random.getstate())
                exits.callback(_restore_numpy, _numpy.get_bit_generator(), np.random.get_state(legacy=False))
            self.enter()
            exits.callback(self.leave)
            _entered.append(self)
            exits.callback(_entered.pop)
            self._exits.append(exits.pop_all())

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if exits := self._exits.pop():
            exits.close()
            if error is not None:
                explain_missing_connection(error)


def is_known(value: Any) -> bool:
    """Whether a class or function is Gymnasium's or ours, which use no global generator and no default client."""
    kind = value if isinstance(value, type | types.FunctionType | types.MethodType) else type(value)
    return str(kind.__module__).partition(".")[0] in ("gymnasium", "curvrl")


def _restore_numpy(bits: np.random.BitGenerator, state: Any) -> None:
    _numpy.set_bit_generator(bits)
    if state["has_gauss"]:  # NumPy draws normals in pairs and caches one, which set_bit_generator discards
        np.random.set_state(state)
