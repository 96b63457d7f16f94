"""Walking an autograd graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def graph_nodes(roots: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[Any]:
    """The nodes that a backward pass from `roots` reaches without going through one of `stops`."""
    pending = _edges(roots)
    stop_edges = set(_edges(stops))
    visited = set()
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and node not in visited and edge not in stop_edges:
            visited.add(node)
            pending += node.next_functions
    return visited


def graph_leaves(roots: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> dict[int, Tensor]:
    """The leaf tensors that such a backward pass reaches, keyed by `id`."""
    return {id(node.variable): node.variable for node in graph_nodes(roots, stops) if hasattr(node, "variable")}


def _edges(tensors: Iterable[Tensor]) -> list[tuple[Any, int]]:
    edges = [get_gradient_edge(tensor) for tensor in tensors if tensor.requires_grad]
    return [(edge.node, edge.output_nr) for edge in edges]
