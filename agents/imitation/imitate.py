"""An agent's `imitate`: clones a source's actions, after which the actor is frozen until its critic has caught up."""

import math
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CallbackList

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.imitation import sources, teachers
from curvrl.agents.imitation.cloning import clone
from curvrl.agents.imitation.storing import action_rows, add_to_replay, as_rollout, observe, require_statistics
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.session import Session
from curvrl.agents.sb3.vec_normalize import OuterWrappers
from curvrl.envs.multiagent.roster import copy_count
from curvrl.envs.worlds.batches import map_arrays, row
from curvrl.errors import require

_DEFAULT_TEACHER_STEPS = 16_000  # labelled by a teacher, over all rounds of DAgger
_ROUNDS = 5


def imitate(agent: Algorithm, source: Any, steps: int | None) -> None:
    require(steps is None or steps >= 2, f"steps must be at least 2, not {steps}.")
    source = sources.opened(source, agent)
    trainer = agent.trainer
    rng = np.random.default_rng([trainer.seed, trainer.updates])
    with trainer.policy.best_thread_count():
        if isinstance(source, sources.Demonstrations):
            _clone_data(agent, source.first(steps), rng)
        else:
            _clone_teacher(agent, source, steps or _DEFAULT_TEACHER_STEPS, rng)
    trainer.adopt_weights()
    trainer.has_new_env = False
    agent._last_obs = None


def _clone_data(agent: Algorithm, data: sources.Demonstrations, rng: np.random.Generator) -> None:
    """Clone recorded demonstrations. If they have rewards, also add them to the off-policy learner's replay buffer."""
    require_statistics(agent)
    trainer = agent.trainer
    demonstrations = ReplayBuffer(2 * len(data.terminations) + 1)
    demonstrations.add(as_rollout(trainer.policy, data), 0)
    observe(agent, data.observations)
    clone(trainer, demonstrations, rng)
    if data.rewards is None or not trainer.buffer.buffer_size:
        return
    if trainer.recipe.cost_limit is not None and data.costs is None:  # the critic would take these steps to be free
        warnings.warn(
            "The data has no costs, so it is cloned but kept out of the replay buffer. Add an array named costs.",
            stacklevel=4,
        )
        return
    add_to_replay(trainer, data)


def _clone_teacher(agent: Algorithm, source: Any, steps: int, rng: np.random.Generator) -> None:
    """Clone a teacher by having it label the states that our policy visits (Ross et al., DAgger)."""
    require(agent.get_env() is not None, "To ask a teacher, the agent needs an environment.")
    trainer = agent.trainer
    query_teacher = teachers.teacher(source)
    session = Session(agent, CallbackList([]), False)
    assert trainer.collector is not None
    demonstrations = ReplayBuffer(4 * steps)
    states: dict[int, Any] = {}  # the teacher's, by environment. An episode's start has none
    for _ in range(_ROUNDS):
        rollout = trainer.collect(math.ceil(steps / (_ROUNDS * copy_count(session.envs))), None)
        assert rollout is not None
        OuterWrappers(session.envs).update_statistics(
            map_arrays(lambda part: part[1:], rollout.observations), rollout.rewards, rollout.dones
        )
        rollout = trainer.collector.transitions(rollout)
        trainer.store(rollout)
        labels = []
        masks = None if rollout.masks is None else rollout.masks[..., trainer.policy.parts.mask_columns]
        for step, ends in enumerate(rollout.dones | rollout.idle):
            for env_index, has_ended in enumerate(ends):
                action, states[env_index] = query_teacher(
                    row(map_arrays(lambda part, at=step: part[at], rollout.observations), env_index),
                    states.get(env_index),
                    env_index not in states,
                    None if masks is None else masks[step, env_index],
                )
                labels.append(action)
                if has_ended:
                    del states[env_index]
        actions = teachers.checked_labels(labels, trainer.policy.action_space)
        demonstrations.add(
            rollout._replace(actions=action_rows(trainer.policy, actions).reshape(rollout.actions.shape)), 0
        )
        clone(trainer, demonstrations, rng)
