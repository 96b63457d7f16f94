"""One process's share of a vector environment: episodes, automatic resets and whole rollouts."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from curvrl.envs.pool.rollout import STAGGERED, Plan, Recording, Rollout
from curvrl.envs.pool.spaces import ActionParts, flat_mask
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK, repeated_step
from curvrl.envs.worlds.base import Info, Step, Worlds
from curvrl.envs.worlds.batches import column, map_arrays, may_hold_true, number, require_finite, row, set_rows, stack
from curvrl.envs.worlds.chains import fold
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
    has_masks: bool
    can_idle: bool
    is_whole: bool  # a batch that fixes its own size, so there can be no second shard


class Shard:
    """Steps one process's environments, resets those that end and records their episodes.

    Args:
        limit: the time limit, for batched environments. Single environments get a wrapper instead.
        action_repeat: simulator steps per action, for batched environments. Single environments get a wrapper instead.
        info_keywords: copied from an episode's last info into its record.
        info_keys: averaged over an episode's infos, into its record's "info".
    """

    def __init__(
        self,
        make_worlds: Callable[[], Worlds],
        seed: int | None = None,
        limit: int | None = None,
        info_keywords: Sequence[str] = (),
        info_keys: Sequence[str] = (),
        action_repeat: int = 1,
    ) -> None:
        self._worlds = worlds = make_worlds()
        self._scope = worlds._scope or Scope(seed, stream=1)
        self._scope.is_needed = not worlds._is_known()
        for name in ("count", "observation_space", "action_space"):
            require(hasattr(worlds, name), f"{type(worlds).__name__} must set {name} in its __init__.")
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
        has_masks = hasattr(worlds, "action_masks")
        can_idle = worlds._idle is not None
        is_whole = worlds._is_whole
        return Description(worlds.count, *self.spaces(), limit, has_masks, can_idle, is_whole)

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info]) -> tuple[Any, list[Info]]:
        if seeds[0] is not None:
            self._scope.seed(seeds[0])
        with self._scope:
            starts = self._worlds.reset_all(seeds, options)
        self._returns[:] = 0
        self._lengths[:] = 0
        self._info_sums = [{} for _ in starts]
        self._stagger_lengths = {}
        self._observations = self._checked_batch([observation for observation, _ in starts], len(starts))
        return self._observations, [info for _, info in starts]

    def step(self, actions: np.ndarray, is_played: bool = False) -> Stepped:
        """Step all environments. Returns observations, rewards, dones, infos, and the infos of the resets after it.

        With `is_played`, the step is part of a rollout and behaves as in `rollout`: staggering applies, and rendering
        may be off.
        """
        if not is_played:
            self._stagger_lengths = {}
        if isinstance(space := self._worlds.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            actions = stack(space, list(actions), len(actions), "action")
        with self._scope, self._worlds._unwatched() if is_played else nullcontext():
            return self._step(actions)

    def observations(self) -> Any:
        return self._observations

    def masks(self) -> np.ndarray:
        with self._scope:
            return self._masks()

    def rollout(self, state: np.ndarray, plans: Sequence[Plan], goes_on: bool, ahead: Plan | None) -> Rollout:
        """Collect the steps of `plans`. With `goes_on`, they are appended to the steps that `play_ahead` collected.

        `ahead` is the plan for the next call of `play_ahead`.
        """
        collected = self._prefetched if goes_on else None
        self._prefetched = None
        if isinstance(collected, Exception):
            raise collected
        for plan in plans:
            segment = self._play(plan, collected.last_state if collected else state)
            collected = collected.followed_by(segment) if collected else segment
        assert collected is not None
        self._next_plan = ahead and (ahead, collected.last_state)
        return collected

    def stagger(self, lengths: Sequence[int]) -> None:
        """Make rollouts truncate each current episode at its given length, without logging it. 0 leaves it alone."""
        if self._worlds._can_cut():
            self._stagger_lengths = {index: length for index, length in enumerate(lengths) if length}

    def cut_episodes_at(self, length: int | None) -> None:
        self._cut_length = length

    def play_ahead(self) -> None:
        """Start the next rollout early, if `rollout` was given a plan for it. Call this after sending the answer."""
        plan = self._next_plan
        self._next_plan = None
        if plan is not None:
            try:
                self._prefetched = self._play(*plan)
            except Exception as error:  # raised by the next call of `rollout`
                self._prefetched = error

    def ask(self, indices: list[int], method: str, *arguments: Any) -> list[Any]:
        """Call `method(index, *arguments)` of the `Worlds` for each index."""
        with self._scope:
            return [getattr(self._worlds, method)(index, *arguments) for index in indices]

    def fold(self, function: Callable[..., Any]) -> Any:
        return fold(self._worlds, function)

    def has(self, name: str) -> bool:
        try:
            self.ask([0], "_get", name)
        except AttributeError:
            return False
        return True

    def set(self, indices: list[int], name: str, value: Any) -> list[None]:
        with self._scope:
            self._worlds._set(indices, name, value)
        self._scope.is_needed = not self._worlds._is_known()
        return [None] * len(indices)

    def call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        with self._scope:
            results = self._worlds._call(indices, name, arguments, keywords)
        if name == "reset" and self._observations is not None:
            self._observations = map_arrays(np.copy, self._observations)
            for index, (observation, _) in zip(indices, results, strict=True):
                self._returns[index] = 0
                self._lengths[index] = 0
                self._info_sums[index] = {}
                set_rows(self._observations, [index], self._checked_batch([observation], 1))
        return results

    def close(self) -> None:
        with self._scope:
            self._worlds.close()

    def _play(self, plan: Plan, state: np.ndarray) -> Rollout:
        worlds = self._worlds
        recording = Recording(plan, self._observations, state)
        is_masked = plan.actor.parts.n_logits and hasattr(worlds, "action_masks")
        with self._scope, worlds._unwatched():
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
        if hasattr(worlds, "action_masks") and (truncated := [index for index in ended if not terminated[index]]):
            for index, mask in worlds._terminal_masks(truncated).items():
                infos[index][TERMINAL_MASK] = flat_mask(infos[index].get(TERMINAL_MASK, mask))
        starts = worlds.reset_ended(ended)
        set_rows(observations, starts, self._checked_batch([start[0] for start in starts.values()], len(starts)))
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

    def _masks(self) -> np.ndarray:
        """The validated action masks, (envs, mask entries)."""
        worlds: Any = self._worlds
        space = worlds.action_space
        raw_masks = worlds.action_masks()
        if not isinstance(space, gym.spaces.Discrete):  # a mask may come as one list for each part
            raw_masks = [flat_mask(mask) for mask in raw_masks]
        n_entries = 2 * space.n if isinstance(space, gym.spaces.MultiBinary) else self._n_logits
        require(np.any(n_entries), f"The environment has action_masks(), but its actions are not discrete: {space}.")
        masks = column(raw_masks, (worlds.count, int(np.sum(n_entries))), bool, "action mask")
        if worlds._idle is not None:
            masks[worlds._idle] = True  # an environment whose episode has ended may allow no action
        return masks

    @cached_property
    def _n_logits(self) -> int:
        return ActionParts(self._worlds.action_space).n_logits

    def _checked_batch(self, observations: Any, count: int) -> Any:
        """Stack observations into a batch, and raise if one has the wrong shape or is not finite."""
        batch = stack(self._worlds.observation_space, observations, count)
        require_finite("observation", batch)
        return batch
