"""Reads the arguments of `predict`, with nested spaces, action masks and a hidden state, and acts in NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from curvrl.agents.acting.interface import Interface
from curvrl.envs.pool.actor import Actor
from curvrl.envs.pool.spaces import ActionParts, leaf, nested
from curvrl.envs.worlds.batches import row
from curvrl.errors import require


class Query(NamedTuple):
    """The arguments of `predict`."""

    observation: Any
    state: Any = None
    episode_start: Any = None
    deterministic: bool = False
    action_masks: Any = None


class Prediction(NamedTuple):
    actions: Any  # a batch, in the environment's format
    state: Any
    is_batch: bool


def answer(interface: Interface, query: Query, run_policy: Callable[[Query], Prediction]) -> tuple[Any, Any]:
    """As SB3's `predict`: the actions for one observation or a batch, and the next hidden state."""
    observation = query.observation
    has_info = isinstance(observation, tuple) and isinstance(observation[-1], dict)
    require(
        not has_info or isinstance(interface.observation_space, spaces.Tuple),
        "You have passed a tuple to predict. It takes an observation, not Gymnasium's (observation, info).",
    )
    if interface.critic_only:
        query = query._replace(observation=_with_critic_keys(interface, observation))
    actions, state, is_batch = run_policy(query)
    if is_batch:
        return interface.parts.listed(actions), state
    return actions.squeeze(0) if isinstance(actions, np.ndarray) else row(actions, 0), state


def run_actor(interface: Interface, actor: Actor, query: Query, random: Any) -> Prediction | None:
    """None if the observation is neither one of its space nor a batch of them.

    `random` has NumPy's methods `standard_normal` and `random`.
    """
    batch_shape = _batch_shape(interface, query.observation)
    if batch_shape is None or not (count := math.prod(batch_shape)):
        return None
    parts = interface.parts
    masks = None if query.action_masks is None else parts.masks(query.action_masks, count)
    noise = None if query.deterministic else _noise(parts, count, random)
    outputs, _, actions, state = actor.act(query.observation, hidden_state(interface, query, count), noise, masks)
    require(not math.isnan(outputs.max()), "The observation, or a weight of the policy, is NaN.")
    return Prediction(actions, (state,) if interface.state_size else query.state, bool(batch_shape))


def hidden_state(interface: Interface, query: Query, count: int) -> np.ndarray | None:
    """A recurrent policy's `(count, state_size)` hidden state to start from, which is zero where an episode starts."""
    if not interface.state_size:
        return None
    shape = count, interface.state_size
    hidden = np.zeros(shape, np.float32) if query.state is None else np.asarray(query.state[0], np.float32)
    require(hidden.shape == shape, "state must be what predict last gave, for as many observations.")
    if query.episode_start is None:
        return hidden
    return hidden * ~np.reshape(query.episode_start, (-1, 1)).astype(bool)


def _batch_shape(interface: Interface, observation: Any) -> tuple[int, ...] | None:
    """`()` for one observation and `(count,)` for a batch. None if the parts' shapes make neither."""
    batch_shapes = set()
    for path, space in interface.encoder.leaves:
        shape = np.shape(leaf(observation, path))
        if path and not space.shape and shape[1:] == (1,):  # SB3's buffers keep a batch of numbers as a column
            shape = shape[:1]
        if shape != space.shape and shape[1:] != space.shape:
            return None
        batch_shapes.add(shape[: len(shape) - len(space.shape)])
    return batch_shapes.pop() if len(batch_shapes) == 1 else None


def _noise(parts: ActionParts, count: int, random: Any) -> np.ndarray:
    """The noise of `Actor.act`."""
    if parts.n_continuous == parts.outputs:
        return random.standard_normal((count, parts.outputs))
    uniform = random.random((count, parts.outputs)).clip(1e-300)
    noise = -np.log(-np.log(uniform))
    if parts.n_continuous:
        noise[:, : parts.n_continuous] = random.standard_normal((count, parts.n_continuous))
    if parts.n_binary:
        binary = uniform[:, -parts.n_binary :]
        noise[:, -parts.n_binary :] = np.log(binary / (1 - binary))
    return noise


def _with_critic_keys(interface: Interface, observation: Any) -> Any:
    """The observation with placeholders for the critic-only keys, which the caller need not have."""
    flagged_leaves = list(zip(interface.encoder.leaves, interface.is_hidden, strict=True))
    path, space = next(path_and_space for path_and_space, is_hidden in flagged_leaves if not is_hidden)
    shape = np.shape(leaf(observation, path))
    batch_shape = shape[: len(shape) - len(space.shape)]
    parts = (
        np.full((*batch_shape, *space.shape), getattr(space, "start", 0), space.dtype)
        if is_hidden
        else leaf(observation, path)
        for (path, space), is_hidden in flagged_leaves
    )
    return nested(interface.observation_space, parts)
