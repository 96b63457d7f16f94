"""One process's share of a vector environment: episodes, automatic resets and whole rollouts."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from curvrl.envs.actor import Actor
from curvrl.envs.worlds import Info, Worlds
from curvrl.errors import TrainingError


class Rollout(NamedTuple):
    """Raw samples with time along the first axis and worlds along the second."""

    observations: np.ndarray  # one more than the actions: the last is where the next rollout starts
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    endings: list[tuple[int, int, Info]]  # the step, world and info of each episode's end


def require_finite(what: str, values: Any) -> None:
    if isinstance(values, dict | list | tuple):
        for part in values.values() if isinstance(values, dict) else values:
            require_finite(what, part)
    elif np.asarray(values).dtype.kind == "f" and not np.isfinite(values).all():
        kind = "a NaN" if np.isnan(values).any() else "an infinite"
        raise TrainingError(f"The environment returned {kind} {what}. Training stopped before using it.")


class Shard:
    def __init__(self, make_worlds: Callable[[], Worlds]) -> None:
        self._worlds = make_worlds()
        self._returns = np.zeros(self._worlds.count)
        self._lengths = np.zeros(self._worlds.count, int)
        self._observations: Any = None
        self._started = time.time()

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        return self._worlds.observation_space, self._worlds.action_space

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info]) -> tuple[Any, list[Info]]:
        starts = [self._worlds.reset(index, seed, options[index] or None) for index, seed in enumerate(seeds)]
        self._returns[:], self._lengths[:] = 0, 0
        self._observations = [observation for observation, _ in starts]
        if isinstance(space := self._worlds.observation_space, gym.spaces.Box):
            self._observations = np.array(self._observations, space.dtype)
        require_finite("observation", self._observations)
        return self._observations, [info for _, info in starts]

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, dict[int, Info], dict[int, Info]]:
        """Observations, rewards, dones, infos, and the infos of the resets that followed."""
        if self._observations is None:
            raise gym.error.ResetNeeded("Call reset() before the first step.")
        observations, rewards, terminated, truncated, infos = self._worlds.step(actions)
        require_finite("reward", rewards)
        require_finite("observation", observations)
        self._returns += rewards
        self._lengths += 1
        dones = terminated | truncated
        reset_infos = {}
        for index in dones.nonzero()[0].tolist():
            infos.setdefault(index, {}).update(
                {
                    "terminal_observation": copy.deepcopy(observations[index]),
                    "TimeLimit.truncated": not terminated[index],
                    "episode": {
                        "r": float(self._returns[index]),
                        "l": int(self._lengths[index]),
                        "t": time.time() - self._started,
                    },
                }
            )
            self._returns[index] = self._lengths[index] = 0
            observations[index], reset_infos[index] = self._worlds.reset(index)
            require_finite("observation", observations[index])
        self._observations = observations
        return observations, rewards, dones, infos, reset_infos

    def rollout(self, actor: Actor, noise: np.ndarray) -> Rollout:
        """One step for each row of `noise`."""
        observations, rows, endings = [self._observations], [], []
        for step, step_noise in enumerate(noise):
            sampled, bounded = actor.act(self._observations, step_noise)
            following, rewards, dones, infos, reset_infos = self.step(bounded)
            observations.append(following)
            rows.append((sampled, rewards, dones))
            endings += [(step, index, infos[index]) for index in reset_infos]
        all_actions, all_rewards, all_dones = (np.array(column) for column in zip(*rows, strict=True))
        return Rollout(np.array(observations), all_actions, all_rewards, all_dones, endings)

    def ask(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._worlds, method)(index, *arguments)

    def call(self, index: int, name: str, arguments: Sequence[Any], keywords: Info) -> Any:
        if name == "render":
            return self._worlds.render(index)
        return self._worlds.get_attr(index, name)(*arguments, **keywords)

    def close(self) -> None:
        self._worlds.close()
