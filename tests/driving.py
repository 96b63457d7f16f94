"""Callbacks and helpers that run single stages of an agent's training loop."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from curvrl.agents.algorithms.replay_sampler import ReplaySampler
from curvrl.agents.buffers.samplers import RowSequences
from curvrl.agents.natural_step.fisher import linearise


class RecordRewards(BaseCallback):
    """Records each step's rewards. Reading `locals` at each step makes the agent collect step by step."""

    def __init__(self):
        super().__init__()
        self.rewards = []

    def _on_step(self):
        self.rewards.append(self.locals["rewards"].copy())
        return True


class AtRolloutEnd(BaseCallback):
    """Calls `function(callback)` at the end of each rollout and appends what it returns to `results`."""

    def __init__(self, function, needs_each_step=False):
        super().__init__()
        self.function = function
        self.needs_each_step = needs_each_step
        self.results = []

    def _on_rollout_end(self):
        self.results.append(self.function(self))

    def _on_step(self):
        return True


#: Runs a test on both collection paths. The test calls `callback()` for the callback that selects the path.
PATHS = pytest.mark.parametrize("callback", [lambda: None, RecordRewards], ids=["whole rollouts", "step by step"])


def holds_for_most_seeds(check):
    """Whether `check(seed)` is true for two of three seeds. One seed's outcome varies with the processor's rounding."""
    first = check(0)
    return first if first == check(1) else check(2)


def collect(agent, callback=None, total=1):
    """Collects one rollout without updating, and returns a copy of the rollout buffer."""
    agent.set_logger(Logger(None, []))
    _, callback = agent._setup_learn(total, callback, reset_num_timesteps=False)
    agent.collect_rollouts(agent.env, callback, agent.rollout_buffer, agent.n_steps)
    return copy.deepcopy(agent.rollout_buffer)


def linearised(policy, observations):
    """Returns the actor linearised at `observations`, with the Fisher operator of all of them as `fisher`."""
    actor = linearise(policy, policy.inputs(np.asarray(observations)))
    return SimpleNamespace(**vars(actor), fisher=actor.fisher_of(None))


def estimate(agent, age=0):
    """The critic's values and advantages for a rollout, and its `RowSequences`. `age` 0 is the newest."""
    trainer = agent.trainer
    runs = RowSequences.of(trainer.buffer, trainer.buffer.recent[-1 - age])
    return trainer.learner.estimate(runs, trainer.schedule()), runs


def sampler(agent):
    """Returns a seeded sampler of the agent's replay buffer, like the one that the off-policy learner uses."""
    trainer = agent.trainer
    rng = np.random.default_rng(0)
    if relabeller := trainer.learner.relabeller:
        relabeller.check(trainer.buffer, rng)
    return ReplaySampler(trainer.buffer, trainer.policy, trainer.schedule(), rng, relabeller)
