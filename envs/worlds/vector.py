"""A Gymnasium vector environment, or envpool's, as worlds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import row, set_rows, stack
from curvrl.envs.worlds.chains import fold
from curvrl.envs.worlds.episodes import time_limit
from curvrl.envs.worlds.vector_episodes import RAW_RETURN, count_in_worlds, is_pool, vector_tally
from curvrl.errors import UserError, require

_OF_SINGLE_ENVIRONMENTS = (SyncVectorEnv, AsyncVectorEnv)


class VectorWorlds(Worlds):
    def __init__(self, env: Any) -> None:
        self._env = env
        self._core: Any = env.unwrapped
        self._is_pool = is_pool(self._core)
        self._has_singles = isinstance(self._core, _OF_SINGLE_ENVIRONMENTS)
        require(
            not (self._is_pool and self._core.is_async),
            "An envpool must step all its environments together: make it without a batch_size.",
        )
        self.count = env.num_envs
        self.metadata = dict(env.metadata)
        self.render_mode = env.render_mode
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        mode = getattr(self._core, "autoreset_mode", None) or self.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # A wrapper may keep state on the assumption that resets come in the announced way.
        is_bare = env is self._core and (self._has_singles or self._is_pool)
        # Without shared memory, Gymnasium's workers reset on the next step even if they have been reset since.
        is_bare &= self._mode is AutoresetMode.SAME_STEP or getattr(self._core, "shared_memory", True)
        self._resets_singly = is_bare or self._mode is AutoresetMode.DISABLED
        if self._resets_singly and self._has_singles:
            fold(self._core, _without_empty_options)
        self._idle = None if self._resets_singly else np.zeros(self.count, bool)
        self._ended = np.zeros(self.count, bool)
        self._starts: dict[int, Start] = {}
        self._is_monitored = self._singles_have("get_episode_rewards")
        self._worlds_count = self._has_singles and fold(self._core, count_in_worlds)
        self._tally = None if self._worlds_count else vector_tally(env, self._mode is AutoresetMode.NEXT_STEP)
        self._stepped: Any = self._tally if self._tally is not None and is_bare else env
        self._true: dict[int, Info] = {}  # what is known better than our own count, of each present episode
        if hasattr(env, "action_masks") or hasattr(self._core, "action_masks"):
            self.action_masks = getattr(env, "action_masks", None) or self._core.action_masks
        elif self._singles_have("action_masks"):
            self.action_masks = lambda: self._core.call("action_masks")

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        raise UserError("The worlds of a vector environment are reset together: call reset() on the VecEnv.")

    def reset_all(self, seeds: Sequence[int | None], options: Sequence[Info | None]) -> list[Start]:
        require(all(own == options[0] for own in options), "A vector environment takes the same options for all.")
        seed = None if self._is_pool else list(seeds) if self._has_singles else seeds[0]  # envpool is seeded when made
        start = self._stepped.reset(seed=seed, options=dict(options[0]) if options[0] else None)
        self._ended[:] = False
        if self._idle is not None:
            self._idle[:] = False
        return self._rows(start, self.count)

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, batched = self._stepped.step(actions)
        self._last = observations = stack(self.observation_space, observations, self.count)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        infos = dict(enumerate(_split(batched, self.count)))
        restarted = self._ended
        self._ended = ended
        self._starts = {}
        if self._mode is AutoresetMode.SAME_STEP:
            restarted = ended
            for index in ended.nonzero()[0].tolist():
                info = infos[index]
                require("final_obs" in info, "A vector environment that resets in the same step must give final_obs.")
                self._starts[index] = row(observations, index), info
                final = stack(self.observation_space, [info.pop("final_obs")], 1)
                if self._idle is None or not self._idle[index]:
                    set_rows(observations, [index], final)
                episode = {"episode": info.pop("episode")} if "episode" in info else {}
                infos[index] = info.pop("final_info", {}) | ({} if self._worlds_count else episode)
        if (tally := self._tally) is not None:
            counts = enumerate(zip(tally.returns.tolist(), tally.lengths.tolist(), strict=True))
            self._true = {index: {"r": total, "l": length} for index, (total, length) in counts}
        elif self._worlds_count:
            self._true = {index: {"r": float(own.pop(RAW_RETURN))} for index, own in infos.items() if RAW_RETURN in own}
        if self._idle is not None and self._idle.any():
            idle = self._idle
            self._idle = self._idle & ~restarted
            rewards = np.where(idle, 0.0, rewards)
            terminated = terminated & ~idle
            truncated = truncated & ~idle
        return Step(observations, rewards, terminated, truncated, infos)

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        starts = {index: self._starts[index] for index in indices if index in self._starts}
        waiting = [index for index in indices if index not in starts]
        if not waiting:
            return starts
        if self._idle is not None:
            self._idle[waiting] = True
            if self._idle.all() and not self._ended.all():  # our time limit cut some, which may never end by themselves
                return dict(enumerate(self.reset_all([None] * self.count, [None])))
            return starts | {index: (row(self._last, index), {}) for index in waiting}
        if self._is_pool:
            return self._restart_pool(waiting)
        mask = np.zeros(self.count, bool)
        mask[waiting] = True
        options = _LastingMask(mask) if self._has_singles and self._env is not self._core else {"reset_mask": mask}
        rows = self._rows(self._env.reset(options=options), self.count, waiting)
        return starts | dict(zip(waiting, rows, strict=True))

    def render(self, index: int) -> Any:
        frames = self._core.render([index]) if self._is_pool else self._env.render()
        return None if frames is None else frames[0 if self._is_pool else index]

    def close(self) -> None:
        self._env.close()

    def _restart_pool(self, indices: list[int]) -> dict[int, Start]:
        """After a lost life a reset would begin a new game, while a step goes on to the next life."""
        starts: dict[int, Start] = {}
        tally = self._tally
        space = self.action_space
        lives = [] if tally is None else [index for index in indices if self._ended[index] and not tally.is_over[index]]
        if tally is not None and lives:
            actions = np.zeros((len(lives), *(space.shape or ())), space.dtype)
            observations, *_, infos = self._core.step(actions, np.array(lives))
            starts.update(zip(lives, self._rows((observations, infos), len(lives)), strict=True))
            tally.will_idle[lives] = False
        if others := [index for index in indices if index not in starts]:
            starts.update(zip(others, self._rows(self._core.reset(np.array(others)), len(others)), strict=True))
            if tally is not None:
                tally.forget(others)
        return starts

    def _rows(self, start: Start, count: int, wanted: Sequence[int] = ()) -> list[Start]:
        observations, infos = start
        batch = stack(self.observation_space, observations, count)
        split = _split(infos, count)
        return [(row(batch, index), split[index]) for index in wanted or range(count)]

    def _singles_have(self, name: str) -> bool:
        return self._has_singles and all(self._core.call("has_wrapper_attr", name))

    def _episode(self, index: int, counted: Info, reported: Any) -> Info | None:
        if self._ended[index]:  # perhaps only a life
            if self._is_monitored and reported is None:
                return None
            is_reset_by_us = self._mode is AutoresetMode.DISABLED
            if self._tally is not None and not self._tally.is_over[index] and not is_reset_by_us:
                return None
        return (super()._episode(index, counted, reported) or {}) | self._true.get(index, {})

    def _is_known(self) -> bool:
        return isinstance(self._env, AsyncVectorEnv) or (
            self._is_pool and self._env is self._core
        )  # they run elsewhere

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return [fold(self._env, function)]

    def _time_limit(self) -> int | None:
        if self._has_singles:
            return fold(self._core, time_limit)
        limit = self._core.config["max_episode_steps"] if self._is_pool else getattr(self._core, "max_episode_steps", 0)
        return int(limit) if limit and limit < 2**31 - 1 else None  # envpool's way to say none

    def _get(self, index: int, name: str) -> Any:
        if name in ("metadata", "render_mode", "observation_space", "action_space"):
            return getattr(self, name)
        if self._singles_have(name):
            return self._core.call("get_wrapper_attr", name)[index]
        return getattr(self._env if hasattr(self._env, name) else self._core, name)

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        if self._singles_have(name):
            old = self._core.call("get_wrapper_attr", name)
            self._core.set_attr(name, [value if index in indices else own for index, own in enumerate(old)])
        else:
            self._require_all(indices, name)
            setattr(self._env if hasattr(self._env, name) else self._core, name, value)

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        if name in ("reset", "render", "action_masks"):
            return super()._call(indices, name, arguments, keywords)
        if isinstance(self._core, SyncVectorEnv):
            return [self._get(index, name)(*arguments, **keywords) for index in indices]
        self._require_all(indices, name)
        if self._singles_have(name):
            results = self._core.call(name, *arguments, **keywords)
            return [results[index] for index in indices]
        return [self._get(0, name)(*arguments, **keywords)] * len(indices)

    def _require_all(self, indices: list[int], name: str) -> None:
        require(len(set(indices)) == self.count, f"This vector environment can use {name!r} only for all its worlds.")


class _LastingMask(dict):
    """Reset options that keep their mask. Gymnasium pops it before its `RecordEpisodeStatistics` looks for it."""

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask"

    def __missing__(self, key: str) -> np.ndarray:
        if key not in self:
            raise KeyError(key)
        return self._mask

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, self._mask) if key in self else super().pop(key, *default)


def _without_empty_options(layer: Any, beneath: list[None]) -> None:
    """For `fold`. Gymnasium takes the mask out of our options and hands `{}` on, where a world expects `None`."""
    if isinstance(layer, gym.Env) and getattr(layer.reset, "func", None) is not _reset:
        layer.reset = update_wrapper(partial(_reset, layer.reset), layer.reset)  # type: ignore[method-assign]


def _reset(reset: Callable[..., Start], *arguments: Any, **keywords: Any) -> Start:
    if keywords.get("options") == {}:
        keywords["options"] = None
    return reset(*arguments, **keywords)


def _split(batched: Info | Sequence[Info], count: int) -> list[Info]:
    """An info for each world, from a list, or from arrays of which `_key`, if any, marks the rows that `key` has."""
    if not isinstance(batched, Mapping):
        return [dict(own) for own in batched] or [{} for _ in range(count)]
    infos: list[Info] = [{} for _ in range(count)]
    for key, values in batched.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in batched:
            continue
        if isinstance(values, dict):
            values = _split(values, count)
        elif not isinstance(values, np.ndarray | list | tuple) or getattr(values, "ndim", 1) == 0:
            values = [values] * count
        elif isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        if len(values) == count:
            for index in np.flatnonzero(batched[f"_{key}"]) if f"_{key}" in batched else range(count):
                infos[index][key] = values[index]
    return infos
