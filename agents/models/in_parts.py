"""Splits a batch of large observations, so that the memory of a pass through a network does not grow with the batch."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from curvrl.agents.recipe.constants import ENCODER
from curvrl.envs.worlds.batches import map_arrays


def row_slices(observations: Any) -> list[slice]:
    """The parts of a tensor's rows, or of a dict's. On a CPU they are small enough to stay in its cache."""
    tensors = list(observations.values()) if isinstance(observations, dict) else [observations]
    values_per_pass = ENCODER.values_per_pass if tensors[0].is_cpu else ENCODER.values_per_gpu_pass
    values_per_row = sum(tensor.shape[1:].numel() for tensor in tensors)
    step = max(values_per_pass // max(values_per_row, 1), 1)
    return [slice(start, start + step) for start in range(0, len(tensors[0]), step)]


def in_parts(function: Callable[..., Tensor], observations: Any, *others: Any) -> Tensor:
    """`function(observations, *others)`, for a function that treats each row of its arguments apart."""
    slices = row_slices(observations)
    if len(slices) < 2:
        return function(observations, *others)
    return torch.cat([function(*map_arrays(itemgetter(rows), (observations, *others))) for rows in slices])
