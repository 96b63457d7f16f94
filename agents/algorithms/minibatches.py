"""Splits replayed sequences into the critic's minibatches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.algorithms.replay_sampler import Sequences
from curvrl.agents.models.encoders import EncoderInputs
from curvrl.envs.worlds.batches import map_arrays


class Batch(NamedTuple):
    """Transitions with their targets, with a row for each. Values are normalised.

    Attributes:
        inputs: for the encoder.
        obs, next_obs: as standardised vectors. Images are at a low resolution.
        action: the continuous actions from -1 to 1, and then the indices of the others.
        dynamics_target, random_features: None if the critic has no head for them.
    """

    inputs: EncoderInputs
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    td_target: Tensor
    dynamics_target: Tensor | None
    random_features: Tensor | None


def shuffled(sequences: Sequences, count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Up to `count` groups of about `size` valid transitions, as indices into the flattened `(time, batch)`.

    For a GRU, each group is of whole sequences.
    """
    indices = np.flatnonzero(sequences.is_valid)
    if sequences.inputs.state is None:
        return np.split(rng.permutation(indices)[: count * size], count)
    batch = sequences.is_valid.shape[1]
    group_of_sequence = rng.permutation(batch) % count
    return [indices[group_of_sequence[indices % batch] == group] for group in range(min(count, batch))]


def encoder_inputs(sequences: Sequences, group: np.ndarray) -> EncoderInputs:
    """What the encoder needs to give the features of a group's transitions."""
    observations, state, _ = sequences.inputs
    device = sequences.features.device

    def take(rows: np.ndarray) -> Tensor:
        indices = torch.as_tensor(rows, device=device)
        return map_arrays(lambda part: part.index_select(0, indices), observations)

    if state is None:
        return EncoderInputs(take(group))
    times, columns = np.divmod(group, len(state))
    chosen, positions = np.unique(columns, return_inverse=True)
    history = np.arange(times.max() + 1)[:, None] * len(state) + chosen
    wanted = torch.as_tensor(times * len(chosen) + positions, device=device)
    return EncoderInputs(take(history.ravel()), state[torch.as_tensor(chosen, device=device)], wanted)
