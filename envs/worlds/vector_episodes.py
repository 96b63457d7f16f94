"""Counts a vector environment's true episodes, beneath wrappers that normalise or clip rewards, or end lives."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from curvrl.envs.worlds.base import Info, Start
from curvrl.envs.worlds.batches import number
from curvrl.envs.worlds.episodes import is_monitor

#: Info key, in an environment that normalises its rewards: the sum of the raw rewards since its reset.
RAW_RETURN = "curvrl.return"


class VectorTally(VectorWrapper):
    """Counts the return and length of each environment's current episode.

    The counts of an episode that `is_over` stay until the next step or reset. `idles` says whether an environment
    spends the step after an episode's end on its reset. Gymnasium's own count cannot be used: before 1.4, it loses a
    step of each episode under same-step resets.
    """

    def __init__(self, env: VectorEnv, idles: bool) -> None:
        super().__init__(env)
        self.returns = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, int)
        self.is_over = np.zeros(env.num_envs, bool)
        self.will_idle = np.zeros(env.num_envs, bool)
        self._idles = idles
        self._is_on_pool = is_pool(env)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> Start:
        self.forget(options["reset_mask"] if options is not None and "reset_mask" in options else slice(None))
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        _, rewards, terminated, truncated, info = result = self.env.step(actions)
        ended = is_over = np.logical_or(terminated, truncated)
        if self._is_on_pool and "reward" in info and "terminated" in info:  # Atari's unclipped reward and game over
            rewards = info["reward"]
            is_over = np.logical_or(info["terminated"], truncated)
        self.returns = np.where(self.is_over, 0, self.returns) + np.where(self.will_idle, 0, rewards)
        self.lengths = np.where(self.is_over, 0, self.lengths) + ~self.will_idle
        self.is_over = is_over
        self.will_idle = ended & self._idles
        return result

    def forget(self, envs: Any) -> None:
        """Zero the counts of `envs`: indices, a mask or a slice."""
        self.returns[envs] = self.lengths[envs] = self.will_idle[envs] = 0


class _RawReturn(gym.Wrapper):
    """Reports the episode's return so far in `info[RAW_RETURN]`."""

    _total = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        self._total = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._total += number(reward, "reward")
        return observation, reward, terminated, truncated, {**info, RAW_RETURN: self._total}


def is_pool(env: Any) -> bool:
    """Whether this is an envpool environment."""
    return hasattr(env, "all_env_ids")


def count_in_sub_envs(layer: Any, beneath: list[bool]) -> bool:
    """For `fold`: whether the sub-environments report their own returns. Makes those that normalise rewards do so."""
    if isinstance(layer, gym.wrappers.NormalizeReward) and not any(beneath):
        layer.env = _RawReturn(layer.env)
        return True
    return any(beneath) or isinstance(layer, _RawReturn) or is_monitor(layer)


def vector_tally(env: Any, idles: bool) -> VectorTally | None:
    """Find or insert a `VectorTally`: on an envpool, or beneath the innermost wrapper that normalises or counts.

    Returns None for other environments, which need none.
    """
    chain = [env]
    while isinstance(chain[-1], VectorWrapper):
        chain.append(chain[-1].env)
    if tallies := [layer for layer in chain if isinstance(layer, VectorTally)]:
        return tallies[0]
    kinds = VectorWrapper if is_pool(chain[-1]) else vector.NormalizeReward | vector.RecordEpisodeStatistics
    if above := [layer for layer in chain if isinstance(layer, kinds)]:
        above[-1].env = tally = VectorTally(above[-1].env, idles)
        return tally
    return VectorTally(env, idles) if is_pool(env) and "episodic_life" in env.config else None
