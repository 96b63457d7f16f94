"""An agent's `add_transitions` and `learn_offline`: reinforcement learning from logged steps."""

import copy
import dataclasses
import warnings
from numbers import Real
from typing import Any

import numpy as np

from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.algorithms.value_scale import ValueScale
from curvrl.agents.algorithms.weight_decay import AdaptiveWeightDecay
from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.extensions.behavior_bound import BehaviorBound
from curvrl.agents.extensions.behavior_cloning import CloningRegulariser
from curvrl.agents.imitation import sources
from curvrl.agents.imitation.cloning import clone
from curvrl.agents.imitation.storing import add_to_replay, observe, require_statistics
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.sb3 import logs
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.trainer import Trainer
from curvrl.errors import require

_STEPS_PER_UPDATE = 250  # of the critic, between two records in the log
_SAMPLE_SIZE = 8192  # of the replay buffer, for the clone's errors and for missing statistics
_RETURN_STEPS = 100  # the length of the discounted sums that give a VecNormalize its reward scale


def add_transitions(agent: Algorithm, source: Any) -> None:
    _off_policy_learner(agent, "add_transitions")
    trainer = agent.trainer
    buffer = trainer.buffer
    data = sources.logged_steps(source, agent)
    require(data.rewards is not None, "add_transitions needs rewards. Data without them can be cloned, with imitate.")
    require(
        trainer.recipe.cost_limit is None or data.costs is not None,
        "With a cost_limit, add_transitions needs an array of costs. The critic would take these steps to be free.",
    )
    require(data.has_outcome.any(), "No step of the data has a next observation or terminates.")
    _observe(agent, data.observations)
    first_row = buffer.first
    add_to_replay(trainer, data)
    agent._lacks_replay = False
    n_rows = buffer.total - first_row
    room = min(buffer.buffer_size, buffer.capacity)
    if n_rows > room:
        remedy = (
            "Raise replay_size to keep them." if room == buffer.buffer_size else "A larger one would take over 2 GB."
        )
        warnings.warn(
            f"These steps bring the replay buffer to {n_rows:,} rows, but it is meant for {room:,}. "
            f"The oldest are dropped as others come in. {remedy}",
            stacklevel=3,
        )


def learn_offline(agent: Algorithm, gradient_steps: Any) -> None:
    require(
        isinstance(gradient_steps, Real) and float(gradient_steps).is_integer() and float(gradient_steps) >= 1,
        f"gradient_steps must be a positive whole number, not {gradient_steps!r}.",
    )
    total = int(gradient_steps)
    learner = offline_learner(agent)
    trainer = agent.trainer
    buffer = trainer.buffer
    rng = np.random.default_rng([trainer.seed, trainer.updates, buffer.total])
    trainer.scheduler.has_terminated |= bool(buffer.read("terminated", _transition_rows(buffer)).any())
    _fit_missing_statistics(agent, rng)
    _forget_earlier_training(learner)
    relabeller = learner.relabeller
    logs.start_offline(agent)
    try:
        learner.relabeller = None  # the log's policy pursued the logged goals, so its clone says nothing of others
        with trainer.policy.best_thread_count():
            learner.behavior_bound = _behavior_bound(trainer, learner, rng)
            for done in range(0, total, _STEPS_PER_UPDATE):
                steps = done, min(done + _STEPS_PER_UPDATE, total)
                trainer.update_with(_schedule(trainer, steps, total), rng)
                logs.dump_offline(agent, learner.stats, steps[1])
    finally:
        learner.behavior_bound = None
        learner.relabeller = relabeller
        learner.stats = {}
        trainer.adopt_weights()
        trainer.has_new_env = False


def offline_learner(agent: Algorithm) -> OffPolicyLearner:
    """The agent's learner, after checking that it can learn offline now."""
    learner = _off_policy_learner(agent, "learn_offline")
    require(
        agent.trainer.recipe.cost_limit is None,
        "learn_offline cannot keep a cost_limit, since only the environment can show what a new policy costs. "
        "Add the transitions, and then learn in the environment.",
    )
    count = len(_transition_rows(learner.buffer))
    require(
        count >= 2,  # the clone holds one out
        f"learn_offline needs at least 2 transitions, and the replay buffer has {count}. "
        "Fill it with add_transitions or load_replay_buffer.",
    )
    return learner


def _off_policy_learner(agent: Algorithm, method: str) -> OffPolicyLearner:
    learner = agent.trainer.learner
    require(
        isinstance(learner, OffPolicyLearner),
        f'{method} needs the off-policy learner (gradient="pathwise"), which has a replay buffer. '
        "The on-policy learner can clone logged steps, with imitate.",
    )
    assert isinstance(learner, OffPolicyLearner)
    require_statistics(agent)
    return learner


def _transition_rows(buffer: ReplayBuffer) -> np.ndarray:
    rows = np.arange(buffer.first, buffer.total)
    return rows[buffer.after(rows) > rows] if len(rows) else rows


def _is_trained(trainer: Trainer) -> bool:
    return bool(trainer.updates or trainer.scheduler.is_inherited or trainer.has_other_weights)


def _observe(agent: Algorithm, observations: Any) -> None:
    """Update the observation statistics, in such a way that a trained actor acts as before."""
    trainer = agent.trainer
    if trainer.has_other_weights:
        trainer.adopt_weights()
    if not _is_trained(trainer):
        observe(agent, observations)
    elif trainer.policy.plain:  # only an MLP's first layer can make up for new statistics
        statistics = trainer.policy.statistics()
        observe(agent, observations)
        trainer.policy.compensate_statistics(statistics)


def _fit_missing_statistics(agent: Algorithm, rng: np.random.Generator) -> None:
    """Take from the replay buffer the statistics that rollouts have not given, as after `load_replay_buffer`."""
    policy = agent.trainer.policy
    buffer = agent.trainer.buffer
    wrapper = policy.vec_normalize
    is_wrapper_new = wrapper is not None and wrapper.training and wrapper.ret_rms.count < 1
    if is_wrapper_new or policy.lacks_statistics:
        _observe(agent, buffer.read("observations", samplers.steps(buffer, _SAMPLE_SIZE, 1, rng)))
    if wrapper is not None and is_wrapper_new:  # it would clip the rewards at 10 in their own units
        sequences = samplers.windows(buffer, _SAMPLE_SIZE, _RETURN_STEPS, 1, rng)
        returns = buffer.read("rewards", sequences.rows).astype(float)
        samplers.discounted_backward_sum(returns[::-1], np.full(len(returns), wrapper.gamma))
        wrapper.ret_rms.update(returns[sequences.is_transition])


def _forget_earlier_training(learner: OffPolicyLearner) -> None:
    """Drop the learner's running estimates, which may be of other data."""
    learner.value_scale = ValueScale(learner.constants)  # it is estimated again only as the buffer grows
    learner.weight_decay = AdaptiveWeightDecay(learner.constants)  # an unfitted critic's errors look like noise
    learner.cloning = CloningRegulariser(learner.constants)  # it would pull against the KL bound
    learner.stats = {}


def _behavior_bound(trainer: Trainer, learner: OffPolicyLearner, rng: np.random.Generator) -> BehaviorBound:
    """Clone the replay buffer. A new actor starts as that clone, and a trained one stays as it is."""
    policy = trainer.policy
    rows = samplers.steps(trainer.buffer, _SAMPLE_SIZE, 1, rng)
    inputs = policy.encoder_inputs(trainer.buffer.read("observations", rows), trainer.buffer.read("states", rows))
    actions = policy.as_tensor(trainer.buffer.read("actions", rows))
    trained_weights = copy.deepcopy(policy.network.state_dict()) if _is_trained(trainer) else None
    try:
        clone(trainer, trainer.buffer, rng)
        return BehaviorBound(policy, inputs, actions, trainer.recipe.offline_kl, learner.constants)
    finally:
        if trained_weights:
            policy.network.load_state_dict(trained_weights)


def _schedule(trainer: Trainer, steps: tuple[int, int], total: int) -> Schedule:
    """That of a live run of `total` steps with one step of the critic for each, and with nothing to explore."""
    offline_settings = {
        "update_ratio": 1.0,
        "effort": 1.0,
        "n_critic_updates": None,
        "learning_starts": 0,
        "actor_starts": None,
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
    return dataclasses.replace(schedule, target_entropy=recipe.target_entropy)
