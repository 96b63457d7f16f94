"""The VecEnv that an agent exposes when it is given an id, or an environment that SB3's DummyVecEnv cannot hold."""

import inspect
from collections.abc import Sequence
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
from curvrl.envs.factory import as_vec_env, make_vec_env
from curvrl.envs.multiagent.roster import STATE, roster_of
from curvrl.envs.multiagent.simultaneous import NeedsVecEnv
from curvrl.envs.pool.masks import with_mask_method
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.pool.spaces import flat_mask, leaves
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.source import Source
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.batches import number, row, stack
from curvrl.envs.worlds.costs import with_cost_in_info
from curvrl.errors import require


class OneEnv(DummyVecEnv):
    """A DummyVecEnv of one environment, whose observations may be nested to any depth."""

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
    """The single environment that SB3 would make from an id, in front of the batch of environments that trains.

    Attributes:
        count: the number of environments in the batch, which `set_attr` and `env_method` also reach.
        is_learning: true during `learn`. The single environment is idle then, so `get_attr` reads the batch's first.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = 1
        self.is_learning = False
        self.action_repeat = source.action_repeat
        self._batch_seed: int | None = None
        super().__init__(source.one())

    @staticmethod
    def behind(env: VecEnv | None) -> "OwnEnv | None":
        """Return the `OwnEnv` that `env` is. None for the user's environment, or ours under the user's wrappers."""
        inner = env.venv if type(env) is VecTransposeImage else env
        return inner if isinstance(inner, OwnEnv) else None

    @cached_property
    def batch(self) -> VecEnv:
        """The batch of environments, which is made on first use."""
        return vectorised(self.source.make_envs(self.count, self._batch_seed))

    def share(self, count: int) -> None:
        """Set the number of environments in the batch. A batch of another size is closed."""
        if count != self.count:
            self.count = count
            self._close_batch()

    def seed(self, seed: int | None = None) -> Any:
        self._batch_seed = seed
        if "batch" in vars(self):
            self.batch.seed(seed)
        return super().seed(seed)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        reads_batch = self.is_learning and self.count > 1 and attr_name not in vars(self.envs[0])
        return self.batch.get_attr(attr_name, 0) if reads_batch else super().get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.envs[0].set_wrapper_attr(attr_name, value)
        if self.count > 1:
            self.batch.set_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self.count > 1 and method_name != "action_masks" and not hasattr(Monitor, method_name):
            answers = self.batch.env_method(method_name, *args, **kwargs)
            if self.is_learning:
                super().env_method(method_name, *args, **kwargs)
                return answers[:1]
        return super().env_method(method_name, *args, indices=indices, **kwargs)

    def monitor(self, rollout: Rollout) -> None:
        """Add the batch's finished episodes to the single environment's Monitor."""
        monitor: Any = unwrap_wrapper(self.envs[0], Monitor)
        monitor.total_steps += rollout.rewards.size
        for episode in (info["episode"] for _, _, info in rollout.endings if "episode" in info):
            monitor.episode_returns.append(episode["r"])
            monitor.episode_lengths.append(episode["l"])
            monitor.episode_times.append(episode["t"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "batch"}

    def close(self) -> None:
        super().close()
        self._close_batch()

    def _close_batch(self) -> None:
        if batch := vars(self).pop("batch", None):
            batch.close()


class Conforming(gym.Wrapper):
    """Raises a clear error for a malformed observation or reward, before SB3's Monitor or DummyVecEnv fails on it."""

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return self._checked(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, *rest = with_cost_in_info(self.env.step(action))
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
    """Wrap `env` in a Monitor, and in `TerminalMask` if it has action masks, unless it is wrapped so already."""
    env = with_mask_method(env) if is_wrapped(env, Monitor) else Monitor(with_mask_method(Conforming(env)))
    return TerminalMask(env) if env.has_wrapper_attr("action_masks") and not is_wrapped(env, TerminalMask) else env


def action_repeat_of(env: VecEnv) -> int:
    return vars(env.unwrapped).get("action_repeat", 1)


def add_state_if_asked(env: Any, critic_only: Sequence[str]) -> None:
    """Have a game with simultaneous moves add its `state()` to the observations, if `critic_only` names that."""
    roster = roster_of(env) if isinstance(env, VecEnv) else None
    if roster and STATE in critic_only and STATE not in getattr(env.observation_space, "spaces", ()):
        require(not roster.takes_turns, f"The critic can see the game's {STATE}() only where the agents move at once.")
        require(
            isinstance(env, ShardedVecEnv),
            f"For critic_only={STATE!r}, call the VecEnv's add_state_to_observations() before you wrap it.",
        )
        env.add_state_to_observations()


def _made_from(source: Source, n_envs: int) -> VecEnv:
    try:
        return OwnEnv(source)
    except NeedsVecEnv:
        return source.make_envs(n_envs, None)


def vectorised(env: Any, action_repeat: int = 1, n_envs: int = 1, critic_only: Sequence[str] = ()) -> VecEnv:
    """Return the user's `env` as a VecEnv with supported spaces, with its images transposed as SB3 does.

    An environment that is made here, from an id, a `Source` or a function, holds each action for `action_repeat` steps.
    Unless it is an `OwnEnv`, it has `n_envs` copies.
    """
    require(not inspect.ismodule(env), "The environment is a module. Give its function, such as env or parallel_env.")
    if isinstance(env, str):
        env = Source.parse({"env": env, "action_repeat": action_repeat})
    if isinstance(env, Source):
        env = _made_from(env, n_envs)
    elif isinstance(env, type) or (callable(env) and not hasattr(env, "action_space")):
        env = make_vec_env(env, n_envs, action_repeat=action_repeat)
    else:
        env = as_vec_env(env)
    add_state_if_asked(env, critic_only)
    check_spaces(env.observation_space, env.action_space)
    space_leaves = leaves(env.observation_space)
    is_flat = not isinstance(env.observation_space, gym.spaces.Tuple) and all(len(path) < 2 for path, _ in space_leaves)
    if not isinstance(env, VecEnv):
        single = monitored(env)
        env = DummyVecEnv([lambda: single]) if is_flat else OneEnv(single)
    needs_transpose = any(is_image_space(part) and channels_first(part) is not part for _, part in space_leaves)
    return (
        VecTransposeImage(env) if is_flat and needs_transpose and not is_vecenv_wrapped(env, VecTransposeImage) else env
    )
