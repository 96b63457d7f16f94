"""A default PyBullet client for each world.

A PyBullet call that names no client goes to client 0, so worlds written that way would all move one robot.
`install` puts a `_Routed` in the place of each function. Outside a world it changes nothing.
"""

import gc
import importlib
import sys
import types
import weakref
from typing import Any

from curvrl.errors import require

_NO_CLIENT = -1
_ARITHMETIC = (
    *("Quaternion", "computeViewMatrix", "computeProjectionMatrix", "multiplyTransforms", "invertTransform"),
    *("rotateVector", "getAPIVersion", "isNumpyEnabled"),
)


class Clients:
    """The connections that one world has opened."""

    def __init__(self) -> None:
        self.opened: set[int] = set()
        self.default = _NO_CLIENT
        self.uses_default = self.names_zero = False
        self.is_batch = False  # of robots, among which a call has to choose

    def add(self, client: int) -> None:
        self.opened.add(client)
        _users[client] = self
        if self.default == _NO_CLIENT:
            self.default = client

    def remove(self, client: int) -> None:
        self.opened.discard(client)
        if _users.get(client) is self:
            del _users[client]
        if self.default == client:
            self.default = _NO_CLIENT

    def borrow(self) -> bool:
        """Let one world, and no second, use a connection that it did not open."""
        require(not self.is_batch, "Each PyBullet call of a batch of robots must pass its world's physicsClientId.")
        if originals["isConnected"](0):
            require(
                _users.setdefault(0, self) is self,
                "Several worlds would share one PyBullet simulation, because the environment uses a connection "
                "that it did not open. Call pybullet.connect in its __init__ or reset.",
            )
            self.default = 0
        return self.default == 0

    def close(self) -> None:
        # Whoever names a client may still disconnect it, by which time its id could be another world's.
        if self.uses_default and self.default in self.opened and originals["isConnected"](self.default):
            originals["disconnect"](self.default)
        for client in [*self.opened, self.default]:
            self.remove(client)


active: Clients | None = None
originals: dict[str, Any] = {}
_users: "weakref.WeakValueDictionary[int, Clients]" = weakref.WeakValueDictionary()


class _Routed:
    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = function, function.__name__, function.__doc__
        self._client_position = sys.maxsize  # learned from the first call that passes the client by position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.BuiltinFunctionType  # BulletClient passes its id only to what inspect.isbuiltin accepts

    def __reduce__(self) -> tuple[Any, ...]:
        return _function, (self.__name__,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        world = active
        if world is None or len(arguments) >= self._client_position or keywords.get("physicsClientId"):
            return self.__wrapped__(*arguments, **keywords)
        if "physicsClientId" in keywords:  # a 0 that the world was not given means its default
            if world.opened and 0 not in world.opened:
                keywords["physicsClientId"], world.names_zero = world.default, True
            return self.__wrapped__(*arguments, **keywords)
        try:
            result = self.__wrapped__(*arguments, **keywords, physicsClientId=world.default)
        except TypeError as error:
            if "physicsClientId" not in str(error) and "takes at most" not in str(error):
                raise
            result = self.__wrapped__(*arguments, **keywords)
            self._client_position = len(arguments)
            return result
        except sys.modules["pybullet"].error:
            if world.default != _NO_CLIENT or not world.borrow():
                raise
            return self(*arguments, **keywords)
        world.uses_default = True
        return result


class _Connect(_Routed):
    def __call__(self, *arguments: Any, **keywords: Any) -> int:
        client = self.__wrapped__(*arguments, **keywords)
        if client in _users:  # its last user disconnected out of our sight
            _users[client].remove(client)
        if active is not None and client >= 0:
            active.add(client)
        return client


class _Disconnect(_Routed):
    def __call__(self, physicsClientId: int | None = None) -> None:
        client = physicsClientId or 0
        # A named 0 is seldom this world's default: a finaliser of any other world's client may run in here.
        if active is not None and (physicsClientId is None or (client == 0 and active.names_zero)):
            client = active.default
            if client not in active.opened:  # none, or a borrowed one, which stays open
                return active.remove(client)
        self.__wrapped__(client)
        if client in _users:
            _users[client].remove(client)


def install(importer: Clients | None = None) -> None:
    """Route PyBullet's calls, if it is loaded. `importer` is a world that may have just loaded it and connected."""
    module = sys.modules.get("pybullet")
    if originals or module is None:
        return
    originals.update({name: own for name, own in vars(module).items() if type(own) is types.BuiltinFunctionType})
    kinds = {"connect": _Connect, "disconnect": _Disconnect}
    routed = {
        id(function): kinds.get(name, _Routed)(function)
        for name, function in originals.items()
        if not any(part in name for part in _ARITHMETIC)
    }
    # `from pybullet import ...` has copied functions into other namespaces.
    namespaces = {id(own.__globals__): own.__globals__ for own in gc.get_objects() if type(own) is types.FunctionType}
    for namespace in [vars(module), *namespaces.values()]:
        namespace.update({name: routed[id(own)] for name, own in list(namespace.items()) if id(own) in routed})
    if importer is not None and originals["isConnected"](0):
        importer.add(0)


def _function(name: str) -> Any:
    return getattr(importlib.import_module("pybullet"), name)
