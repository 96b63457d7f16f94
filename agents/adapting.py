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
from curvrl.envs.pool.shard import Rollout

_FEWEST_STEPS = 200
_LOWEST_LAMBDA = 0.8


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
    if not (recipe.adapt_horizon and recipe.gradient == "score"):
        return made
    assert recipe.gamma is not None and recipe.gae_lambda is not None
    # Noise that lasts has an effect that lasts, however quick the state.
    has_brief_noise = isinstance(policy.action_space, spaces.Box) and not (recipe.noise_correlation or recipe.use_sde)
    if is_first and has_brief_noise and (short := max(_persistence(rollout), _LOWEST_LAMBDA)) < recipe.gae_lambda:
        horizon.short_lambda = short
        made["lambda"] = f"The observations change quickly, so gae_lambda falls to {short}."
    if horizon.watch(rollout, recipe.gamma):
        if experience.reward_scale:  # or else the values would outgrow the critic
            experience.reward_scale = RewardScale(LONG_GAMMA)
        made["horizon"] = f"Only the episodes' first steps have improved, so gamma rises to {LONG_GAMMA}."
    return made


def _usable(rollout: Rollout) -> np.ndarray:
    """The steps that lie within an episode."""
    return ~rollout.dones if rollout.idle is None else ~(rollout.dones | rollout.idle)


def _persistence(rollout: Rollout) -> float:
    """The median correlation of an observed number with its next value, or 1 where that is unknown, as for images.

    Once the state has moved on, further rewards add more of later actions' noise than of this action's effect.
    """
    seen, usable = rollout.observations, _usable(rollout)
    parts = list(seen.values()) if isinstance(seen, dict) else [seen]
    if usable.sum() < _FEWEST_STEPS or any(part.ndim > 3 for part in parts):
        return 1.0
    numbers = np.dstack(parts).astype(float)
    before, after = numbers[:-1][usable], numbers[1:][usable]
    varies = np.ptp(before, axis=0) > 0
    if not varies.any():
        return 1.0
    changes = np.square(after - before).mean(axis=0)[varies] / (2 * before.var(axis=0)[varies])
    return round(1 - float(np.median(changes)), 2)


def _excess_noise(rollout: Rollout, policy: Policy) -> float:
    """How much too high the log std is, where the cost of large actions makes an episode's early end its best.

    The rest of the noise costs half of what a step without any would earn.
    """
    space, usable = policy.action_space, _usable(rollout)
    can_end = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings)
    rewards = rollout.rewards[usable]
    if not (isinstance(space, spaces.Box) and can_end and len(rewards) >= _FEWEST_STEPS and rewards.mean() < 0):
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
