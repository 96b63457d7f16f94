"""What an agent shows as its environment where it is given an id, or one that SB3 cannot hold."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from curvrl.agents.policy.spaces import channels_first, check_spaces
from curvrl.envs.factory import as_vec_env
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.pool.spaces import flat_mask, leaves
from curvrl.envs.source import Source
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.batches import number, row, stack


class OneEnv(DummyVecEnv):
    """SB3's for one environment, whose observations may be nested to any depth."""

    def __init__(self, env: gym.Env) -> None:
        check_spaces(env.observation_space, env.action_space)
        self.envs = [monitored(env)]
        VecEnv.__init__(self, 1, env.observation_space, env.action_space)
        self.buf_dones = np.zeros(1, bool)
        self.buf_rews = np.zeros(1, np.float32)
        self.buf_infos = [{}]
        self.metadata = env.metadata

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        self._observation = obs

    def _obs_from_buf(self) -> Any:
        return stack(self.observation_space, [self._observation], 1)


class OwnEnv(OneEnv):
    """One environment, as SB3 makes from an id, with batched worlds behind it that follow its settings.

    Attributes:
        is_learning: meanwhile `get_attr` reads the first of the worlds, since this one stands still.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = 1
        self.is_learning = False
        self.action_repeat = source.action_repeat
        self._world_seed: int | None = None
        super().__init__(source.one())

    @staticmethod
    def behind(env: VecEnv | None) -> "OwnEnv | None":
        """None for the user's environment, and for ours under the user's wrappers."""
        inner = env.venv if type(env) is VecTransposeImage else env
        return inner if isinstance(inner, OwnEnv) else None

    @cached_property
    def worlds(self) -> VecEnv:
        return vectorised(self.source.worlds(self.count, self._world_seed))

    def share(self, count: int) -> None:
        if count != self.count:
            self.count = count
            self._close_worlds()

    def seed(self, seed: int | None = None) -> Any:
        self._world_seed = seed
        if "worlds" in vars(self):
            self.worlds.seed(seed)
        return super().seed(seed)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        is_of_worlds = self.is_learning and self.count > 1 and attr_name not in vars(self.envs[0])
        return self.worlds.get_attr(attr_name, 0) if is_of_worlds else super().get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.envs[0].set_wrapper_attr(attr_name, value)
        if self.count > 1:
            self.worlds.set_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self.count > 1 and method_name != "action_masks" and not hasattr(Monitor, method_name):
            answers = self.worlds.env_method(method_name, *args, **kwargs)
            if self.is_learning:
                super().env_method(method_name, *args, **kwargs)
                return answers[:1]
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


class TerminalMask(gym.Wrapper):
    """Reports the action mask of a truncated episode's last observation, before a VecEnv resets it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = info | {TERMINAL_MASK: flat_mask(self.env.get_wrapper_attr("action_masks")())}
        return observation, reward, terminated, truncated, info


def monitored(env: gym.Env) -> gym.Env:
    env = env if is_wrapped(env, Monitor) else Monitor(Conforming(env))
    return TerminalMask(env) if env.has_wrapper_attr("action_masks") and not is_wrapped(env, TerminalMask) else env


def action_repeat_of(env: VecEnv) -> int:
    return vars(env.unwrapped).get("action_repeat", 1)


def vectorised(env: Any, action_repeat: int = 1) -> VecEnv:
    """Whatever the user gave, as a VecEnv whose spaces we support, with its images turned as SB3 turns them.

    The environment of an id holds each action for `action_repeat` steps.
    """
    env = (
        OwnEnv(Source.parse({"env": env, "action_repeat": action_repeat})) if isinstance(env, str) else as_vec_env(env)
    )
    check_spaces(env.observation_space, env.action_space)
    found = leaves(env.observation_space)
    is_flat = not isinstance(env.observation_space, gym.spaces.Tuple) and all(len(path) < 2 for path, _ in found)
    if not isinstance(env, VecEnv):
        single = monitored(env)
        env = DummyVecEnv([lambda: single]) if is_flat else OneEnv(single)
    is_turned = any(is_image_space(part) and channels_first(part) is not part for _, part in found)
    return VecTransposeImage(env) if is_flat and is_turned and not is_vecenv_wrapped(env, VecTransposeImage) else env


def asker(env: VecEnv) -> Callable[..., Any]:
    """What calls a method of one world, in this process where there is one."""
    if isinstance(inner := env.unwrapped, DummyVecEnv):
        return lambda name, *arguments: inner.envs[0].get_wrapper_attr(name)(*arguments)
    return lambda name, *arguments: env.env_method(
        name, *arguments, indices=0 if inner.has_attr("np_random") else None
    )[0]
