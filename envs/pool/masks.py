"""Action masks that an environment gives as `action_mask` in its observation or its info, in place of a method."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from curvrl.envs.pool.rollout import is_truncated
from curvrl.envs.pool.spaces import ActionParts, Path, leaf, leaves
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.base import MASK_KEY, Info, Start
from curvrl.envs.worlds.batches import stack
from curvrl.envs.worlds.episodes import layers
from curvrl.errors import UserError, require


def mask_size(action_space: gym.Space) -> int:
    """The number of entries of an action mask. 0 if the actions cannot be masked."""
    return sum(ActionParts(action_space).mask_sizes)


def observes_mask(observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Whether the observation is a Dict whose `action_mask` has the size of a mask of these actions."""
    observed_size = sum(size for _, size in _mask_leaves(observation_space))
    return observed_size > 0 and observed_size == mask_size(action_space)


def observed_masks(observation_space: gym.Space, observations: Any) -> np.ndarray:
    """The numbers under `action_mask` in one observation or a batch, as (batch, entries)."""
    parts = [np.reshape(leaf(observations, path), (-1, size)) for path, size in _mask_leaves(observation_space)]
    return np.hstack(parts)


class KeyedMasks:
    """The latest `action_mask` of each of `count` environments. One in the observation goes before one in the info.

    Attributes:
        exist: whether the environments give masks. For masks in the info, this is known from the first reset on.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, count: int) -> None:
        self._observation_space = observation_space
        self._size = mask_size(action_space)
        self._is_observed = observes_mask(observation_space, action_space)
        self._masks: list[np.ndarray | None] = [None] * count
        self._has_been_reset = False
        self.exist = self._is_observed

    def note_reset(self, index: int, observations: Any, info: Info) -> None:
        """Keep the mask of an episode's start. `observations` is the batch of all environments."""
        self.exist = self.exist or self._in_info(info) is not None
        if self.exist:
            self._masks[index] = self.read(observations, {index: info}, [index])[0]
        elif not self._has_been_reset and (MASK_KEY in info or _mask_leaves(self._observation_space)):
            warnings.warn(
                f"The environment's {MASK_KEY!r} is not used as a mask, because it is not {self._size} numbers: "
                "a 1 or a 0 for each value of each discrete action.",
                stacklevel=2,
            )
        self._has_been_reset = True

    def note_step(self, observations: Any, infos: Mapping[int, Info]) -> None:
        if self.exist:
            self._masks = self.read(observations, infos, range(len(self._masks)))
        elif infos:
            require(
                all(self._in_info(info) is None for info in infos.values()),
                f"The environment gives {MASK_KEY!r} in the info of step, but not of reset. Give it in both.",
            )

    def has(self, index: int) -> bool:
        return self._masks[index] is not None

    def get(self, index: int) -> np.ndarray:
        mask = self._masks[index]
        if mask is None:
            raise UserError(
                f"The environment must give {MASK_KEY!r}, with {self._size} entries, in the info of every reset and "
                "step."
            )
        return mask

    def read(self, observations: Any, infos: Mapping[int, Info], indices: Sequence[int]) -> list[np.ndarray | None]:
        """The masks at these indices of a batch. None where an info lacks its mask."""
        if self._is_observed:
            return list(_as_booleans(observed_masks(self._observation_space, observations)[list(indices)]))
        return [self._in_info(infos.get(index, {})) for index in indices]

    def _in_info(self, info: Info) -> np.ndarray | None:
        if (values := info.get(MASK_KEY)) is None:
            return None
        numbers = np.hstack(values) if isinstance(values, list | tuple) and values else np.asarray(values)
        is_mask = numbers.size == self._size and numbers.dtype.kind in "biuf"
        return _as_booleans(numbers.ravel()) if is_mask else None


class VecEnvMasks:
    """Follows the keyed masks of a VecEnv that is not ours, from the observations of its reset on."""

    def __init__(self, env: Any, observations: Any) -> None:
        self._env = env
        self._masks = KeyedMasks(env.observation_space, env.action_space, env.num_envs)
        self._note_resets(observations, range(env.num_envs))

    @property
    def exist(self) -> bool:
        return self._masks.exist

    def current(self) -> list[np.ndarray]:
        return [self._masks.get(index) for index in range(self._env.num_envs)]

    def note_step(self, observations: Any, dones: np.ndarray, infos: Sequence[Info]) -> None:
        """Keep the new masks, and add that of a truncated episode's last observation to its info."""
        self._masks.note_step(observations, dict(enumerate(infos)))
        if not self.exist:
            return
        ended = dones.nonzero()[0].tolist()
        for info in filter(is_truncated, (infos[index] for index in ended)):
            last_observation = stack(self._env.observation_space, [info["terminal_observation"]], 1)
            if (mask := self._masks.read(last_observation, {0: info}, [0])[0]) is not None:
                info[TERMINAL_MASK] = mask
        self._note_resets(observations, ended)

    def _note_resets(self, observations: Any, indices: Sequence[int]) -> None:
        reset_infos = getattr(self._env.unwrapped, "reset_infos", ())
        for index in indices:
            info = reset_infos[index] if index < len(reset_infos) else None
            self._masks.note_reset(index, observations, info or {})


class MaskMethod(gym.Wrapper):
    """Gives a single environment a method `action_masks()`, as soon as it is known to have keyed masks."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._masks = KeyedMasks(env.observation_space, env.action_space, 1)

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        if not self._masks.exist:
            raise AttributeError("action_masks")
        return partial(self._masks.get, 0)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        observation, info = self.env.reset(seed=seed, options=options)
        self._masks.note_reset(0, self._as_batch(observation), info or {})
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._masks.note_step(self._as_batch(observation), {0: info or {}})
        if truncated and not terminated and self._masks.has(0):
            info = info | {TERMINAL_MASK: self._masks.get(0)}
        return observation, reward, terminated, truncated, info

    def _as_batch(self, observation: Any) -> Any:
        return stack(self.observation_space, [observation], 1) if self._masks.exist else None


def with_mask_method(env: gym.Env) -> gym.Env:
    """Wrap `env` in `MaskMethod`, unless it has that method or no discrete actions."""
    has_method = env.has_wrapper_attr("action_masks") or any(isinstance(layer, MaskMethod) for layer in layers(env))
    return MaskMethod(env) if mask_size(env.action_space) and not has_method else env


def _mask_leaves(observation_space: gym.Space) -> list[tuple[Path, int]]:
    """The path and the size of each array under the observation's `action_mask`, which may be a Tuple or a Dict."""
    return [(path, math.prod(part.shape or ())) for path, part in leaves(observation_space) if path[:1] == (MASK_KEY,)]


def _as_booleans(numbers: np.ndarray) -> np.ndarray:
    require(numbers.min() >= 0, f"{MASK_KEY!r} must hold 1 for each legal action and 0 for the others.")
    return numbers > 0
