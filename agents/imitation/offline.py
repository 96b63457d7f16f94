"""An agent's `add_transitions` and `learn_offline`: reinforcement learning from logged steps."""

import copy
import dataclasses
from typing import Any

import numpy as np

from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.buffers import samplers
from curvrl.agents.extensions.behavior_bound import BehaviorBound
from curvrl.agents.imitation import sources
from curvrl.agents.imitation.cloning import clone
from curvrl.agents.imitation.storing import add_to_replay, observe
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.sb3 import logs
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.trainer import Trainer
from curvrl.errors import require

_STEPS_PER_UPDATE = 250  # of the critic, between two records in the log
_SAMPLE_SIZE = 8192  # of the replay buffer, for the clone's errors and for missing observation statistics


def add_transitions(agent: Algorithm, source: Any) -> None:
    trainer = agent.trainer
    _off_policy_learner(trainer, "add_transitions")
    data = sources.logged_steps(source, agent)
    require(data.rewards is not None, "add_transitions needs rewards. Data without them can be cloned, with imitate.")
    require(
        trainer.recipe.cost_limit is None or data.costs is not None,
        "With a cost_limit, add_transitions needs an array of costs. The critic would take these steps to be free.",
    )
    require(data.has_outcome.any(), "No step of the data has a next observation or terminates.")
    statistics = trainer.policy.statistics()
    observe(agent, data.observations)
    if trainer.updates or trainer.scheduler.is_inherited:
        trainer.policy.compensate_statistics(statistics)
    add_to_replay(trainer, data)
    agent._lacks_replay = False


def learn_offline(agent: Algorithm, gradient_steps: int) -> None:
    trainer = agent.trainer
    learner = _off_policy_learner(trainer, "learn_offline")
    buffer = trainer.buffer
    require(
        isinstance(gradient_steps, int | np.integer) and gradient_steps >= 1,
        f"gradient_steps must be a positive whole number, not {gradient_steps!r}.",
    )
    require(len(buffer) >= 3, "The replay buffer is empty. Fill it with add_transitions or load_replay_buffer.")
    require(
        trainer.recipe.cost_limit is None,
        "learn_offline cannot keep a cost_limit, since only the environment can show what a new policy costs. "
        "Call add_transitions and then learn.",
    )
    rng = np.random.default_rng([trainer.entropy, trainer.updates, buffer.total])
    learner.behavior_bound = _behavior_bound(agent, learner, rng)
    logs.start_offline(agent)
    try:
        with trainer.policy.best_thread_count():
            for done in range(0, gradient_steps, _STEPS_PER_UPDATE):
                steps = done, min(done + _STEPS_PER_UPDATE, gradient_steps)
                trainer.update_with(_schedule(trainer, steps, gradient_steps), rng)
                logs.dump_offline(agent, learner.stats, steps[1])
    finally:
        learner.behavior_bound = None
        learner.stats = {}
    trainer.adopt_weights()
    trainer.has_new_env = False


def _off_policy_learner(trainer: Trainer, method: str) -> OffPolicyLearner:
    learner = trainer.learner
    require(
        isinstance(learner, OffPolicyLearner),
        f'{method} needs the off-policy learner (gradient="pathwise"), which has a replay buffer. '
        "The on-policy learner can clone logged steps, with imitate.",
    )
    assert isinstance(learner, OffPolicyLearner)
    return learner


def _behavior_bound(agent: Algorithm, learner: OffPolicyLearner, rng: np.random.Generator) -> BehaviorBound:
    """Clone the replay buffer. A new actor starts as that clone, and a trained one stays as it is."""
    trainer = agent.trainer
    policy = trainer.policy
    rows = samplers.steps(trainer.buffer, _SAMPLE_SIZE, 1, rng)
    raw_obs = trainer.buffer.read("observations", rows)
    if policy.normaliser and not policy.normaliser.count:  # the buffer is from load_replay_buffer
        observe(agent, raw_obs)
    is_trained = trainer.updates or trainer.scheduler.is_inherited or trainer.has_other_weights
    weights = copy.deepcopy(policy.network.state_dict())
    clone(trainer, trainer.buffer, rng)
    features = policy.as_tensor(policy.features(raw_obs))
    actions = policy.as_tensor(trainer.buffer.read("actions", rows))
    bound = BehaviorBound(policy, features, actions, trainer.recipe.offline_kl, learner.constants)
    if is_trained:
        policy.network.load_state_dict(weights)
    return bound


def _schedule(trainer: Trainer, steps: tuple[int, int], total: int) -> Schedule:
    """That of a live run of `total` steps with one step of the critic for each, and with nothing to explore."""
    offline_settings = {
        "update_ratio": 1.0,
        "effort": 1.0,
        "n_critic_updates": None,
        "learning_starts": 0,
        "novelty_coef": 0.0,
        "replay_recency": 1.0,
        "forget_unrewarded": False,
        "n_critics": trainer.recipe.n_critics or 2,  # no new data will correct an overestimate
    }
    recipe = trainer.recipe.model_copy(update=offline_settings)
    scheduler = dataclasses.replace(
        trainer.scheduler, steps=(0, total), shares=(0.0, 1.0), earlier_steps=0, is_inherited=False
    )
    schedule = scheduler.schedule(recipe, trainer.task, steps, 1 - steps[1] / total)
    if trainer.task.n_continuous:
        return dataclasses.replace(schedule, target_entropy=recipe.target_entropy)
    return schedule
