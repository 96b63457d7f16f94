"""Puts logged steps where an agent learns from them: into a replay buffer, and into the observation statistics."""

from typing import Any

import numpy as np

from curvrl.agents.imitation.demonstrations import Demonstrations
from curvrl.agents.policy.policy import Policy
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.vec_normalize import OuterWrappers
from curvrl.agents.trainer import Trainer
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import map_arrays, row
from curvrl.errors import require


def require_statistics(agent: Algorithm) -> None:
    """Refuse an agent that was loaded without its VecNormalize. It would take raw steps for normalised ones."""
    require(
        agent.env is not None or not agent.env_properties.outer,
        "This model was trained inside a VecNormalize, and needs it to learn from logged steps. Give load an env.",
    )


def observe(agent: Algorithm, observations: Any) -> None:
    """Update the agent's observation statistics, and those of the user's VecNormalize."""
    agent.trainer.policy.observe(observations)
    OuterWrappers(agent.env).observe(observations)


def add_to_replay(trainer: Trainer, data: Demonstrations) -> None:
    """Add steps that have rewards, and costs if there is a cost limit, to the off-policy learner's replay buffer."""
    assert data.rewards is not None
    rollout = as_rollout(trainer.policy, data)._replace(rewards=data.rewards[:, None], idle=~data.has_outcome[:, None])
    costs = {} if trainer.recipe.cost_limit is None or data.costs is None else {"costs": data.costs[:, None]}
    trainer.buffer.add(rollout, 0, **costs)
    trainer.scheduler.has_terminated |= bool(data.terminations.any())


def as_rollout(policy: Policy, data: Demonstrations) -> Rollout:
    """The steps as one environment's rollout, without rewards."""
    count = len(data.terminations)
    dones = data.terminations | data.truncations
    endings = [
        (step, 0, {"terminal_observation": row(data.next_observations, step), "TimeLimit.truncated": is_truncated})
        for step, is_truncated in zip(dones.nonzero()[0].tolist(), data.truncations[dones], strict=True)
    ]
    zeros = np.zeros((count, 1), np.float32)
    return Rollout(
        observations=map_arrays(lambda part: np.concatenate([part, part[-1:]])[:, None], data.observations),
        states=np.zeros((count + 1, 1, policy.state_size), np.float32),
        actions=action_rows(policy, data.actions)[:, None],
        log_probs=zeros,
        rewards=zeros,
        dones=dones[:, None],
        idle=zeros > 0,
        masks=None if data.action_masks is None else policy.parts.masks(data.action_masks, count)[:, None],
        infos=None,
        endings=endings,
    )


def action_rows(policy: Policy, actions: Any) -> np.ndarray:
    """Convert the environment's actions to the flat form that buffers store, of shape (batch, size)."""
    parts = policy.parts
    rows = parts.rows(actions)
    return parts.squashed(rows) if policy.network.squash_output else rows
