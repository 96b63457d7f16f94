"""Several copies of an environment in one process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from curvrl.envs.worlds.isolation import is_known
from curvrl.errors import require

Info = dict[str, Any]
Start = tuple[Any, Info]
#: The key of an action mask in a Dict observation or in an info.
MASK_KEY = "action_mask"


class Step(NamedTuple):
    """What `Worlds.step` returns. Each array has a row for each world."""

    observations: Any  # a dict of arrays for a Dict space; or a list of single observations
    rewards: Any
    terminated: Any
    truncated: Any
    infos: Mapping[int, Info] = MappingProxyType({})  # by index; worlds with an empty info may be left out


class Worlds(ABC):
    """Worlds that step together and are reset one at a time.

    A subclass is made as `cls(count, **options)` and sets `count` and the spaces, which are those of one world. It may
    have a method `action_masks()`, which gives a row for each world.

    Attributes:
        per_world: the attributes that hold a row for each world, which a VecEnv's `get_attr` and `set_attr` reach
            one by one. The others are shared.
    """

    count: int
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any] = {"render_modes": []}  # noqa: RUF012
    render_mode: str | None = None
    per_world: tuple[str, ...] = ()

    @abstractmethod
    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        """Start an episode in one world, and give its observation and info."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Step all worlds. One that ends gives its last observation, and is reset before the next step."""

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        """Reset the worlds whose episodes have ended. Returns each one's observation and info by its index."""
        return {index: self.reset(index) for index in indices}

    def reset_all(self, seeds: Sequence[int | None], options: Sequence[Info | None]) -> list[Start]:
        """Reset every world, each with its own seed and options."""
        return [self.reset(index, seed, options[index] or None) for index, seed in enumerate(seeds)]

    def render(self, index: int) -> Any:
        return None

    def close(self) -> None:
        return None

    # The rest is internal: hooks for curvrl's own subclasses.

    _scope: Any = None  # the isolation `Scope` in which the batch was made
    _is_whole = False  # True for a batch that fixes its own size
    _idle: np.ndarray | None = None  # the environments that will take no part in the next step, as during a reset

    def _is_known(self) -> bool:
        """Whether all their code is known to use no global random generator or default PyBullet client."""
        return is_known(self)

    def _can_cut(self) -> bool:
        """Whether an environment can be reset in the middle of an episode."""
        return self._idle is None

    def _cut_at(self, length: int | None) -> None:
        """Told when the shard starts or stops cutting episodes at `length`, for a batch whose rows end together."""
        return None

    def _terminal_masks(self, indices: list[int]) -> dict[int, Any]:
        """The action masks of these environments, whose episodes have been truncated and not yet reset."""
        masks = self.action_masks()  # type: ignore[attr-defined]
        return {index: masks[index] for index in indices}

    def _unwatched(self) -> AbstractContextManager[None]:
        """A context for steps during which nobody can call `render`, so that rendering may be turned off."""
        return nullcontext()

    def _episode(self, index: int, counted: Info, reported: Any) -> Info | None:
        """The statistics of the episode that has just ended, or None if the true episode goes on.

        `counted` is the shard's count. `reported` is the environment's own `info["episode"]`, which takes precedence.
        """
        if isinstance(reported, dict) and "r" in reported and "l" in reported:
            return {**counted, **reported, "r": float(reported["r"]), "l": int(reported["l"])}
        return counted

    def _time_limit(self) -> int | None:
        return self._get(0, "max_episode_steps") if hasattr(self, "max_episode_steps") else None

    def _get(self, index: int, name: str) -> Any:
        if not hasattr(self, name) and (index, name) in vars(self).get("_added", ()):
            return vars(self)["_added"][index, name]
        value = getattr(self, name)
        if name not in self.per_world:
            return value
        return value[index].item() if isinstance(value[index], np.generic) else value[index]

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        if name in self.per_world:
            for index in indices:
                getattr(self, name)[index] = value
        elif hasattr(self, name) or len(set(indices)) == self.count:
            self._require_all(indices, name)
            setattr(self, name, value)
        else:
            vars(self).setdefault("_added", {}).update({(index, name): value for index in indices})

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        method: Any = self._get if name == "get_wrapper_attr" else getattr(self, name)
        if name in ("reset", "render", "get_wrapper_attr"):
            return [method(index, *arguments, **keywords) for index in indices]
        if name == "action_masks":
            return list(np.asarray(method())[indices])
        self._require_all(indices, name)
        return [method(*arguments, **keywords)] * len(indices)

    def _is_wrapped(self, index: int, wrapper_class: type) -> bool:
        return False

    def _require_all(self, indices: list[int], name: str) -> None:
        require(
            len(set(indices)) == self.count,
            f"The environments of {type(self).__name__} share {name!r}, so it cannot be used for only some of them. "
            "Leave out `indices`, or keep a row for each in an attribute that `per_world` names.",
        )


def env_seeds(seed: int | None, count: int) -> list[int]:
    """An independent seed for each environment. SB3's `seed + i` would share streams between nearby seeds."""
    require(seed is None or seed >= 0, f"A seed must not be negative, but is {seed}.")
    return np.random.SeedSequence(seed).generate_state(count).tolist()
