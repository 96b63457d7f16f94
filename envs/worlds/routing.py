"""PyBullet's calls, sent to the client of the world that makes them.

PyBullet has no setting for its default client. So while worlds run, and no longer, its module holds a `_Routed` in the
place of each function. A name that is copied meanwhile stays routed, and acts as the original outside a world.
"""

import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from curvrl.envs.worlds import clients
from curvrl.errors import require

_POSE = ("startPosX", "startPosY", "startPosZ", "startOrnX", "startOrnY", "startOrnZ", "startOrnW")
_routed: dict[str, Any] = {}
_depth = 0


@contextmanager
def routing() -> Iterator[None]:
    """Route PyBullet's calls, if it is loaded or from the moment that it is."""
    global _depth
    finder: Any = None
    if not _depth and "pybullet" in sys.modules:
        _replace(sys.modules["pybullet"])
    elif not _depth:
        sys.meta_path.insert(0, finder := _Finder())
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
        if not _depth and sys.modules.get("pybullet"):
            vars(sys.modules["pybullet"]).update(clients.originals)


def _replace(module: types.ModuleType | None) -> None:
    if module is None:  # its import is blocked
        return
    if not _routed:
        kinds = {"connect": _Connect, "disconnect": _Disconnect, "loadURDF": _Load, "setJointMotorControl": _Motor}
        clients.originals.update(
            {name: function for name, function in vars(module).items() if clients.needs_client(function)}
        )
        _routed.update({name: kinds.get(name, _Routed)(function) for name, function in clients.originals.items()})
    vars(module).update(_routed)


class _Finder:
    """Has PyBullet routed as soon as it is loaded, before `from pybullet import` can copy from it."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "pybullet":
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)
        if spec is not None:
            self._loader = spec.loader
            spec.loader = self
        return spec

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _depth:
            _replace(module)


class _Routed:
    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function
        self.__name__ = function.__name__
        self.__doc__ = function.__doc__
        self._client_position = sys.maxsize  # learned from the first call that passes the client by position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.BuiltinFunctionType  # BulletClient passes its id only to what inspect.isbuiltin accepts

    def __reduce__(self) -> tuple[Any, ...]:
        return _function, (self.__name__,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        world = clients.active
        if world is None or keywords.get("physicsClientId"):
            return self.__wrapped__(*arguments, **keywords)
        if len(arguments) == self._client_position:
            return self.__wrapped__(*arguments[:-1], arguments[-1] or _zero(world), **keywords)
        if "physicsClientId" in keywords:
            return self.__wrapped__(*arguments, **keywords | {"physicsClientId": _zero(world)})
        try:
            result = self.__wrapped__(*arguments, **keywords, physicsClientId=world.default)
        except TypeError as error:
            if "takes no keyword" in str(error) and not keywords:
                is_zero = world.default == 0 or (world.default == clients.NO_CLIENT and world.borrow())
                require(is_zero, f"pybullet.{self.__name__} is obsolete: it reaches only one world of a process.")
                return self.__wrapped__(*arguments)
            if keywords or f"({len(arguments) + 1} given)" not in str(error):
                raise
            if f"takes at most {len(arguments)} " not in str(error):
                return self.__wrapped__(*arguments)  # too many in any case, which it will say
            self._client_position = len(arguments)
            return self(*arguments)
        except sys.modules["pybullet"].error:
            if world.default != clients.NO_CLIENT or not world.borrow():
                raise
            return self(*arguments, **keywords)
        world.uses_default = True
        return result


def _zero(world: clients.Clients) -> int:
    """A 0 that the world was not given means its default."""
    if not world.opened or 0 in world.opened:
        return 0
    world.names_zero = True
    return world.default


class _Connect(_Routed):
    def __call__(self, *arguments: Any, **keywords: Any) -> int:
        client = self.__wrapped__(*arguments, **keywords)
        if client in clients.users:  # its last user disconnected out of our sight
            clients.users[client].remove(client)
        if clients.active is not None and client >= 0:
            clients.active.add(client)
        return client


class _Disconnect(_Routed):
    def __call__(self, physicsClientId: int | None = None) -> None:
        client = physicsClientId or 0
        world = clients.active
        # A named 0 is seldom this world's default: a finaliser of any other world's client may run in here.
        if world is not None and (physicsClientId is None or (client == 0 and world.names_zero)):
            client = world.default
            if client not in world.opened:  # none, or a borrowed one, which stays open
                return world.remove(client)
        self.__wrapped__(client)
        if client in clients.users:
            clients.users[client].remove(client)


class _Load(_Routed):
    """`loadURDF`, whose old forms give the pose number by number and take no client."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(("fileName", *_POSE), arguments, strict=False)) | keywords
        pose = [given.get(name) for name in _POSE[: len(given) - 1]]
        if len(pose) in (3, 7) and "fileName" in given and all(_is_number(value) for value in pose):
            return super().__call__(given["fileName"], pose[:3], pose[3:] or (0, 0, 0, 1))
        return super().__call__(*arguments, **keywords)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()


class _Motor(_Routed):
    """`setJointMotorControl`, which takes no client, through its successor."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if clients.active is None or len(arguments) not in (4, 5, 6, 8):
            return self.__wrapped__(*arguments, **keywords)
        module = sys.modules["pybullet"]
        mode = arguments[2]
        values = arguments[3:]
        names: tuple[str, ...] = ("force",)
        if mode != module.TORQUE_CONTROL and len(values) == 5:
            names = ("targetPosition", "targetVelocity", "force", "positionGain", "velocityGain")
        elif mode == module.POSITION_CONTROL:
            names = ("targetPosition", "force", "positionGain")
        elif mode == module.VELOCITY_CONTROL:
            names = ("targetVelocity", "force", "velocityGain")
        elif len(values) == 5:
            values = (0.0,)  # that form has no torque
        return _routed["setJointMotorControl2"](*arguments[:3], **dict(zip(names, values, strict=False)), **keywords)


def _function(name: str) -> Any:
    return getattr(importlib.import_module("pybullet"), name)
