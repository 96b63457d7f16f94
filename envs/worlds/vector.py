"""Adapts a Gymnasium vector environment, or envpool's, to `Worlds`."""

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
from curvrl.envs.worlds.vector_episodes import RAW_RETURN, count_in_sub_envs, is_pool, vector_tally
from curvrl.errors import UserError, require

_WITH_SUB_ENVS = (SyncVectorEnv, AsyncVectorEnv)


class VectorWorlds(Worlds):
    """A vector environment as `Worlds`, in any autoreset mode.

    Where it is safe, an environment whose episode ends is reset alone and at once. Otherwise it idles until the vector
    environment resets it, and the idle steps are marked.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._core: Any = env.unwrapped
        self._is_pool = is_pool(self._core)
        self._has_sub_envs = isinstance(self._core, _WITH_SUB_ENVS)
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
        is_bare = env is self._core and (self._has_sub_envs or self._is_pool)
        # Without shared memory, Gymnasium's workers reset on the next step even if they have been reset since.
        is_bare &= self._mode is AutoresetMode.SAME_STEP or getattr(self._core, "shared_memory", True)
        self._resets_singly = is_bare or self._mode is AutoresetMode.DISABLED
        if self._resets_singly and self._has_sub_envs:
            fold(self._core, _without_empty_options)
        self._idle = None if self._resets_singly else np.zeros(self.count, bool)
        self._ended = np.zeros(self.count, bool)
        self._starts: dict[int, Start] = {}
        self._is_monitored = self._sub_envs_have("get_episode_rewards")
        self._sub_envs_count_returns = self._has_sub_envs and fold(self._core, count_in_sub_envs)
        self._tally = None if self._sub_envs_count_returns else vector_tally(env, self._mode is AutoresetMode.NEXT_STEP)
        self._env_to_step: Any = self._tally if self._tally is not None and is_bare else env
        self._true_episodes: dict[int, Info] = {}  # raw statistics of current episodes, which override the shard's
        if hasattr(env, "action_masks") or hasattr(self._core, "action_masks"):
            self.action_masks = getattr(env, "action_masks", None) or self._core.action_masks
        elif self._sub_envs_have("action_masks"):
            self.action_masks = lambda: self._core.call("action_masks")

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        raise UserError("The sub-environments of a vector environment are reset together: call reset() on the VecEnv.")

    def reset_all(self, seeds: Sequence[int | None], options: Sequence[Info | None]) -> list[Start]:
        require(all(entry == options[0] for entry in options), "A vector environment takes the same options for all.")
        seed: int | list[int | None] | None
        if self._is_pool:
            seed = None  # envpool is seeded when it is made
        elif self._has_sub_envs:
            seed = list(seeds)
        else:
            seed = seeds[0]
        start = self._env_to_step.reset(seed=seed, options=dict(options[0]) if options[0] else None)
        self._ended[:] = False
        if self._idle is not None:
            self._idle[:] = False
        return self._rows(start, self.count)

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, batched = self._env_to_step.step(actions)
        self._last_observations = observations = stack(self.observation_space, observations, self.count)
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
                infos[index] = info.pop("final_info", {}) | ({} if self._sub_envs_count_returns else episode)
        if (tally := self._tally) is not None:
            counts = enumerate(zip(tally.returns.tolist(), tally.lengths.tolist(), strict=True))
            self._true_episodes = {index: {"r": total, "l": length} for index, (total, length) in counts}
        elif self._sub_envs_count_returns:
            self._true_episodes = {
                index: {"r": float(env_info.pop(RAW_RETURN))}
                for index, env_info in infos.items()
                if RAW_RETURN in env_info
            }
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
            # Some were truncated by the shard's time limit, and may never end by themselves.
            if self._idle.all() and not self._ended.all():
                return dict(enumerate(self.reset_all([None] * self.count, [None])))
            return starts | {index: (row(self._last_observations, index), {}) for index in waiting}
        if self._is_pool:
            return self._restart_pool(waiting)
        mask = np.zeros(self.count, bool)
        mask[waiting] = True
        options = (
            _PersistentResetMask(mask) if self._has_sub_envs and self._env is not self._core else {"reset_mask": mask}
        )
        rows = self._rows(self._env.reset(options=options), self.count, waiting)
        return starts | dict(zip(waiting, rows, strict=True))

    def render(self, index: int) -> Any:
        frames = self._core.render([index]) if self._is_pool else self._env.render()
        return None if frames is None else frames[0 if self._is_pool else index]

    def close(self) -> None:
        self._env.close()

    def _restart_pool(self, indices: list[int]) -> dict[int, Start]:
        """Restart envpool environments. After a lost life, step to the next life: a reset would start a new game."""
        starts: dict[int, Start] = {}
        tally = self._tally
        space = self.action_space
        lost_life = (
            [] if tally is None else [index for index in indices if self._ended[index] and not tally.is_over[index]]
        )
        if tally is not None and lost_life:
            actions = np.zeros((len(lost_life), *(space.shape or ())), space.dtype)
            observations, *_, infos = self._core.step(actions, np.array(lost_life))
            starts.update(zip(lost_life, self._rows((observations, infos), len(lost_life)), strict=True))
            tally.will_idle[lost_life] = False
        if to_reset := [index for index in indices if index not in starts]:
            starts.update(zip(to_reset, self._rows(self._core.reset(np.array(to_reset)), len(to_reset)), strict=True))
            if tally is not None:
                tally.forget(to_reset)
        return starts

    def _rows(self, start: Start, count: int, wanted: Sequence[int] = ()) -> list[Start]:
        """Split a batched reset result into an (observation, info) for each `wanted` environment, by default all."""
        observations, infos = start
        batch = stack(self.observation_space, observations, count)
        split = _split(infos, count)
        return [(row(batch, index), split[index]) for index in wanted or range(count)]

    def _sub_envs_have(self, name: str) -> bool:
        return self._has_sub_envs and all(self._core.call("has_wrapper_attr", name))

    def _episode(self, index: int, counted: Info, reported: Any) -> Info | None:
        if self._ended[index]:  # this may be the end of only one life
            if self._is_monitored and reported is None:
                return None
            is_reset_by_us = self._mode is AutoresetMode.DISABLED
            if self._tally is not None and not self._tally.is_over[index] and not is_reset_by_us:
                return None
        return (super()._episode(index, counted, reported) or {}) | self._true_episodes.get(index, {})

    def _is_known(self) -> bool:
        # In both cases, the environments' code runs outside this interpreter.
        return isinstance(self._env, AsyncVectorEnv) or (self._is_pool and self._env is self._core)

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return [fold(self._env, function)]

    def _time_limit(self) -> int | None:
        if self._has_sub_envs:
            return fold(self._core, time_limit)
        limit = self._core.config["max_episode_steps"] if self._is_pool else getattr(self._core, "max_episode_steps", 0)
        return int(limit) if limit and limit < 2**31 - 1 else None  # envpool uses 2**31 - 1 for no limit

    def _get(self, index: int, name: str) -> Any:
        if name in ("metadata", "render_mode", "observation_space", "action_space"):
            return getattr(self, name)
        if self._sub_envs_have(name):
            return self._core.call("get_wrapper_attr", name)[index]
        return getattr(self._env if hasattr(self._env, name) else self._core, name)

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        if self._sub_envs_have(name):
            old_values = self._core.call("get_wrapper_attr", name)
            self._core.set_attr(
                name, [value if index in indices else old_value for index, old_value in enumerate(old_values)]
            )
        else:
            self._require_all(indices, name)
            setattr(self._env if hasattr(self._env, name) else self._core, name, value)

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        if name in ("reset", "render", "action_masks"):
            return super()._call(indices, name, arguments, keywords)
        if isinstance(self._core, SyncVectorEnv):
            return [self._get(index, name)(*arguments, **keywords) for index in indices]
        self._require_all(indices, name)
        if self._sub_envs_have(name):
            results = self._core.call(name, *arguments, **keywords)
            return [results[index] for index in indices]
        return [self._get(0, name)(*arguments, **keywords)] * len(indices)

    def _require_all(self, indices: list[int], name: str) -> None:
        require(
            len(set(indices)) == self.count,
            f"This vector environment can use {name!r} only for all its sub-environments.",
        )


class _PersistentResetMask(dict):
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
    """For `fold`: make `reset` turn empty options into None.

    Gymnasium pops the reset mask from the options and passes `{}` on, where an environment expects None.
    """
    if isinstance(layer, gym.Env) and getattr(layer.reset, "func", None) is not _reset:
        layer.reset = update_wrapper(partial(_reset, layer.reset), layer.reset)  # type: ignore[method-assign]


def _reset(reset: Callable[..., Start], *arguments: Any, **keywords: Any) -> Start:
    if keywords.get("options") == {}:
        keywords["options"] = None
    return reset(*arguments, **keywords)


def _split(batched: Info | Sequence[Info], count: int) -> list[Info]:
    """Split a vector environment's infos into one dict per environment.

    They come as a list, or as a dict of arrays in which `_key`, if present, marks the rows that have `key`.
    """
    if not isinstance(batched, Mapping):
        return [dict(info) for info in batched] or [{} for _ in range(count)]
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
