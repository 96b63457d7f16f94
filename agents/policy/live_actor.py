"""A NumPy actor that follows its torch network. For a few observations, it takes a fraction of torch's time."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn

from curvrl.envs.pool.actor import Actor


class LiveActor:
    """The actor shares the memory of the network's weights, so it sees every change that is made in place.

    It is made again after any other change: a new layer, tensor, hook or method, or other statistics.

    Args:
        make_actor: gives an actor on the network's present memory, or None if NumPy cannot run the network.
    """

    def __init__(self, network: Any, make_actor: Callable[[], Actor | None]) -> None:
        self._network = network
        self._make_actor = make_actor
        self._actor: Actor | None = None
        self._watch: _Watch | None = None

    def current(self) -> Actor | None:
        if self._watch is None or self._watch.sees_change():
            network = self._network
            self._actor = self._make_actor()
            parts = [network.pi_features_extractor, network.mlp_extractor, network.action_net] if self._actor else []
            self._watch = _Watch(network, parts)
        return self._actor

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the network has other memory."""
        return LiveActor, (self._network, self._make_actor)


class _Watch:
    """Notices any change to a network's own attributes or to some of its `parts`, except to their weights in place.

    Reading a module's attributes one by one would take longer than the actor does. So this compares the dicts in which
    the modules keep their attributes, layers, tensors and hooks.
    """

    def __init__(self, network: nn.Module, parts: list[nn.Module]) -> None:
        modules = [module for part in parts for module in part.modules()]
        attributes = [vars(module) for module in (network, *modules)]
        tables = [value for table in attributes for value in table.values() if isinstance(value, dict)]
        self._filled_tables = [attributes[0], *filter(None, tables)]
        self._empty_tables = [table for table in tables if not table]
        self._entries = list(self._present_entries())  # kept alive, so that no other object can get their ids
        self._tensors = [entry for entry in self._entries if isinstance(entry, Tensor)] if parts else []
        self._statistics: list[np.ndarray] = [buffer.numpy() for part in parts for buffer in part.buffers()]
        self._fingerprint = self._present_fingerprint()

    def sees_change(self) -> bool:
        return any(self._empty_tables) or self._present_fingerprint() != self._fingerprint

    def _present_entries(self) -> Any:
        return chain.from_iterable(map(dict.values, self._filled_tables))

    def _present_fingerprint(self) -> list[Any]:
        return [
            *map(id, self._present_entries()),
            *map(Tensor.data_ptr, self._tensors),
            *map(np.ndarray.tobytes, self._statistics),
        ]
