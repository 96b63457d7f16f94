"""Collects whole rollouts with a plain function as the policy."""

import numpy as np

from curvrl.envs.pool.rollout import Plan
from curvrl.envs.pool.spaces import ActionParts


class _ScriptedActor:
    def __init__(self, space, choose):
        self.parts = ActionParts(space)
        self.choose = choose

    def act(self, observations, state, noise, masks):
        actions = self.choose(observations, masks)
        return noise, actions, actions, state

    def log_probs(self, outputs, sampled, noise):
        return noise[..., 0]


def collect(env, choose, steps):
    """Returns a rollout of `steps` steps in each environment, with actions from `choose(observations, masks)`."""
    plan = Plan(_ScriptedActor(env.action_space, choose), np.zeros((steps, env.num_envs, 1)))
    return env.collect_rollout(np.zeros((env.num_envs, 0)), plan)
