"""Warnings that say why a run cannot learn. Each is given once, with its remedy."""

import warnings
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.rules import Task
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.pool.spaces import leaf, name_of
from curvrl.envs.worlds.foreign import has_attr

_PATIENCE = 10_000  # samples to wait before warning that something never changes
_LONG_EPISODE = 1000
_MAX_CLIPPED_SHARE = 0.8
# How many episodes from a run's start and from its end are compared.
_MAX_EPISODES = 100
_MIN_EPISODES = 16
_CLEAR_RISE = 3.0  # standard errors


def clipped_share(rollout: Rollout, policy: Policy) -> float | None:
    """The share of continuous actions that lie outside their bounds. None if no action can be clipped."""
    parts = policy.parts
    if not parts.n_continuous or policy.network.squash_output:
        return None
    actions = rollout.actions[..., : parts.n_continuous]
    return float(((actions < parts.low) | (actions > parts.high)).mean())


class Diagnosis:
    """Checks rollouts for common faults. A check is dropped once a rollout refutes it, or once it has warned."""

    def __init__(self) -> None:
        self._pending_checks = {"endless", "reward", "clipped", "still", "outside"}
        self._first_step: Any = None
        self._steps = self._samples = 0
        self._episode_lengths: set[int] = set()
        self._first_returns: list[float] = []
        self._last_returns: deque[float] = deque(maxlen=_MAX_EPISODES)
        self._has_warned = False

    def examine(self, rollout: Rollout, policy: Policy, env: VecEnv) -> None:
        """Run the pending checks on a rollout."""
        if self._first_step is None:
            self._time_limit = time_limit_of(env)
            if policy.vec_normalize is None and unwrap_vec_normalize(env):  # it keeps the raw observations' space
                self._pending_checks.discard("outside")
        time_limit = self._time_limit
        obs = {path: leaf(rollout.observations, path) for path, _ in policy.encoder.leaves}
        rewards = rollout.rewards[~rollout.idle]
        for episode in (info["episode"] for _, _, info in rollout.endings if "episode" in info):
            n_first_episodes = _MAX_EPISODES if self._samples < _PATIENCE / 4 else _MIN_EPISODES
            returns = self._first_returns if len(self._first_returns) < n_first_episodes else self._last_returns
            returns.append(float(episode["r"]))
        self._first_step = self._first_step or (rollout.rewards[0, 0], {key: part[0, 0] for key, part in obs.items()})
        first_reward, first_obs = self._first_step
        self._steps += len(rollout.rewards)
        self._samples += rollout.rewards.size
        self._episode_lengths |= {info["episode"]["l"] for _, _, info in rollout.endings[:8] if "episode" in info}
        has_waited = self._samples >= _PATIENCE

        self._resolve(
            "endless",
            refuted=time_limit is not None or rollout.dones.any(),
            proven=has_waited and self._steps >= _LONG_EPISODE,
            message=f"No episode has ended in {self._steps:,} steps of each environment, so there is no return "
            "to show. Give the environment a time limit: max_episode_steps, in gymnasium.make or --env-options.",
        )
        has_terminated = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings)
        # A constant reward other than 0 still ranks actions if they can change an episode's length.
        length_can_vary = has_terminated and len(self._episode_lengths) != 1
        self._resolve(
            "reward",
            refuted=(rewards != first_reward).any() or (first_reward != 0 and length_can_vary),
            proven=has_waited and self._steps >= min(time_limit or 0, _LONG_EPISODE),
            message=f"Every reward in {self._samples:,} steps was {first_reward:g}, so no action looks better "
            "than another. Reward progress toward the goal, or start some episodes near it.",
        )
        if "still" in self._pending_checks:
            self._resolve(
                "still",
                refuted=any((part != first_obs[key]).any() for key, part in obs.items()),
                proven=has_waited,
                message="The observation never changes, so the policy can learn only one action for all states. "
                "Return the present state from reset() and step().",
            )
        share = clipped_share(rollout, policy) or 0.0
        self._resolve(
            "clipped",
            refuted=False,
            proven=share > _MAX_CLIPPED_SHARE and rollout.actions.size >= 100,
            message=f"{share:.0%} of the actions fall outside the action space and are clipped. "
            "Lower log_std_init, and leave scale_actions and bound_coef on.",
        )
        if "outside" in self._pending_checks and (problem := _describe_out_of_bounds(obs, policy)):
            message = f"{problem} Correct the environment's observation_space or its values."
            self._resolve("outside", refuted=False, proven=True, message=message)

    def conclude(self, recipe: Recipe, task: Task) -> None:
        """At the end of a run from fresh weights, warn if its returns have not risen by a standard error."""
        first = np.array(self._first_returns)
        last = np.array(self._last_returns)[-max(len(self._last_returns) // 4, _MIN_EPISODES) :]
        if self._has_warned or self._samples < _PATIENCE or len(last) < _MIN_EPISODES:
            return
        if _rise(first, last) > 1:
            return
        recent = np.array(self._last_returns)
        if not np.ptp(np.hstack([first, last])):
            remedy = (
                "No episode scored other than the rest: reward progress toward the goal, or show the way with imitate."
            )
        elif _rise(*np.array_split(recent, 2)) > _CLEAR_RISE:
            remedy = "The returns were rising at the end, so start a longer run."
        else:
            remedy = "Check that the actions change the reward, and that the observation holds what it depends on."
            if not recipe.memory:
                remedy += " If part of the state is hidden, use MlpLstmPolicy."
            if recipe.gradient == "score" and not task.why_not_off_policy:
                remedy += ' Otherwise try gradient="pathwise", which usually needs fewer steps.'
        warnings.warn(
            f"This run has not learned: its first episodes scored {first.mean():.4g}, and its last {last.mean():.4g}. "
            + remedy,
            stacklevel=5,
        )

    def _resolve(self, check: str, refuted: object, proven: object, message: str) -> None:
        """Drop a pending check that is refuted or proven, and warn unless it is refuted."""
        if check in self._pending_checks and (refuted or proven):
            self._pending_checks.remove(check)
            if not refuted:
                self._has_warned = True
                warnings.warn(message, stacklevel=5)


def time_limit_of(env: VecEnv) -> int | None:
    if hasattr(env.unwrapped, "time_limit"):
        return env.unwrapped.time_limit
    return getattr(env.get_attr("spec", 0)[0], "max_episode_steps", None) if has_attr(env, "spec") else None


def _rise(earlier: np.ndarray, later: np.ndarray) -> float:
    """How many standard errors the mean of the `later` returns lies above that of the `earlier` ones."""
    standard_error = np.sqrt(earlier.var() / len(earlier) + later.var() / len(later))
    return float(later.mean() - earlier.mean()) / max(float(standard_error), np.finfo(float).tiny ** 0.5)


def _describe_out_of_bounds(obs: dict[Any, np.ndarray], policy: Policy) -> str | None:
    """A sentence about the first observation that lies clearly outside its space, or None."""
    for path, space in policy.encoder.leaves:
        values = obs[path]
        if isinstance(space, spaces.Box) and values.dtype.kind == "f":
            half_range = space.high / 2 - space.low / 2
            slack = 0.01 * np.where(np.isfinite(half_range), half_range, 1) + 1e-6
            outside = (values + slack < space.low) | (values - slack > space.high)
            if outside.any():
                name = f"The observation {name_of(path)!r}" if path else "An observation"
                return f"{name} holds {values[outside][0]:g}, which does not fit its space {space}."
    return None
