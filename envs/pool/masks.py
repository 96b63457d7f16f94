"""Action masks that an environment gives as `action_mask` in its observation or its info, in place of a method."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from curvrl.envs.pool.spaces import DISCRETE_SPACES, ActionParts, flat_mask, leaves
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.base import MASK_KEY, Info, Start
from curvrl.envs.worlds.batches import row, stack
from curvrl.envs.worlds.episodes import layers
from curvrl.errors import require


def may_have_keyed_masks(action_space: gym.Space) -> bool:
    return any(isinstance(part, DISCRETE_SPACES) for _, part in leaves(action_space))


class KeyedMasks:
    """The latest `action_mask` of each of `count` environments.

    Attributes:
        exist: whether the environments give masks. For masks in the info, this is known from the first reset on.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, count: int) -> None:
        self._size = ActionParts(action_space).n_logits
        self._is_observed = isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces
        self._masks: list[Any] = [None] * count
        self.exist = self._is_observed

    def note_reset(self, index: int, observations: Any, info: Info) -> None:
        """Keep the mask of an episode's start. `observations` is the batch of all environments."""
        self.exist |= MASK_KEY in info
        if self.exist:
            self._note(index, observations, info)

    def note_step(self, observations: Any, infos: Mapping[int, Info]) -> None:
        if self.exist:
            for index in range(len(self._masks)):
                self._note(index, observations, infos.get(index, {}))
        elif infos:
            require(
                not any(MASK_KEY in info for info in infos.values()),
                f"The environment gives {MASK_KEY!r} in the info of step, but not of reset. Give it in both.",
            )

    def has(self, index: int) -> bool:
        return self._masks[index] is not None

    def get(self, index: int) -> np.ndarray:
        require(self.has(index), f"The environment must give {MASK_KEY!r} in the info of every reset and step.")
        return self._masks[index]

    def _note(self, index: int, observations: Any, info: Info) -> None:
        mask = _as_mask(row(observations[MASK_KEY], index)) if self._is_observed else None
        # A wrapper may have changed the observation's mask, as frame stacking does. The info then has the original.
        if (mask is None or mask.size != self._size) and info.get(MASK_KEY) is not None:
            mask = _as_mask(info[MASK_KEY])
        self._masks[index] = mask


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
        self._masks.note_reset(0, stack(self.observation_space, [observation], 1), info)
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        batch = stack(self.observation_space, [observation], 1) if self._masks.exist else None
        self._masks.note_step(batch, {0: info})
        if truncated and not terminated and self._masks.has(0):
            info = info | {TERMINAL_MASK: self._masks.get(0)}
        return observation, reward, terminated, truncated, info


def with_mask_method(env: gym.Env) -> gym.Env:
    """Wrap `env` in `MaskMethod`, unless it has that method or no discrete actions."""
    has_method = env.has_wrapper_attr("action_masks") or any(isinstance(layer, MaskMethod) for layer in layers(env))
    return MaskMethod(env) if may_have_keyed_masks(env.action_space) and not has_method else env


def _as_mask(values: Any) -> np.ndarray:
    numbers = np.hstack(values) if isinstance(values, list | tuple) else np.asarray(values)
    require(numbers.min() >= 0, f"{MASK_KEY!r} must hold 1 for each legal action and 0 for the others.")
    return flat_mask(numbers)
