"""`predict`, with nested spaces, action masks and a hidden state. It runs in NumPy where that is faster."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from curvrl.agents.policy.policy import Policy, row_count
from curvrl.envs.pool.masks import observed_masks
from curvrl.envs.pool.spaces import ActionParts, leaf, nested
from curvrl.envs.worlds.base import MASK_KEY
from curvrl.envs.worlds.batches import row
from curvrl.errors import require

#: Up to so many observations, NumPy's product for each row is faster than torch's for them all.
_MOST_NUMPY_ROWS = 512


class _Prediction(NamedTuple):
    actions: Any  # a batch, in the environment's format
    state: Any
    is_batch: bool


def predict(
    policy: Policy,
    observation: Any,
    state: Any = None,
    episode_start: np.ndarray | None = None,
    deterministic: bool = False,
    action_masks: np.ndarray | None = None,
) -> tuple[Any, Any]:
    """As SB3's `predict`: the actions for one observation or a batch, and the next hidden state."""
    has_info = isinstance(observation, tuple) and isinstance(observation[-1], dict)
    require(
        not has_info or isinstance(policy.observation_space, spaces.Tuple),
        "You have passed a tuple to predict. It takes an observation, not Gymnasium's (observation, info).",
    )
    if policy.critic_only:
        observation = _with_critic_keys(policy, observation)
    arguments = policy, observation, state, episode_start, deterministic, action_masks
    actions, state, is_batch = _predict_in_numpy(*arguments) or _predict_in_torch(*arguments)
    if is_batch:
        return policy.parts.listed(actions), state
    return actions.squeeze(0) if isinstance(actions, np.ndarray) else row(actions, 0), state


def _predict_in_numpy(
    policy: Policy, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> _Prediction | None:
    """None where torch is needed, which includes observations of a wrong shape, so that they get SB3's errors."""
    if (actor := policy.live_actor.current()) is None or (batch_shape := _batch_shape(policy, observation)) is None:
        return None
    count = math.prod(batch_shape)
    if not 0 < count <= _MOST_NUMPY_ROWS:
        return None
    parts = policy.parts
    hidden_state = _hidden_state(policy, state, episode_start, count) if policy.state_size else None
    masks = None if action_masks is None else parts.masks(action_masks, count)
    noise = None if deterministic else _noise(parts, count)
    outputs, _, actions, next_state = actor.act(observation, hidden_state, noise, masks)
    require(not math.isnan(outputs.max()), "The observation, or a weight of the policy, is NaN.")
    return _Prediction(actions, (next_state,) if policy.state_size else state, bool(batch_shape))


@torch.no_grad()
def _predict_in_torch(
    policy: Policy, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> _Prediction:
    network = policy.network
    parts = policy.parts
    flat = policy.flat(observation)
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
    state = (states[-1].numpy(force=True),) if policy.state_size else state
    return _Prediction(parts.actions(rows.reshape(count, -1)), state, is_batch)


def _batch_shape(policy: Policy, observation: Any) -> tuple[int, ...] | None:
    """`()` for one observation and `(count,)` for a batch. None if the parts' shapes make neither."""
    batch_shapes = set()
    for path, space in policy.encoder.leaves:
        shape = np.shape(leaf(observation, path))
        if shape != space.shape and shape[1:] != space.shape:
            return None
        batch_shapes.add(shape[: len(shape) - len(space.shape)])
    return batch_shapes.pop() if len(batch_shapes) == 1 else None


def _noise(parts: ActionParts, count: int) -> np.ndarray:
    """The noise of `Actor.act`. It comes from torch's generator, which `set_random_seed` seeds."""
    if parts.n_continuous == parts.outputs:
        return torch.randn(count, parts.outputs).numpy()
    uniform = torch.rand(count, parts.outputs, dtype=torch.float64).numpy().clip(1e-300)
    noise = -np.log(-np.log(uniform))
    if parts.n_continuous:
        noise[:, : parts.n_continuous] = torch.randn(count, parts.n_continuous).numpy()
    if parts.n_binary:
        binary = uniform[:, -parts.n_binary :]
        noise[:, -parts.n_binary :] = np.log(binary / (1 - binary))
    return noise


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
