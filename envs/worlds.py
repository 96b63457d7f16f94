"""Several copies of an environment in one process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from curvrl.errors import UserError

Info = dict[str, Any]


class Step(NamedTuple):
    observations: Any  # an array with a row for each world, or a list where the space is not a Box
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[int, Info]  # only for the worlds that have something to say


class Worlds(ABC):
    """Worlds that step together and are reset one at a time."""

    count: int
    observation_space: gym.Space
    action_space: gym.Space

    @abstractmethod
    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]: ...

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step: ...

    @abstractmethod
    def render(self, index: int) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...

    def get_attr(self, index: int, name: str) -> Any:
        return getattr(self, name)

    def set_attr(self, index: int, name: str, value: Any) -> None:
        setattr(self, name, value)

    def is_wrapped(self, index: int, wrapper_class: type) -> bool:
        return False


class GymWorlds(Worlds):
    """Ordinary Gymnasium environments, stepped in turn."""

    def __init__(self, make: Callable[[], gym.Env], count: int) -> None:
        self.count = count
        self._envs = [make() for _ in range(count)]
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return self._envs[index].reset(seed=seed, options=options)

    def step(self, actions: np.ndarray) -> Step:
        results = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        space = self.observation_space
        return Step(
            np.array(observations, space.dtype) if isinstance(space, gym.spaces.Box) else list(observations),
            np.array(rewards, float).reshape(self.count),
            np.array(terminated, bool),
            np.array(truncated, bool),
            {index: dict(info) for index, info in enumerate(infos) if info},
        )

    def render(self, index: int) -> Any:
        try:
            return self._envs[index].render()
        except gym.error.DependencyNotInstalled as error:
            raise UserError(f"Cannot draw the environment: {error}") from error

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def get_attr(self, index: int, name: str) -> Any:
        return self._envs[index].get_wrapper_attr(name)

    def set_attr(self, index: int, name: str, value: Any) -> None:
        self._envs[index].set_wrapper_attr(name, value)

    def is_wrapped(self, index: int, wrapper_class: type) -> bool:
        env = self._envs[index]
        while isinstance(env, gym.Wrapper) and not isinstance(env, wrapper_class):
            env = env.env
        return isinstance(env, wrapper_class)
