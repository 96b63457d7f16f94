"""Why a run cannot learn, said once and with the remedy."""

import warnings
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.spaces import name_of
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.pool.spaces import leaf

_PATIENCE = 10_000  # samples before anything is said for want of a change
_LONG_EPISODE = 1000
_MOSTLY = 0.8
_EPISODES, _FEWEST_EPISODES = 100, 16  # at a run's start and at its end, to be compared


def clipped_share(rollout: Rollout, policy: Policy) -> float | None:
    parts = policy.parts
    if not parts.n_continuous or policy.network.squash_output:
        return None
    actions = rollout.actions[..., : parts.n_continuous]
    return float(((actions < parts.low) | (actions > parts.high)).mean())


class Diagnosis:
    """Each suspicion is dropped once a rollout refutes it, or once it has been said."""

    def __init__(self) -> None:
        self._open = {"endless", "reward", "clipped", "still", "outside"}
        self._first: Any = None
        self._steps = self._samples = 0
        self._lengths: set[int] = set()
        self._first_returns: list[float] = []
        self._last_returns: deque[float] = deque(maxlen=_EPISODES)
        self._has_spoken = False

    def examine(self, rollout: Rollout, policy: Policy, env: VecEnv) -> None:
        if self._first is None:
            self._time_limit = _time_limit(env)
            if policy.vec_normalize is None and unwrap_vec_normalize(env):  # it keeps the raw observations' space
                self._open.discard("outside")
        time_limit = self._time_limit
        observed = {path: leaf(rollout.observations, path) for path, _ in policy.encoder.leaves}
        rewards = rollout.rewards[~rollout.idle]
        for episode in (info["episode"] for _, _, info in rollout.endings if "episode" in info):
            is_early = len(self._first_returns) < (_EPISODES if self._samples < _PATIENCE / 4 else _FEWEST_EPISODES)
            (self._first_returns if is_early else self._last_returns).append(float(episode["r"]))
        self._first = self._first or (rollout.rewards[0, 0], {key: part[0, 0] for key, part in observed.items()})
        reward, first = self._first
        self._steps, self._samples = self._steps + len(rollout.rewards), self._samples + rollout.rewards.size
        self._lengths |= {info["episode"]["l"] for _, _, info in rollout.endings[:8] if "episode" in info}
        has_waited = self._samples >= _PATIENCE

        self._judge(
            "endless",
            refuted=time_limit is not None or rollout.dones.any(),
            proven=has_waited and self._steps >= _LONG_EPISODE,
            message=f"No episode has ended in {self._steps:,} steps of each world, so there is no return to show. "
            "Give the environment a time limit: max_episode_steps, in gymnasium.make or --env-options.",
        )
        can_end = any(not info.get("TimeLimit.truncated") for _, _, info in rollout.endings) and len(self._lengths) != 1
        self._judge(
            "reward",
            refuted=(rewards != reward).any() or (reward != 0 and can_end),  # then an episode's length tells
            proven=has_waited and self._steps >= min(time_limit or 0, _LONG_EPISODE),
            message=f"Every reward in {self._samples:,} steps was {reward:g}, so no action looks better than another. "
            "Reward progress toward the goal, or start some episodes near it.",
        )
        if "still" in self._open:
            self._judge(
                "still",
                refuted=any((part != first[key]).any() for key, part in observed.items()),
                proven=has_waited,
                message="The observation never changes, so the policy can learn only one action for all states. "
                "Return the present state from reset() and step().",
            )
        share = clipped_share(rollout, policy) or 0.0
        self._judge(
            "clipped",
            refuted=False,
            proven=share > _MOSTLY and rollout.actions.size >= 100,
            message=f"{share:.0%} of the actions fall outside the action space and are clipped. "
            "Lower log_std_init, and leave scale_actions and bound_coef on.",
        )
        if "outside" in self._open and (stray := _stray(observed, policy)):
            self._judge("outside", False, True, f"{stray} Correct the environment's observation_space or its values.")

    def conclude(self, recipe: Recipe) -> None:
        """At the end of a run from fresh weights."""
        first = np.array(self._first_returns)
        last = np.array(self._last_returns)[-max(len(self._last_returns) // 4, _FEWEST_EPISODES) :]
        if self._has_spoken or self._samples < _PATIENCE or len(last) < _FEWEST_EPISODES:
            return
        if last.mean() - first.mean() > np.sqrt(first.var() / len(first) + last.var() / len(last)):
            return
        if not np.ptp(np.hstack([first, last])):
            remedy = (
                "No episode scored other than the rest: reward progress toward the goal, or show the way with imitate."
            )
        elif recipe.gradient == "score" and self._samples < 200_000:
            remedy = 'The score gradient needs many steps: train for longer, or try gradient="pathwise".'
        else:
            remedy = "Train for longer, or raise effort. If the observation hides part of the state, use MlpLstmPolicy."
        warnings.warn(
            f"This run has not learned: its first episodes scored {first.mean():.4g}, and its last {last.mean():.4g}. "
            + remedy,
            stacklevel=5,
        )

    def _judge(self, suspicion: str, refuted: object, proven: object, message: str) -> None:
        if suspicion in self._open and (refuted or proven):
            self._open.remove(suspicion)
            if not refuted:
                self._has_spoken = True
                warnings.warn(message, stacklevel=5)


def _time_limit(env: VecEnv) -> int | None:
    if hasattr(env.unwrapped, "time_limit"):
        return env.unwrapped.time_limit
    return getattr(env.get_attr("spec", 0)[0], "max_episode_steps", None) if env.has_attr("spec") else None


def _stray(observed: dict[Any, np.ndarray], policy: Policy) -> str | None:
    for path, space in policy.encoder.leaves:
        values = observed[path]
        if isinstance(space, spaces.Box) and values.dtype.kind == "f":
            slack = 0.01 * np.where(np.isfinite(width := space.high / 2 - space.low / 2), width, 1) + 1e-6
            outside = (values + slack < space.low) | (values - slack > space.high)
            if outside.any():
                name = f"The observation {name_of(path)!r}" if path else "An observation"
                return f"{name} holds {values[outside][0]:g}, which does not fit its space {space}."
    return None
