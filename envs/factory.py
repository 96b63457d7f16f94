"""From an environment's id to a vector environment."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from curvrl.envs.robots import ROBOTS
from curvrl.envs.worlds import GymWorlds, Worlds
from curvrl.errors import UserError, require, require_keywords, unknown_name
from curvrl.processes import usable_cores

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_REFERENCE_PACKAGE = "pybullet_envs_gymnasium"


def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    *,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> "VecEnv":
    """A Stable-Baselines3 VecEnv with raw observations and rewards, whose episodes are monitored.

    Args:
        env_id: a Gymnasium id, `module:id` to import the module first, or a function that makes one world.
        n_envs: the number of worlds.
        seed: gives every world its own random stream, shared with no other seed.
        workers: the processes to spread the worlds over, by default one for each core. With 1, the
            worlds live in this process. Results do not depend on it.
        env_kwargs: arguments for each world.
    """
    from curvrl.envs.workers import LocalShard, WorkerShard

    require(n_envs >= 1, f"n_envs must be at least 1, but is {n_envs}.")
    require(workers is None or workers >= 1, f"workers must be at least 1, but is {workers}.")
    make_worlds = find_worlds(env_id, dict(env_kwargs or {}))
    workers = min(workers or usable_cores(), n_envs)
    counts = [len(range(worker, n_envs, workers)) for worker in range(workers)]
    kind = LocalShard if workers == 1 else WorkerShard
    shards = [kind(partial(make_worlds, count)) for count in counts]

    from curvrl.envs.vec_env import ShardedVecEnv  # loads torch, which workers must not, while they start

    env = ShardedVecEnv(shards, counts)
    env.seed(seed)
    return env


def find_worlds(env_id: str | Callable[..., gym.Env], options: dict[str, Any]) -> Callable[[int], Worlds]:
    """What builds a number of these worlds, in this process or another. Refuses unknown names."""
    if not isinstance(env_id, str):
        return partial(GymWorlds, partial(env_id, **options))
    if env_id in ROBOTS:
        from curvrl.envs.locomotion import LocomotionWorlds

        require_keywords(f"option of {env_id}", options, LocomotionWorlds)
        return partial(LocomotionWorlds, ROBOTS[env_id], **options)
    return partial(GymWorlds, partial(_make, _find_spec(env_id, options), options))


def has_time_limit(env_id: str, options: dict[str, Any]) -> bool:
    return env_id in ROBOTS or bool(options.get("max_episode_steps") or _find_spec(env_id, options).max_episode_steps)


def _find_spec(env_id: str, options: dict[str, Any]) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    has_reference = importlib.util.find_spec(_REFERENCE_PACKAGE) is not None
    if not module and name not in gym.registry and has_reference:
        module = _REFERENCE_PACKAGE
    try:
        if module:
            importlib.import_module(module)
        if name not in gym.registry:
            error = unknown_name("environment", name, [*ROBOTS, *gym.registry])
            if "BulletEnv" in name and not has_reference:
                raise UserError(f"{error}. The other PyBullet tasks need: pip install pybullet-envs-gymnasium")
            raise error
        spec = gym.registry[name]
        # Workers never run the user's script, so a class defined there has to travel by value.
        creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise UserError(f"Cannot load the environment {env_id!r}: {error}") from error
    require(creator is not None, f"The environment {env_id!r} was registered without an entry point.")
    require_keywords(f"option of {name}", options.keys() - {"max_episode_steps"}, creator)
    return dataclasses.replace(spec, entry_point=creator)


def _make(spec: EnvSpec, options: dict[str, Any]) -> gym.Env:
    try:
        return _make_bullet(spec, options) if "BulletEnv" in spec.id else gym.make(spec, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise UserError(f"Cannot load the environment {spec.id!r}: {error}") from error
    except (LookupError, TypeError, ValueError) as error:
        if not options or isinstance(error, UserError):  # a fault in its own code needs the traceback
            raise
        raise UserError(f"{spec.id} cannot be made with the options {options}: {error!r}") from error


def _make_bullet(spec: EnvSpec, options: dict[str, Any]) -> gym.Env:
    from curvrl.envs.bullet import quiet

    with quiet():  # these connect, noisily, in their first reset
        env = gym.make(spec, **options)
        env.reset(seed=0)
    return env
