"""What Python keeps once for a process, kept once for each world: the global generators and PyBullet's client."""

import _random
import ctypes
import random
from typing import Any

import numpy as np

from curvrl.envs.worlds import clients

_STREAM = 0x636C  # keeps these streams apart from the one that Gymnasium derives from the same seed
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_FEW_BITS = np.random.PCG64(0)


def _state_bytes(generator: random.Random) -> memoryview:
    """The generator's own memory, which is plain numbers. `getstate` and `setstate` cost as much as a CartPole step."""
    size = _random.Random.__basicsize__ - object.__basicsize__
    return memoryview((ctypes.c_ubyte * size).from_address(id(generator) + object.__basicsize__)).cast("B")


_PYTHON_STATE = _state_bytes(_PYTHON)


def _spare_normal(bits: np.random.BitGenerator) -> float | None:
    """NumPy draws normals in pairs and keeps one, which a change of its `bits` discards."""
    _NUMPY._bit_generator = _FEW_BITS  # with the usual ones, `get_state` takes 20 times as long
    try:
        state = _NUMPY.get_state(legacy=False)
    finally:
        _NUMPY._bit_generator = bits
    return state["gauss"] if state["has_gauss"] else None


def _restore_numpy(bits: np.random.BitGenerator, spare: float | None) -> None:
    np.random.set_bit_generator(bits)  # type: ignore[attr-defined]
    if spare is not None:
        _NUMPY._bit_generator = _FEW_BITS
        try:
            _NUMPY.set_state({**_FEW_BITS.state, "has_gauss": 1, "gauss": spare})
        finally:
            _NUMPY._bit_generator = bits


class Scope:
    """Inside `with scope:`, the global generators of `random` and NumPy, and PyBullet's default client, are its own."""

    def __init__(self, seed: int | None = None) -> None:
        self.clients = clients.Clients()
        self._outer: list[tuple[Any, ...]] = []
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Call this from outside the scope."""
        python, numpy = np.random.SeedSequence(seed, spawn_key=(_STREAM,)).spawn(2)
        generator = random.Random(python.generate_state(4).tobytes())
        self._python, self._numpy = bytearray(_state_bytes(generator)), np.random.MT19937(numpy)

    def enter(self) -> None:
        """With `leave`, a quick way from one world to the next, inside a `with` that puts the caller's state back."""
        _PYTHON_STATE[:] = self._python
        _PYTHON.gauss_next = None
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]
        clients.active = self.clients

    def leave(self) -> None:
        self._python[:] = _PYTHON_STATE

    def __enter__(self) -> None:
        clients.install()
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._outer.append((_PYTHON_STATE.tobytes(), _PYTHON.gauss_next, clients.active, bits, _spare_normal(bits)))
        self.enter()

    def __exit__(self, *_: object) -> None:
        self.leave()
        _PYTHON_STATE[:], _PYTHON.gauss_next, clients.active, bits, spare = self._outer.pop()
        _restore_numpy(bits, spare)
        clients.install(self.clients)
