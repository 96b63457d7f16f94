"""A default PyBullet client for each world.

A PyBullet call that names no client goes to client 0, so worlds written that way would all move one robot.
"""

import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

from curvrl.envs.worlds.reach import Reached, names_client
from curvrl.errors import UserError, require

NO_CLIENT = -1
_MOST_CLIENTS = 1024  # PyBullet's own limit
_ARITHMETIC = (
    *("Quaternion", "computeViewMatrix", "computeProjectionMatrix", "multiplyTransforms", "invertTransform"),
    *("rotateVector", "getAPIVersion", "isNumpyEnabled"),
)


class CopiedName(UserError):
    """A call that cannot be routed would reach another's simulation."""

    def __str__(self) -> str:
        return (
            f"The environment would share another's PyBullet simulation, because it has its own name for {self.args[0]}"
            f", as `from pybullet import` gives. Write pybullet.{self.args[0]}, or pass physicsClientId by name."
        )


class Clients:
    """The connections that one world has opened.

    Attributes:
        copied: the functions that its code took from PyBullet before they could be routed. They reach only client 0.
    """

    def __init__(self) -> None:
        self.opened: set[int] = set()
        self.default = NO_CLIENT
        self.uses_default = self.names_zero = False
        self.is_batch = False  # of robots, among which a call has to choose
        self.copied: set[str] = set()
        self._earlier: set[int] = set()
        self._has_unseen = self._zero_is_taken = self._zero_was_free = False

    def add(self, client: int) -> None:
        self.opened.add(client)
        users[client] = self
        if self.default == NO_CLIENT:
            self.default = client

    def remove(self, client: int) -> None:
        self.opened.discard(client)
        if users.get(client) is self:
            del users[client]
        if self.default == client:
            self.default = NO_CLIENT

    def borrow(self) -> bool:
        """Let one world, and no second, use a connection that it did not open."""
        require(not self.is_batch, "Each PyBullet call of a batch of robots must pass its world's physicsClientId.")
        if self._has_unseen and self._zero_is_taken:
            raise CopiedName("connect")
        if _has_zero():
            require(
                users.setdefault(0, self) is self,
                "Several worlds would share one PyBullet simulation, because the environment uses a connection "
                "that it did not open. Call pybullet.connect in its __init__ or reset.",
            )
            self.default = 0
        return self.default == 0

    def read(self, reached: Iterable[Reached]) -> None:
        """Learn from what the world's code refers to. Call this inside its scope."""
        self.copied |= {value.__name__ for value, is_bare, _ in reached if is_bare and needs_client(value)}
        self._watch()
        if "connect" in self.copied and self._zero_is_taken and (unseen := _connected() - self._earlier - self.opened):
            if self.copied != {"connect"}:  # it has connected before we knew to watch
                for client in unseen:
                    originals["disconnect"](client)
            self._check_copied("connect")

    def begin(self) -> None:
        """Call this inside the scope, before the world is made."""
        self._earlier = _connected()

    def enter(self) -> None:
        self._zero_was_free = not _has_zero()
        self._zero_is_taken = not self._zero_was_free and users.get(0) is not self
        self._watch()

    def leave(self) -> None:
        if self.copied and self._zero_was_free and _has_zero():
            self.add(0)  # opened out of our sight

    def close(self) -> None:
        # Whoever names a client may still disconnect it, by which time its id could be another world's.
        uses_default = self.uses_default or self.copied - {"connect"}
        if uses_default and self.default in self.opened and originals["isConnected"](self.default):
            originals["disconnect"](self.default)
        for client in [*self.opened, self.default]:
            self.remove(client)
        self.copied = set()

    def _watch(self) -> None:
        if self.copied and self._zero_is_taken and sys.getprofile() is not _watch:
            if sys.getprofile() is not None:  # a profiler has the place, so we cannot wait to see which are called
                raise CopiedName(max(self.copied))
            sys.setprofile(_watch)

    def _check_copied(self, name: str) -> None:
        """Called before a copied function runs, while client 0 is not this world's."""
        if name == "connect" and self.copied == {"connect"}:
            self._has_unseen = True
        elif name == "connect" or self.opened:
            raise CopiedName(name)
        else:
            self.borrow()


active: Clients | None = None
originals: dict[str, Any] = {}
users: "weakref.WeakValueDictionary[int, Clients]" = weakref.WeakValueDictionary()


def needs_client(function: Any) -> bool:
    is_pybullets = type(function) is types.BuiltinFunctionType and function.__module__ == "pybullet"
    return is_pybullets and not any(part in function.__name__ for part in _ARITHMETIC)


def stop_watching() -> None:
    if sys.getprofile() is _watch:
        sys.setprofile(None)


def _watch(frame: types.FrameType, event: str, function: Any) -> None:
    """Python tells a profiler of each call of a C function, and drops the call if the profiler raises."""
    if event != "c_call" or active is None or not active._zero_is_taken or function.__name__ not in active.copied:
        return
    is_ours = frame.f_globals.get("__name__", "").startswith("curvrl.")
    if needs_client(function) and not is_ours and not names_client(frame.f_code, frame.f_lasti):
        active._check_copied(function.__name__)


def _connected() -> set[int]:
    return set(filter(originals["isConnected"], range(_MOST_CLIENTS))) if originals else set()


def _has_zero() -> bool:
    return bool(originals and originals["isConnected"](0))
