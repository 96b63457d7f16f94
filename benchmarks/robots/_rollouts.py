"""Rollouts of random actions, which are collected in the workers as they are in training."""

from typing import Any

import numpy as np
from gymnasium import Space

from curvrl.envs.pool.rollout import Plan
from curvrl.envs.pool.spaces import ActionParts


class RandomActor:
    """An actor whose action is its noise."""

    def __init__(self, space: Space) -> None:
        self.parts = ActionParts(space)

    def act(self, observations: Any, state: Any, noise: np.ndarray, masks: Any) -> tuple[Any, ...]:
        return noise, noise, noise.clip(-1, 1), state

    def log_probs(self, outputs: Any, sampled: Any, noise: np.ndarray) -> np.ndarray:
        return noise[..., 0]


def play_actions(env: Any, actions: np.ndarray) -> Any:
    """Collect one rollout with `actions`, of shape (steps, envs, action size)."""
    no_hidden_state = actions[0, :, :0]
    return env.collect_rollout(no_hidden_state, Plan(RandomActor(env.action_space), actions))
