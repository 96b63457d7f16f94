"""The defaults that follow what a run measures: its first noise, and its horizon."""

import math

import numpy as np
from gymnasium import spaces

from curvrl.agents.course import Course
from curvrl.agents.experience import Experience
from curvrl.agents.horizon import LONG_GAMMA, Horizon
from curvrl.agents.normaliser import RewardScale
from curvrl.agents.policy import Policy
from curvrl.agents.recipe import Recipe
from curvrl.envs.shard import Rollout

_FEWEST_REWARDS = 200


def adapt(
    recipe: Recipe, policy: Policy, experience: Experience, course: Course, horizon: Horizon, is_first: bool
) -> dict[str, str]:
    """See the newest rollout, and give a sentence for each choice that is made."""
    rollout, made = experience.kept[-1][0], {}
    if is_first:
        made["gradient"] = f"The gradient is {recipe.gradient}."
    if is_first and recipe.adapt_noise and recipe.final_std_ratio and (cut := _excess_noise(rollout, policy)):
        course.noise_cut = cut
        made["noise"] = f"The noise costs more than a step earns, so its log std falls by {cut:.2f}."
    assert recipe.gamma is not None
    if recipe.adapt_horizon and recipe.gradient == "score" and horizon.watch(rollout, recipe.gamma):
        if experience.reward_scale:  # or else the values would outgrow the critic
            experience.reward_scale = RewardScale(LONG_GAMMA)
        made["horizon"] = f"Only the episodes' first steps have improved, so gamma rises to {LONG_GAMMA}."
    return made


def _excess_noise(rollout: Rollout, policy: Policy) -> float:
    """How much too high the log std is, where the cost of large actions makes an episode's early end its best.

    The rest of the noise costs half of what a step without any would earn.
    """
    space, usable = policy.action_space, ~rollout.dones if rollout.idle is None else ~(rollout.dones | rollout.idle)
    can_end = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings)
    rewards = rollout.rewards[usable]
    if not (isinstance(space, spaces.Box) and can_end and len(rewards) >= _FEWEST_REWARDS and rewards.mean() < 0):
        return 0.0
    low, high = space.low.ravel(), space.high.ravel()
    half = np.where(high > low, high / 2 - low / 2, 1)
    actions = (rollout.actions[usable].reshape(len(rewards), -1) - (low / 2 + high / 2)) / half
    efforts = np.square(actions.clip(-1, 1)).sum(axis=1, dtype=float)
    if not efforts.std():
        return 0.0
    (slope, at_rest), covariance = np.polyfit(efforts, rewards, 1, cov=True)
    if at_rest < max(3 * math.sqrt(covariance[1, 1]), -rewards.mean() / 3):  # idling earns little, or nothing for sure
        return 0.0
    return max(math.log(-slope * actions.var(axis=0).sum() / (at_rest / 2)) / 2, 0.0)
