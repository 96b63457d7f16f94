"""Walking an autograd graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def graph_nodes(roots: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[Any]:
    """The nodes that a backward pass from `roots` reaches without going through one of `stops`."""
    waiting = _edges(roots)
    closed = set(_edges(stops))
    found = set()
    while waiting:
        node, _ = edge = waiting.pop()
        if node is not None and node not in found and edge not in closed:
            found.add(node)
            waiting += node.next_functions
    return found


def graph_leaves(roots: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> dict[int, Tensor]:
    """The tensors in which that pass ends, by their ids."""
    return {id(node.variable): node.variable for node in graph_nodes(roots, stops) if hasattr(node, "variable")}


def _edges(tensors: Iterable[Tensor]) -> list[tuple[Any, int]]:
    return [(edge.node, edge.output_nr) for edge in (get_gradient_edge(own) for own in tensors if own.requires_grad)]
