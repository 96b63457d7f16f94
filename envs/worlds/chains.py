"""Visits all the wrappers of a vector environment, each in the process where it lives."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

_Result = TypeVar("_Result")
_MESSENGER = "curvrl_messenger"


def fold(env: Any, function: Callable[[Any, list[_Result]], _Result]) -> _Result:
    """Call `function(layer, results)` on each layer from the inside out, and return the outermost result.

    `results` comes from the layers directly beneath: one for a wrapper, many for a vector environment, otherwise none.
    The function and its results may have to be pickled.
    """
    return function(env, _beneath(env, function))


def is_sb3(env: Any, name: str) -> bool:
    """Whether `env` is an instance of SB3's VecEnv class called `name`. Avoids importing SB3, which loads torch."""
    module = sys.modules.get("stable_baselines3.common.vec_env")
    return module is not None and isinstance(env, getattr(module, name))


def _beneath(env: Any, function: Callable[[Any, list[_Result]], _Result]) -> list[_Result]:
    if hasattr(type(env), "_fold_beneath"):  # our own containers
        return env._fold_beneath(function)
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [fold(env.env, function)]
    if is_sb3(env, "VecEnvWrapper"):
        return [fold(env.venv, function)]
    if isinstance(env, SyncVectorEnv) or is_sb3(env, "DummyVecEnv"):
        return [fold(sub_env, function) for sub_env in env.envs]
    if isinstance(env, AsyncVectorEnv) or is_sb3(env, "SubprocVecEnv"):
        env.set_attr(_MESSENGER, _Messenger(function))
        answers = env.call(_MESSENGER) if isinstance(env, AsyncVectorEnv) else env.env_method(_MESSENGER)
        for succeeded, answer in answers:
            if not succeeded:
                raise RuntimeError(f"The wrappers in a worker could not be read: {answer}")
        return [answer for _, answer in answers]
    return []


class _Messenger:
    """Folds an environment in another library's worker, which offers only to set attributes and to call them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self) -> tuple[bool, Any]:
        try:
            frame: Any = inspect.currentframe()  # the caller's locals hold the env that has this attribute
            envs = [candidate for candidate in frame.f_back.f_locals.values() if isinstance(candidate, gym.Env)]
            env = next(candidate for candidate in envs if vars(candidate).get(_MESSENGER) is self)
            delattr(env, _MESSENGER)
            return True, fold(env, self._function)
        except Exception as error:  # raising would end the worker
            return False, repr(error)
