"""Why a run cannot learn, said once and with the remedy."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.policy import Policy
from curvrl.envs.pool.shard import Rollout

_PATIENCE = 10_000  # samples before anything is said for want of a change
_LONG_EPISODE = 1000
_MOSTLY = 0.8


def clipped_share(rollout: Rollout, policy: Policy) -> float | None:
    space = policy.action_space
    if not isinstance(space, spaces.Box) or policy.network.squash_output:
        return None
    actions = rollout.actions.reshape(-1, *space.shape)
    return float(((actions < space.low) | (actions > space.high)).mean())


class Diagnosis:
    """Each suspicion is dropped once a rollout refutes it, or once it has been said."""

    def __init__(self) -> None:
        self._open = {"endless", "reward", "clipped", "still", "outside"}
        self._first: Any = None
        self._steps = self._samples = 0
        self._lengths: set[int] = set()

    def examine(self, rollout: Rollout, policy: Policy, env: VecEnv) -> None:
        if self._first is None:
            self._time_limit = _time_limit(env)
            if policy.outer is None and unwrap_vec_normalize(env):  # it keeps the raw observations' space
                self._open.discard("outside")
        time_limit = self._time_limit
        observed = rollout.observations if isinstance(rollout.observations, dict) else {None: rollout.observations}
        rewards = rollout.rewards if rollout.idle is None else rollout.rewards[~rollout.idle]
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

    def _judge(self, suspicion: str, refuted: object, proven: object, message: str) -> None:
        if suspicion in self._open and (refuted or proven):
            self._open.remove(suspicion)
            if not refuted:
                warnings.warn(message, stacklevel=5)


def _time_limit(env: VecEnv) -> int | None:
    if hasattr(env.unwrapped, "time_limit"):
        return env.unwrapped.time_limit
    return env.get_attr("_max_episode_steps", 0)[0] if env.has_attr("_max_episode_steps") else None


def _stray(observed: dict[Any, np.ndarray], policy: Policy) -> str | None:
    for key, values in observed.items():
        space: Any = policy.observation_space if key is None else policy.observation_space[key]  # type: ignore[index]
        if isinstance(space, spaces.Box) and values.dtype.kind == "f":
            slack = 0.01 * np.where(np.isfinite(width := space.high / 2 - space.low / 2), width, 1) + 1e-6
            outside = (values + slack < space.low) | (values - slack > space.high)
            if outside.any():
                name = "An observation" if key is None else f"The observation {key!r}"
                return f"{name} holds {values[outside][0]:g}, which does not fit its space {space}."
    return None
