"""`predict` for policies with nested spaces, action masks or a hidden state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from curvrl.agents.policy.policy import Policy, row_count
from curvrl.envs.pool.masks import observed_masks
from curvrl.envs.pool.spaces import leaf, nested
from curvrl.envs.worlds.base import MASK_KEY
from curvrl.envs.worlds.batches import row
from curvrl.errors import require


@torch.no_grad()
def predict(
    policy: Policy,
    observation: Any,
    state: Any = None,
    episode_start: np.ndarray | None = None,
    deterministic: bool = False,
    action_masks: np.ndarray | None = None,
) -> tuple[Any, Any]:
    """As SB3's `predict`: the actions for one observation or a batch, and the next hidden state."""
    network = policy.network
    parts = policy.parts
    has_info = isinstance(observation, tuple) and isinstance(observation[-1], dict)
    require(
        not has_info or isinstance(policy.observation_space, spaces.Tuple),
        "You have passed a tuple to predict. It takes an observation, not Gymnasium's (observation, info).",
    )
    flat = policy.flat(_with_critic_keys(policy, observation) if policy.critic_only else observation)
    is_batch = network.is_vectorized_observation(flat)
    count = row_count(flat) if is_batch else 1
    hidden_state = _hidden_state(policy, state, episode_start, count) if policy.state_size else None
    with policy.from_hidden_state(hidden_state) as states:
        if action_masks is None:
            rows, state = type(network).predict(network, flat, state, episode_start, deterministic)
        else:
            network.set_training_mode(False)
            masks = torch.as_tensor(parts.masks(action_masks, count), device=network.device)
            outputs = policy.head.outputs(network.get_distribution(network.obs_to_tensor(flat)[0]))
            rows = policy.head.choose(policy.head.masked(outputs, masks), deterministic).numpy(force=True)
            rows = parts.unsquashed(rows) if network.squash_output else rows
    actions = parts.actions(rows.reshape(count, -1))
    state = (states[-1].numpy(force=True),) if policy.state_size else state
    if is_batch:
        return parts.listed(actions), state
    return actions.squeeze(0) if isinstance(actions, np.ndarray) else row(actions, 0), state


def masks_in(policy: Policy, observation: Any) -> np.ndarray | None:
    """The `action_mask` of one observation or a batch, as (batch, entries). None if the caller has left it out."""
    if not isinstance(observation, Mapping) or MASK_KEY not in observation:
        return None
    # A VecNormalize subtracts a mean between 0 and 1, which leaves exactly the legal actions positive.
    masks = observed_masks(policy.observation_space, observation) > 0
    masks[~masks.any(1)] = True  # a vector environment asks for an action after a terminal observation, and ignores it
    return masks


def _hidden_state(policy: Policy, state: Any, episode_start: Any, count: int) -> np.ndarray:
    """The `(count, state_size)` hidden state to start from, which is zero where an episode starts."""
    hidden = np.zeros((count, policy.state_size), np.float32) if state is None else np.asarray(state[0], np.float32)
    require(
        hidden.shape == (count, policy.state_size), "state must be what predict last gave, for as many observations."
    )
    return hidden if episode_start is None else hidden * ~np.reshape(episode_start, (-1, 1)).astype(bool)


def _with_critic_keys(policy: Policy, observation: Any) -> Any:
    """The observation with placeholders for the critic-only keys, which the caller need not have."""
    flagged_leaves = list(zip(policy.encoder.leaves, policy.is_hidden, strict=True))
    path, space = next(path_and_space for path_and_space, is_hidden in flagged_leaves if not is_hidden)
    shape = np.shape(leaf(observation, path))
    batch_shape = shape[: len(shape) - len(space.shape)]
    parts = (
        np.full((*batch_shape, *space.shape), getattr(space, "start", 0), space.dtype)
        if is_hidden
        else leaf(observation, path)
        for (path, space), is_hidden in flagged_leaves
    )
    return nested(policy.observation_space, parts)
