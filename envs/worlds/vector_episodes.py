"""Where a vector environment's true episodes are counted: beneath what normalises or clips rewards, or ends lives."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from curvrl.envs.worlds.base import Info, Start
from curvrl.envs.worlds.batches import number
from curvrl.envs.worlds.episodes import is_monitor

#: In the info of a world that normalises its rewards: the sum of the raw ones since its reset.
RAW_RETURN = "curvrl.return"


class VectorTally(VectorWrapper):
    """Counts each world's present episode. That of a world that `is_over` stays until the next step or its reset.

    Gymnasium's own count will not do: before 1.4, it loses a step of each episode under same-step resets.
    """

    def __init__(self, env: VectorEnv, idles: bool) -> None:
        super().__init__(env)
        self.returns = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, int)
        self.is_over = np.zeros(env.num_envs, bool)
        self.will_idle = np.zeros(env.num_envs, bool)
        self._idles, self._is_on_pool = idles, is_pool(env)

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
        self.is_over, self.will_idle = is_over, ended & self._idles
        return result

    def forget(self, worlds: Any) -> None:
        self.returns[worlds] = self.lengths[worlds] = self.will_idle[worlds] = 0


class _RawReturn(gym.Wrapper):
    _total = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        self._total = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._total += number(reward, "reward")
        return observation, reward, terminated, truncated, {**info, RAW_RETURN: self._total}


def is_pool(env: Any) -> bool:
    return hasattr(env, "all_env_ids")


def count_in_worlds(layer: Any, beneath: list[bool]) -> bool:
    """For `fold`. Whether single worlds report their own returns, which those that normalise them are made to do."""
    if isinstance(layer, gym.wrappers.NormalizeReward) and not any(beneath):
        layer.env = _RawReturn(layer.env)
        return True
    return any(beneath) or isinstance(layer, _RawReturn) or is_monitor(layer)


def vector_tally(env: Any, idles: bool) -> VectorTally | None:
    """The tally on an envpool, or beneath the innermost wrapper that normalises or counts. Others need none."""
    chain = [env]
    while isinstance(chain[-1], VectorWrapper):
        chain.append(chain[-1].env)
    if found := [layer for layer in chain if isinstance(layer, VectorTally)]:
        return found[0]
    kinds = VectorWrapper if is_pool(chain[-1]) else vector.NormalizeReward | vector.RecordEpisodeStatistics
    if above := [layer for layer in chain if isinstance(layer, kinds)]:
        above[-1].env = tally = VectorTally(above[-1].env, idles)
        return tally
    return VectorTally(env, idles) if is_pool(env) and "episodic_life" in env.config else None
