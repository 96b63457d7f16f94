"""What PyBullet's public functions show of this process's connections.

A PyBullet call that names no client goes to the default client, whose id is 0, and a new connection gets the lowest
free id. So while 0 is free, such a call raises an error and can reach nobody's simulation.
"""

import importlib
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from curvrl.errors import UserError

DEFAULT_CLIENT = 0
_MAX_CLIENTS = 1024  # PyBullet's limit

#: The connections of curvrl's robots, whose calls all pass the id.
robot_clients: set[int] = set()


class SharedClient(UserError):
    """An environment may use the default client, in a process where that is not its alone."""


class NotConnected(UserError):
    """An environment has called a client that is not connected."""


def is_default_taken() -> bool:
    pybullet = sys.modules.get("pybullet")
    return pybullet is not None and bool(pybullet.isConnected(DEFAULT_CLIENT))


def open_clients() -> set[int]:
    """The ids of all connections but those of curvrl's robots."""
    pybullet = sys.modules.get("pybullet")
    return set() if pybullet is None else set(filter(pybullet.isConnected, range(_MAX_CLIENTS))) - robot_clients


def explain_missing_connection(error: BaseException) -> None:
    """If `error` is PyBullet's "Not connected", raise a `NotConnected` that gives the remedies."""
    pybullet = sys.modules.get("pybullet")
    if pybullet is not None and isinstance(error, pybullet.error) and "Not connected" in str(error):
        raise NotConnected(
            "A PyBullet call of the environment went to a client that is not connected. Call pybullet.connect in the "
            "environment's __init__ or reset, not in your script, and pass its physicsClientId in every call. In a "
            "RobotWorlds, that is self.clients[index]."
        ) from error


@contextmanager
def default_reserved() -> Iterator[None]:
    """Hold the default client if it is free, so that connections that are opened meanwhile leave it free."""
    if is_default_taken():
        yield
        return
    pybullet = importlib.import_module("pybullet")
    pybullet.connect(pybullet.DIRECT)
    try:
        yield
    finally:
        if is_default_taken():
            pybullet.disconnect(DEFAULT_CLIENT)


@contextmanager
def default_forbidden() -> Iterator[None]:
    """As `default_reserved`, and raise `SharedClient` if the reserved client is sent any command meanwhile."""
    if is_default_taken():
        yield
        return
    with tempfile.TemporaryDirectory() as folder, default_reserved():
        idle_log = Path(folder, "idle")
        log = Path(folder, "log")
        with _logging_commands(idle_log):
            pass
        try:
            with _logging_commands(log):
                yield
        finally:  # also after an error, which the misdirected command may have caused
            if not is_default_taken() or log.stat().st_size != idle_log.stat().st_size:
                raise SharedClient("The environment makes PyBullet calls without a physicsClientId. Pass it in all.")


@contextmanager
def _logging_commands(path: Path) -> Iterator[None]:
    """Have the default client write each command that it gets to a file."""
    pybullet = sys.modules["pybullet"]
    logger = pybullet.startStateLogging(pybullet.STATE_LOGGING_ALL_COMMANDS, str(path))
    try:
        yield
    finally:
        if is_default_taken():
            pybullet.stopStateLogging(logger)
