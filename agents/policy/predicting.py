"""Runs a policy's network for `predict`: in NumPy where it can, since that is faster, and otherwise in torch."""

from functools import partial
from typing import Any

import numpy as np
import torch

from curvrl.agents.acting.predicting import Prediction, Query, answer, hidden_state, run_actor
from curvrl.agents.policy.policy import Policy, row_count


def predict(
    policy: Policy,
    observation: Any,
    state: Any = None,
    episode_start: np.ndarray | None = None,
    deterministic: bool = False,
    action_masks: np.ndarray | None = None,
) -> tuple[Any, Any]:
    """As SB3's `predict`: the actions for one observation or a batch, and the next hidden state."""
    query = Query(observation, state, episode_start, deterministic, action_masks)
    return answer(policy.interface, query, partial(run_policy, policy))


def run_policy(policy: Policy, query: Query) -> Prediction:
    """An observation of a wrong shape goes to torch too, so that it gets SB3's error."""
    actor = policy.live_actor.current()
    return (actor and run_actor(policy.interface, actor, query, _TorchRandom)) or _run_in_torch(policy, query)


class _TorchRandom:
    """Draws from torch's generator, as SB3's `predict` does."""

    @staticmethod
    def standard_normal(shape: tuple[int, ...]) -> np.ndarray:
        return torch.randn(shape).numpy()

    @staticmethod
    def random(shape: tuple[int, ...]) -> np.ndarray:
        return torch.rand(shape, dtype=torch.float64).numpy()


@torch.no_grad()
def _run_in_torch(policy: Policy, query: Query) -> Prediction:
    observation, state, episode_start, deterministic, action_masks = query
    network = policy.network
    parts = policy.parts
    flat = policy.flat(observation)
    is_batch = network.is_vectorized_observation(flat)
    count = row_count(flat) if is_batch else 1
    with policy.from_hidden_state(hidden_state(policy.interface, query, count)) as states:
        if action_masks is None:
            rows, state = type(network).predict(network, flat, state, episode_start, deterministic)
        else:
            network.set_training_mode(False)
            masks = torch.as_tensor(parts.masks(action_masks, count), device=network.device)
            outputs = policy.head.outputs(network.get_distribution(network.obs_to_tensor(flat)[0]))
            rows = policy.head.choose(policy.head.masked(outputs, masks), deterministic).numpy(force=True)
            rows = parts.unsquashed(rows) if network.squash_output else rows
    state = (states[-1].numpy(force=True),) if policy.state_size else state
    return Prediction(parts.actions(rows.reshape(count, -1)), state, is_batch)
