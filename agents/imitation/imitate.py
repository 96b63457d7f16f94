"""An agent's `imitate`: from a source to steps, and from those to a clone that waits for its critic."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CallbackList

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.imitation import sources
from curvrl.agents.imitation.cloning import clone
from curvrl.agents.policy.policy import Policy
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.session import Session
from curvrl.agents.sb3.vec_normalize import Outer
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.pool.spaces import leaf, leaves, nested
from curvrl.envs.worlds.batches import each, row
from curvrl.errors import require

_ASKED_STEPS = 16_000
_ROUNDS = 5


def imitate(agent: Algorithm, source: Any, steps: int | None) -> None:
    require(steps is None or steps >= 2, f"steps must be at least 2, not {steps}.")
    source = sources.opened(source, agent)
    trainer = agent.trainer
    random = np.random.default_rng([trainer.entropy, trainer.updates])
    if isinstance(source, sources.Demonstrations):
        first = (None if own is None else each(lambda part: part[:steps], own) for own in source)
        _clone_data(agent, sources.Demonstrations._make(first), random)
    else:
        _clone_teacher(agent, source, steps or _ASKED_STEPS, random)
    trainer.take_over()
    trainer.doubt_units(False)
    agent._last_obs = None


def _clone_data(agent: Algorithm, data: sources.Demonstrations, random: np.random.Generator) -> None:
    trainer = agent.trainer
    policy = agent.trainer.policy
    count = len(data.terminations)
    ends = data.terminations | data.truncations
    observations = each(lambda part: np.concatenate([part, part[-1:]])[:, None], data.observations)
    blank = np.zeros((count, 1), np.float32)
    states = np.zeros((count + 1, 1, policy.state_size), np.float32)
    endings: list[Any] = [(step, 0, {}) for step in ends.nonzero()[0].tolist()]
    rollout = Rollout(
        observations,
        states,
        _rows(policy, data.actions)[:, None],
        blank,
        blank,
        ends[:, None],
        blank > 0,
        None,
        None,
        endings,
    )
    shown = ReplayBuffer(2 * count + 1)
    shown.add(rollout, 0)
    policy.observe(data.observations)
    Outer(agent.env).observe(data.observations)
    clone(trainer, shown, random)
    if data.rewards is not None and trainer.buffer.size:
        is_unknown = data.truncations | (np.arange(count) == count - 1)  # what came of a step that was cut off
        trainer.buffer.add(
            rollout._replace(
                rewards=data.rewards.astype(np.float32)[:, None], idle=(is_unknown & ~data.terminations)[:, None]
            ),
            0,
        )


def _clone_teacher(agent: Algorithm, source: Any, steps: int, random: np.random.Generator) -> None:
    """The teacher is asked about the states that our policy visits (Ross et al., DAgger)."""
    require(agent.get_env() is not None, "To ask a teacher, the agent needs an environment.")
    trainer = agent.trainer
    ask = sources.teacher(source)
    session = Session(agent, CallbackList([]), False)
    assert trainer.collector is not None
    worlds = session.worlds.num_envs
    shown = ReplayBuffer(4 * steps)
    states = [None] * worlds
    starts = np.ones(worlds, bool)
    for _ in range(_ROUNDS):
        rollout = trainer.collect(math.ceil(steps / (_ROUNDS * worlds)), None)
        assert rollout is not None
        Outer(session.worlds).catch_up(
            each(lambda part: part[1:], rollout.observations), rollout.rewards, rollout.dones
        )
        trainer.remember(rollout)
        answers = []
        for step, dones in enumerate(rollout.dones):
            for world in range(worlds):
                action, states[world] = ask(
                    row(each(lambda part, at=step: part[at], rollout.observations), world),
                    states[world],
                    bool(starts[world]),
                )
                answers.append(action)
            starts = dones
        space = trainer.policy.action_space
        columns = iter([np.array([leaf(own, path) for own in answers]) for path, _ in leaves(space)])
        actions = sources.checked_batch("actions", nested(space, columns), space, len(answers))
        shown.add(rollout._replace(actions=_rows(trainer.policy, actions).reshape(rollout.actions.shape)), 0)
        clone(trainer, shown, random)


def _rows(policy: Policy, actions: Any) -> np.ndarray:
    parts = policy.parts
    rows = parts.rows(actions)
    rows[:, : parts.n_continuous] = rows[:, : parts.n_continuous].clip(parts.low, parts.high)
    return parts.squashed(rows) if policy.network.squash_output else rows
