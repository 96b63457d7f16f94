"""Notices when the environments of one process connect to PyBullet where they might share a simulation."""

import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Literal

import gymnasium as gym

from curvrl.envs.worlds import isolation
from curvrl.envs.worlds.clients import DEFAULT_CLIENT, SharedClient, default_forbidden, is_default_taken, open_clients

#: What is known of an environment's use of PyBullet:
#: - "unknown": it may connect only if it has the default client to itself;
#: - "passes_ids": its calls name their client, so copies may share a process, in which the default client stays free;
#: - "unchecked": it is left to do as it likes.
ClientUse = Literal["unknown", "passes_ids", "unchecked"]


class ClientGuard:
    """Raises `SharedClient` if a shard's environments, or a single one, break the rule of their `ClientUse`.

    Attributes:
        has_copies: whether several environment objects are guarded. A batch is one object.
    """

    def __init__(self, use: ClientUse = "unknown") -> None:
        self.has_copies = False
        self._use = use
        self._opened: set[int] = set()
        self._earlier_clients: set[int] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The context for making the environments and for their first reset, which is where they connect."""
        # In a worker, a connection that is open already was opened by importing the environment.
        self._earlier_clients = open_clients() - self._opened if isolation.has_caller else set()
        try:
            with default_forbidden() if self._use == "passes_ids" else nullcontext():
                yield
        finally:  # also after an error, which sharing a simulation may have caused
            self.check()

    def check(self) -> None:
        """Record and check the connections that have been opened so far. Call this inside `starting`."""
        self._opened = open_clients() - self._earlier_clients
        if self._opened and self._use == "unknown" and (self.has_copies or DEFAULT_CLIENT in self._earlier_clients):
            raise SharedClient(
                "The environment connects to PyBullet while another simulation is this process's default client, and "
                "it could not be moved to a worker. Close the other simulation first, or give make_vec_env a factory "
                "that can be pickled and that connects when it makes the environment."
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for everything after the first reset, when the environments can no longer be moved."""
        must_stay_free = self.has_copies and self._use == "unknown" and not is_default_taken()
        yield
        if must_stay_free and is_default_taken():
            raise SharedClient(
                "The environment connects to PyBullet after its first reset, too late for each copy to get a process "
                "of its own. Call pybullet.connect in its __init__ or first reset."
            )

    def release(self, closed_envs: Sequence[gym.Wrapper]) -> None:
        """Disconnect what closed environments have left connected.

        They are destroyed first: a later `__del__` would disconnect an id that is another simulation's by then.
        """
        opened = self._opened
        self._opened = set()
        has_finaliser = any(hasattr(env.unwrapped, "__del__") for env in closed_envs)
        if not opened or not (has_finaliser or opened & open_clients()):
            return
        references = [weakref.ref(env.unwrapped) for env in closed_envs]
        for env in closed_envs:
            env.env = gym.Env()
        gc.collect()
        if all(reference() is None for reference in references):
            for client in opened & open_clients():
                sys.modules["pybullet"].disconnect(client)
