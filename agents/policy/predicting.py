"""Actions for a caller's own observations."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from curvrl.agents.policy.heads import masked
from curvrl.agents.policy.policy import Policy, row_count
from curvrl.envs.pool.spaces import leaf, nested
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
    network = policy.network
    parts = policy.parts
    has_info = isinstance(observation, tuple) and isinstance(observation[-1], dict)
    require(
        not has_info or isinstance(policy.observation_space, spaces.Tuple),
        "You have passed a tuple to predict. It takes an observation, not Gymnasium's (observation, info).",
    )
    flat = policy.flat(_completed(policy, observation) if policy.critic_only else observation)
    is_batch = network.is_vectorized_observation(flat)
    count = row_count(flat) if is_batch else 1
    with policy.remembering(_memory(policy, state, episode_start, count) if policy.state_size else None) as states:
        if action_masks is None:
            rows, state = type(network).predict(network, flat, state, episode_start, deterministic)
        else:
            network.set_training_mode(False)
            masks = torch.as_tensor(parts.masks(action_masks, count), device=network.device)
            outputs = policy.head.outputs(network.get_distribution(network.obs_to_tensor(flat)[0]))
            rows = policy.head.choose(masked(outputs, masks), deterministic).numpy(force=True)
    actions = parts.actions(rows.reshape(count, -1))
    state = (states[-1].numpy(force=True),) if policy.state_size else state
    if is_batch:
        return parts.listed(actions), state
    return actions.squeeze(0) if isinstance(actions, np.ndarray) else row(actions, 0), state


def _memory(policy: Policy, state: Any, episode_start: Any, count: int) -> np.ndarray:
    kept = np.zeros((count, policy.state_size), np.float32) if state is None else np.asarray(state[0], np.float32)
    require(kept.shape == (count, policy.state_size), "state must be what predict last gave, for as many observations.")
    return kept if episode_start is None else kept * ~np.reshape(episode_start, (-1, 1)).astype(bool)


def _completed(policy: Policy, observation: Any) -> Any:
    """With stand-ins for the critic's keys, which the caller need not have."""
    found = list(zip(policy.encoder.leaves, policy.is_hidden, strict=True))
    path, space = next(own for own, is_hidden in found if not is_hidden)
    shape = np.shape(leaf(observation, path))
    leading = shape[: len(shape) - len(space.shape)]
    parts = (
        np.full((*leading, *space.shape), getattr(space, "start", 0), space.dtype)
        if is_hidden
        else leaf(observation, path)
        for (path, space), is_hidden in found
    )
    return nested(policy.observation_space, parts)
