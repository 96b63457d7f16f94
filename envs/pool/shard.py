"""One process's share of a vector environment: episodes, automatic resets and whole rollouts."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from curvrl.envs.pool.masks import KeyedMasks, mask_size
from curvrl.envs.pool.rollout import STAGGERED, Plan, Recording, Rollout
from curvrl.envs.pool.spaces import flat_mask
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK, repeated_step
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import column, map_arrays, may_hold_true, number, require_finite, row, set_rows, stack
from curvrl.envs.worlds.chains import fold
from curvrl.envs.worlds.client_guard import ClientGuard
from curvrl.envs.worlds.gym_worlds import GymWorlds
from curvrl.envs.worlds.isolation import Scope
from curvrl.errors import require

Stepped = tuple[Any, np.ndarray, np.ndarray, dict[int, Info], dict[int, Info]]


class Description(NamedTuple):
    """What a shard reports about its environments when it starts."""

    count: int  # type: ignore[assignment]
    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None
    can_idle: bool
    is_whole: bool  # a batch that fixes its own size, so there can be no second shard


class Shard:
    """Steps one process's environments, resets those that end and records their episodes.

    Args:
        guard: watches the PyBullet connections that the environments open.
        limit: the time limit, for batched environments. Single environments get a wrapper instead.
        action_repeat: simulator steps per action, for batched environments. Single environments get a wrapper instead.
        info_keywords: copied from an episode's last info into its record.
        info_keys: averaged over an episode's infos, into its record's "info".
    """

    def __init__(
        self,
        make_worlds: Callable[[], Worlds],
        guard: ClientGuard,
        seed: int | None = None,
        limit: int | None = None,
        info_keywords: Sequence[str] = (),
        info_keys: Sequence[str] = (),
        action_repeat: int = 1,
    ) -> None:
        with guard.starting():
            self._worlds = worlds = make_worlds()
        self._guard = guard
        self._has_started = False
        self._scope = worlds._scope or Scope(seed, stream=1)
        self._scope.is_needed = not worlds._is_known()
        for name in ("count", "observation_space", "action_space"):
            require(hasattr(worlds, name), f"{type(worlds).__name__} must set {name} in its __init__.")
        self._keyed_masks: KeyedMasks | None = None
        if not hasattr(worlds, "action_masks") and mask_size(worlds.action_space):
            self._keyed_masks = KeyedMasks(worlds.observation_space, worlds.action_space, worlds.count)
        self._limit = None if isinstance(worlds, GymWorlds) else limit
        self._repeat = 1 if isinstance(worlds, GymWorlds) else action_repeat
        self._cut_length: int | None = None
        self._info_keywords = info_keywords
        self._info_keys = info_keys
        self._returns = np.zeros(worlds.count)
        self._lengths = np.zeros(worlds.count, int)
        self._ones = np.ones(worlds.count, int)
        self._info_sums: list[dict[str, list[float]]] = [{} for _ in range(worlds.count)]
        self._observations: Any = None
        self._started = time.time()
        self._stagger_lengths: dict[int, int] = {}  # by environment: the length at which to cut its episode short
        self._next_plan: tuple[Plan, np.ndarray] | None = None
        self._prefetched: Rollout | Exception | None = None

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        return self._worlds.observation_space, self._worlds.action_space

    def describe(self) -> Description:
        worlds = self._worlds
        limit = min(filter(None, (worlds._time_limit(), self._limit)), default=None)
        limit = limit and math.ceil(limit / self._repeat)
        can_idle = worlds._idle is not None
        is_whole = worlds._is_whole
        return Description(worlds.count, *self.spaces(), limit, can_idle, is_whole)

    def has_masks(self) -> bool:
        return hasattr(self._worlds, "action_masks") if self._keyed_masks is None else self._keyed_masks.exist

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info]) -> tuple[Any, list[Info]]:
        if seeds[0] is not None:
            self._scope.seed(seeds[0])
        with self._guarded(), self._scope:
            starts = self._worlds.reset_all(seeds, options)
        self._has_started = True
        self._returns[:] = 0
        self._lengths[:] = 0
        self._info_sums = [{} for _ in starts]
        self._stagger_lengths = {}
        self._observations = self._checked_batch([observation for observation, _ in starts], len(starts))
        self._note_resets(dict(enumerate(starts)))
        return self._observations, [info for _, info in starts]

    def step(self, actions: np.ndarray, in_rollout: bool = False) -> Stepped:
        """Step all environments. Returns observations, rewards, dones, infos, and the infos of the resets after it.

        With `in_rollout`, the step is part of a rollout and behaves as in `rollout`: staggering applies, and rendering
        may be off.
        """
        if not in_rollout:
            self._stagger_lengths = {}
        if isinstance(space := self._worlds.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            actions = stack(space, list(actions), len(actions), "action")
        with self._guard.running(), self._scope, self._worlds._unwatched() if in_rollout else nullcontext():
            return self._step(actions)

    def observations(self) -> Any:
        return self._observations

    def masks(self) -> np.ndarray:
        with self._scope:
            return self._masks()

    def rollout(
        self, state: np.ndarray, plans: Sequence[Plan], uses_prefetched: bool, next_head: Plan | None
    ) -> Rollout:
        """Collect the steps of `plans`. With `uses_prefetched`, they follow those that `prefetch` collected.

        `next_head` is the plan for the next call of `prefetch`.
        """
        collected = self._prefetched if uses_prefetched else None
        self._prefetched = None
        if isinstance(collected, Exception):
            raise collected
        for plan in plans:
            segment = self._collect(plan, collected.last_state if collected else state)
            collected = collected.followed_by(segment) if collected else segment
        assert collected is not None
        self._next_plan = next_head and (next_head, collected.last_state)
        return collected

    def stagger(self, lengths: Sequence[int]) -> None:
        """Make rollouts truncate each current episode at its given length, without logging it. 0 leaves it alone."""
        if self._worlds._can_cut():
            self._stagger_lengths = {index: length for index, length in enumerate(lengths) if length}

    def cut_episodes_at(self, length: int | None) -> None:
        self._cut_length = length
        self._worlds._cut_at(length)

    def prefetch(self) -> None:
        """Start the next rollout early, if `rollout` was given a plan for it. Call this after sending the answer."""
        plan = self._next_plan
        self._next_plan = None
        if plan is not None:
            try:
                self._prefetched = self._collect(*plan)
            except Exception as error:  # raised by the next call of `rollout`
                self._prefetched = error

    def ask(self, indices: list[int], method: str, *arguments: Any) -> list[Any]:
        """Call `method(index, *arguments)` of the `Worlds` for each index."""
        with self._scope:
            return [getattr(self._worlds, method)(index, *arguments) for index in indices]

    def fold(self, function: Callable[..., Any]) -> Any:
        return fold(self._worlds, function)

    def has(self, indices: list[int], name: str) -> list[bool]:
        try:
            self.ask(indices, "_get", name)
        except AttributeError:
            return [False] * len(indices)
        return [True] * len(indices)

    def has_method(self, indices: list[int], name: str) -> list[bool]:
        return [inspect.isroutine(value) for value in self.ask(indices, "_get", name)]

    def set(self, indices: list[int], name: str, value: Any) -> list[None]:
        with self._scope:
            self._worlds._set(indices, name, value)
        self._scope.is_needed = not self._worlds._is_known()
        return [None] * len(indices)

    def call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        if name == "action_masks" and self._keyed_masks is not None:
            return list(self._masks()[indices])
        with self._guarded(), self._scope:
            results = self._worlds._call(indices, name, arguments, keywords)
        self._has_started |= name == "reset"
        if name == "reset" and self._observations is not None:
            self._observations = map_arrays(np.copy, self._observations)
            for index, (observation, _) in zip(indices, results, strict=True):
                self._returns[index] = 0
                self._lengths[index] = 0
                self._info_sums[index] = {}
                set_rows(self._observations, [index], self._checked_batch([observation], 1))
            self._note_resets(dict(zip(indices, results, strict=True)))
        return results

    def close(self) -> None:
        with self._scope:
            self._worlds.close()

    def _guarded(self) -> AbstractContextManager[None]:
        return self._guard.running() if self._has_started else self._guard.starting()

    def _collect(self, plan: Plan, state: np.ndarray) -> Rollout:
        worlds = self._worlds
        recording = Recording(plan, self._observations, state)
        is_masked = plan.actor.parts.mask_sizes and self.has_masks()
        with self._guard.running(), self._scope, worlds._unwatched():
            for _ in range(len(plan.noise)):
                idle = None if worlds._idle is None else worlds._idle.copy()
                actions = recording.act(self._masks() if is_masked else None)
                recording.add(*self._step(actions)[:4], idle)
        return recording.rollout()

    def _step(self, actions: np.ndarray) -> Stepped:
        if self._observations is None:
            raise gym.error.ResetNeeded("Call reset() before the first step.")
        worlds = self._worlds
        count = self._worlds.count
        shape = self._returns.shape
        idle = () if worlds._idle is None else worlds._idle.nonzero()[0].tolist()
        if self._repeat == 1:
            step = worlds.step(actions)
        else:
            steps_left = None if self._limit is None else self._limit - self._repeat * self._lengths
            step = repeated_step(worlds, actions, self._repeat, steps_left)
        observations, rewards, terminated, truncated, infos = step if type(step) is Step else Step(*step)
        observations = stack(worlds.observation_space, observations, count)
        require_finite("observation", observations)
        rewards = column(rewards, shape, float, "reward")
        infos = dict(infos)
        if not math.isfinite(sum(rewards.tolist())):
            require_finite("reward", rewards)
        self._observations = observations
        if self._keyed_masks is not None:
            self._keyed_masks.note_step(observations, infos)
        if may_hold_true(terminated, count) or may_hold_true(truncated, count):
            terminated = column(terminated, shape, bool, "terminated")
            dones = terminated | column(truncated, shape, bool, "truncated")
        else:
            dones = np.zeros(count, bool)
        self._returns += rewards
        self._lengths += self._ones  # twice as fast as adding 1
        for index in idle:
            infos[index] = {"idle": True}
            self._lengths[index] = 0
        if self._limit is not None:
            dones |= self._lengths >= self._limit
        if self._cut_length is not None:
            dones |= self._lengths >= self._cut_length
        if self._info_keys:
            self._accumulate_infos(infos)
        for index, length in self._stagger_lengths.items():
            if self._lengths[index] >= length and not dones[index]:
                dones[index] = True
                infos[index] = infos.get(index, {}) | {STAGGERED: True}
        self._observations = observations  # new episodes' starts are written into it
        if not (ended := dones.nonzero()[0].tolist()):
            return observations, rewards, dones, infos, {}
        reset_infos = {}
        for index in ended:
            self._stagger_lengths.pop(index, None)
            final_info = {
                "terminal_observation": row(observations, index),
                "TimeLimit.truncated": not terminated[index],
            }
            infos[index] = infos[index] | final_info if index in infos else final_info
        if self.has_masks() and (truncated := [index for index in ended if not terminated[index]]):
            for index, mask in self._terminal_masks(truncated).items():
                infos[index][TERMINAL_MASK] = flat_mask(infos[index].get(TERMINAL_MASK, mask))
        starts = worlds.reset_ended(ended)
        set_rows(observations, starts, self._checked_batch([start[0] for start in starts.values()], len(starts)))
        self._note_resets(starts)
        for index, (_, info) in starts.items():
            if dones[index]:
                reset_infos[index] = info
                self._record_episode(index, infos[index])
        return observations, rewards, dones, infos, reset_infos

    def _record_episode(self, index: int, info: Info) -> None:
        """Write the finished episode's statistics to `info["episode"]`, as SB3's Monitor does."""
        counted = {"r": self._returns.item(index), "l": self._lengths.item(index), "t": time.time() - self._started}
        self._returns[index] = self._lengths[index] = 0
        episode = self._worlds._episode(index, counted, info.pop("episode", None))
        if STAGGERED in info:
            self._info_sums[index] = {}
        if episode is None or STAGGERED in info:
            return
        for key in self._info_keywords:
            require(key in info, f"info_keywords names {key!r}, which the last info of an episode lacks.")
            episode[key] = info[key]
        if self._info_keys:
            episode["info"] = {key: total / count for key, (total, count) in self._info_sums[index].items()}
            self._info_sums[index] = {}
        if "reward_terms" in info:
            episode["terms"] = info["reward_terms"]
        info["episode"] = episode

    def _accumulate_infos(self, infos: dict[int, Info]) -> None:
        """Update the episode's [sum, count] of each of the `info_keys`."""
        for index, info in infos.items():
            for key in self._info_keys:
                if (value := info.get(key)) is not None:
                    entry = self._info_sums[index].setdefault(key, [0.0, 0])
                    entry[0] += number(value, f"info[{key!r}]")
                    entry[1] += 1

    def _note_resets(self, starts: dict[int, Start]) -> None:
        if self._keyed_masks is not None:
            for index, (_, info) in starts.items():
                self._keyed_masks.note_reset(index, self._observations, info)

    def _terminal_masks(self, indices: list[int]) -> dict[int, Any]:
        if self._keyed_masks is None:
            return self._worlds._terminal_masks(indices)
        return {index: self._keyed_masks.get(index) for index in indices if self._keyed_masks.has(index)}

    def _masks(self) -> np.ndarray:
        """The validated action masks, (envs, mask entries)."""
        worlds: Any = self._worlds
        space = worlds.action_space
        if self._keyed_masks is None:
            raw_masks = worlds.action_masks()
        else:
            idle = np.zeros(worlds.count, bool) if worlds._idle is None else worlds._idle
            any_action = np.ones(self._n_mask_entries, bool)
            raw_masks = [any_action if is_idle else self._keyed_masks.get(index) for index, is_idle in enumerate(idle)]
        if not isinstance(space, gym.spaces.Discrete):  # a mask may come as one list for each part
            raw_masks = [flat_mask(mask) for mask in raw_masks]
        n_entries = self._n_mask_entries
        require(n_entries, f"The environment has action_masks(), but its actions are not discrete: {space}.")
        masks = column(raw_masks, (worlds.count, n_entries), bool, "action mask")
        if worlds._idle is not None:
            masks[worlds._idle] = True  # an environment whose episode has ended may allow no action
        return masks

    @cached_property
    def _n_mask_entries(self) -> int:
        return mask_size(self._worlds.action_space)

    def _checked_batch(self, observations: Any, count: int) -> Any:
        """Stack observations into a batch, and raise if one has the wrong shape or is not finite."""
        batch = stack(self._worlds.observation_space, observations, count)
        require_finite("observation", batch)
        return batch
