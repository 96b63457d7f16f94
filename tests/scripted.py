"""Whole rollouts of a policy that is a plain function."""

import numpy as np

from curvrl.envs.pool.rollout import Plan
from curvrl.envs.pool.spaces import ActionParts


class _Actor:
    def __init__(self, space, choose):
        self.parts = ActionParts(space)
        self.choose = choose

    def act(self, observations, state, noise, masks):
        actions = self.choose(observations, masks)
        return noise, actions, actions, state

    def log_probs(self, outputs, sampled, noise):
        return noise[..., 0]


def play(env, choose, steps):
    """`choose` gives the actions for observations and masks."""
    plan = Plan(_Actor(env.action_space, choose), np.zeros((steps, env.num_envs, 1)))
    return env.play(np.zeros((env.num_envs, 0)), plan)
