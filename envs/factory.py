"""Builds a Stable-Baselines3 VecEnv from an environment id, a factory or a vector environment."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from curvrl.common.processes import usable_cores
from curvrl.envs.making.makers import find_factory, is_ready_made
from curvrl.envs.multiagent.game import is_game
from curvrl.envs.worlds.base import Worlds, env_seeds
from curvrl.errors import require, require_choice

if TYPE_CHECKING:
    from curvrl.envs.pool.vec_env import ShardedVecEnv


def make_vec_env(
    env_id: str | Callable[..., Any] | VectorEnv | Worlds,
    n_envs: int = 1,
    seed: int | None = None,
    *,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
    action_repeat: int = 1,
) -> "ShardedVecEnv":
    """A Stable-Baselines3 VecEnv with raw observations and rewards, whose episodes are monitored.

    Args:
        env_id: a Gymnasium id; a function or class that makes one environment; a class of `Worlds`; `module:name` or
            `file.py:name` for any of these; or a vector or PettingZoo environment, or a function that makes one.
        n_envs: the number of environments. A vector environment keeps its size, unless its function takes `num_envs`.
            Each copy of a PettingZoo `ParallelEnv` takes a row for each of its agents.
        seed: gives every environment its own random stream, shared with no other seed.
        workers: the processes to spread the environments over, by default one for each core. With 1, the
            environments run in this process. Results do not depend on it. Environments that use PyBullet's default
            client get a process each, whatever it is.
        env_kwargs: arguments for each environment. `max_episode_steps` is always accepted.
        wrapper_class, wrapper_kwargs: wrap each environment. Episode statistics are taken beneath the wrapper.
        monitor_kwargs: `info_keywords` names entries of an episode's last info to copy into `info["episode"]`.
        info_keys: numbers in `info` whose means over an episode go into `info["episode"]["info"]`.
        action_repeat: holds each action for this many steps, beneath `wrapper_class`. Rewards and `info["cost"]` are
            summed. Everything above then counts decisions, but `max_episode_steps` counts the simulator's steps.
    """
    from curvrl.envs.pool.placement import Pool

    require(n_envs >= 1, f"n_envs must be at least 1, but is {n_envs}.")
    require(workers is None or workers >= 1, f"workers must be at least 1, but is {workers}.")
    is_count = isinstance(action_repeat, int | np.integer) and action_repeat >= 1
    require(is_count, f"action_repeat must be a whole number of at least 1, not {action_repeat!r}.")
    require(wrapper_class is not None or not wrapper_kwargs, "wrapper_kwargs needs a wrapper_class.")
    # The last two are accepted for SB3 compatibility and ignored: no file is written, and early resets are allowed.
    for name in monitor_kwargs or ():
        require_choice("entry of monitor_kwargs", name, ("info_keywords", "allow_early_resets", "override_existing"))
    info_keywords = (monitor_kwargs or {}).get("info_keywords", ())
    require(str not in (type(info_keywords), type(info_keys)), "info_keywords and info_keys are lists of names.")
    factory = dataclasses.replace(find_factory(env_id, dict(env_kwargs or {})), action_repeat=action_repeat)
    if wrapper_class is not None:
        factory = dataclasses.replace(factory, wrapper=partial(wrapper_class, **wrapper_kwargs or {}))
    require(n_envs == 1 or not is_game(env_id), f"For {n_envs} copies of {env_id}, give the function that makes it.")
    if is_ready_made(env_id):
        n_envs = 1
    elif factory.kind == "vector" and wrapper_class is None and action_repeat == 1:
        workers = 1
    elif factory.options.get("render_mode") == "human":
        workers = workers or 1
    workers = min(workers or usable_cores(), n_envs)
    pool = Pool(factory, env_seeds(seed, n_envs), workers, info_keywords, info_keys)

    from curvrl.envs.pool.vec_env import ShardedVecEnv  # late: torch loads while the workers start, and not in them

    env = ShardedVecEnv(pool, action_repeat)
    env.seed(seed)
    return env


def as_vec_env(env: Any) -> Any:
    """Convert a vector environment, a PettingZoo one or `Worlds` to a VecEnv. Return anything else unchanged."""
    if not is_ready_made(env):
        return env
    converted = make_vec_env(env)
    converted.forget_seeds()  # its owner may have seeded it
    return converted


def make_env(
    env_id: str | Callable[..., Any],
    action_repeat: int = 1,
    wrapper: Callable[[gym.Env], gym.Env] | None = None,
    /,
    **options: Any,
) -> gym.Env:
    """One isolated, unmonitored environment, which draws `rgb_array` frames if it can and no mode is named."""
    from curvrl.envs.pool.masks import with_mask_method
    from curvrl.envs.pool.placement import Pool, must_leave_process
    from curvrl.envs.pool.remote_env import RemoteEnv

    factory = dataclasses.replace(
        find_factory(env_id, options), action_repeat=action_repeat, wrapper=wrapper, is_single=True
    )
    env = (
        RemoteEnv(Pool(factory, env_seeds(None, 1), 1, must_leave=True))
        if must_leave_process(factory)
        else factory.single()
    )
    if "render_mode" not in options and env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    return with_mask_method(env)
