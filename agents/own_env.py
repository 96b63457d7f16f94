"""What an agent that was given an id shows as its environment."""

from functools import cached_property
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from curvrl.agents.support import check_spaces
from curvrl.envs.factory import as_vec_env
from curvrl.envs.pool.shard import Rollout
from curvrl.envs.source import Source
from curvrl.envs.worlds.batches import number, row, stack

_SHORTEST_SHARE = 128  # steps of a world in one update


class OwnEnv(DummyVecEnv):
    """One environment, as SB3 makes from an id, with batched worlds behind it that follow its settings."""

    def __init__(self, source: Source) -> None:
        self.source, self.count = source, 1
        self._world_seed: int | None = None
        env = source.one()
        check_spaces(env.observation_space, env.action_space)
        super().__init__([lambda: env if is_wrapped(env, Monitor) else Monitor(Conforming(env))])

    @staticmethod
    def behind(env: VecEnv | None) -> "OwnEnv | None":
        """None for the user's environment, and for ours under the user's wrappers."""
        inner = env.venv if type(env) is VecTransposeImage else env
        return inner if isinstance(inner, OwnEnv) else None

    @cached_property
    def worlds(self) -> VecEnv:
        return BaseAlgorithm._wrap_env(self.source.worlds(self.count, self._world_seed))

    def share(self, count: int) -> None:
        if count != self.count:
            self.count = count
            self._close_worlds()

    def seed(self, seed: int | None = None) -> Any:
        self._world_seed = seed
        if "worlds" in vars(self):
            self.worlds.seed(seed)
        return super().seed(seed)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.envs[0].set_wrapper_attr(attr_name, value)
        if self.count > 1:
            self.worlds.set_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self.count > 1 and method_name != "action_masks" and not hasattr(Monitor, method_name):
            self.worlds.env_method(method_name, *args, **kwargs)
        return super().env_method(method_name, *args, indices=indices, **kwargs)

    def monitor(self, rollout: Rollout) -> None:
        """Add the worlds' episodes to those of this environment's Monitor."""
        monitor: Any = unwrap_wrapper(self.envs[0], Monitor)
        monitor.total_steps += rollout.rewards.size
        for episode in (info["episode"] for _, _, info in rollout.endings if "episode" in info):
            monitor.episode_returns.append(episode["r"])
            monitor.episode_lengths.append(episode["l"])
            monitor.episode_times.append(episode["t"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "worlds"}

    def close(self) -> None:
        super().close()
        self._close_worlds()

    def _close_worlds(self) -> None:
        if worlds := vars(self).pop("worlds", None):
            worlds.close()


class Conforming(gym.Wrapper):
    """Names an observation or reward that does not fit, where SB3's Monitor and DummyVecEnv would stumble over it."""

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return self._checked(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return self._checked(observation), number(reward, "reward"), *rest

    def _checked(self, observation: Any) -> Any:
        return row(stack(self.observation_space, [observation], 1), 0)


def environment(env: Any) -> Any:
    """Whatever the user gave, as something that SB3 takes and whose spaces we support."""
    env = OwnEnv(Source.parse({"env": env})) if isinstance(env, str) else as_vec_env(env)
    check_spaces(env.observation_space, env.action_space)
    return Conforming(env) if isinstance(env, gym.Env) and not is_wrapped(env, Monitor) else env


def world_count(samples: int, most: int) -> int:
    """How many worlds share an update's samples evenly, each with a stretch long enough for its returns."""
    return max(count for count in range(1, max(min(most, samples // _SHORTEST_SHARE), 1) + 1) if samples % count == 0)
