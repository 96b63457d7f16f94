"""Shards as one Stable-Baselines3 vector environment."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from curvrl.envs.pool.rollout import Plan, Rollout
from curvrl.envs.pool.workers import LocalShard, WorkerShard, close_all
from curvrl.envs.worlds.base import world_seeds
from curvrl.envs.worlds.batches import join
from curvrl.errors import require

_Shard = LocalShard | WorkerShard


class ShardedVecEnv(VecEnv):
    """Steps like any VecEnv, and can also have its shards collect a whole rollout on their own.

    Attributes:
        time_limit: the most steps of an episode; None if there is no limit or it is unknown.
        action_repeat: the number of simulator steps per `step`.
        can_idle: whether an environment may spend a step on its reset. The info of such a step is `{"idle": True}`.
        is_ahead: whether the environments have already stepped beyond the last rollout that was returned.
        interruptions: the number of resets and steps that were made outside rollouts.
    """

    def __init__(self, shards: Sequence[_Shard], action_repeat: int = 1) -> None:
        self.action_repeat = action_repeat
        self._shards = list(shards)
        self.is_ahead = False
        self.interruptions = 0
        self._needs_stagger = False
        self._close = weakref.finalize(self, close_all, self._shards)
        try:
            descriptions = self._receive()
            first = descriptions[0]
            if first.is_whole:
                close_all(self._shards[1:])
                del self._shards[1:], descriptions[1:]
            ends = list(itertools.accumulate(description.count for description in descriptions))
            self._slices = [
                slice(end - description.count, end) for end, description in zip(ends, descriptions, strict=True)
            ]
            self._places = [
                (shard, index) for shard, description in enumerate(descriptions) for index in range(description.count)
            ]
            self.time_limit: int | None = first.time_limit
            self.can_idle: bool = first.can_idle
            self._has_masks: bool = first.has_masks
            super().__init__(ends[-1], first.observation_space, first.action_space)
            self.metadata = dict(self.get_attr("metadata", 0)[0])
        except BaseException:
            self.close()
            raise

    def forget_seeds(self) -> None:
        """Drop the pending seeds, so that the next reset does not reseed the environments."""
        self._reset_seeds()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(world_seeds(seed, self.num_envs))
        return self._seeds

    def seed_each(self, seeds: Sequence[int]) -> None:
        """Give each environment one of these seeds at the next reset."""
        self._seeds = list(seeds)

    def cut_episodes_at(self, length: int | None) -> None:
        """Truncate every episode that reaches `length` steps, as a time limit does. None undoes that."""
        for shard in self._shards:
            shard.send("cut_episodes_at", length)
        self._receive()

    def reset(self) -> VecEnvObs:
        self._interrupt()
        self._needs_stagger = True
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("reset", self._seeds[part], self._options[part])
        observations, infos = zip(*self._receive(), strict=True)
        self.reset_infos = list(itertools.chain(*infos))
        self._reset_seeds()
        self._reset_options()
        return join(observations)

    def step_async(self, actions: np.ndarray) -> None:
        require(len(actions) == self.num_envs, f"Expected {self.num_envs} actions, got {len(actions)}.")
        self._interrupt()
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("step", actions[part])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, step_infos, reset_infos = zip(*self._receive(), strict=True)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for part, after_step, after_reset in zip(self._slices, step_infos, reset_infos, strict=True):
            for index, info in after_step.items():
                infos[part.start + index].update(info)
            for index, info in after_reset.items():
                self.reset_infos[part.start + index] = info
        return (join(observations), np.concatenate(rewards, dtype=np.float32), np.concatenate(dones), infos)

    def stagger(self) -> None:
        """Desynchronise environments that were reset together, so that a rollout covers all phases of an episode.

        Their first episodes are cut short at lengths that are spread evenly over the time limit.
        """
        if self._needs_stagger and self.time_limit is not None:
            lengths = [env * self.time_limit // self.num_envs for env in range(self.num_envs)]
            for shard, part in zip(self._shards, self._slices, strict=True):
                shard.send("stagger", lengths[part])
            self._receive()
        self._needs_stagger = False

    def play(
        self, state: np.ndarray, head: Plan | None, rest: Plan | None = None, ahead: Plan | None = None
    ) -> Rollout:
        """Collect a rollout in the shards: the steps of `head`, then those of `rest`.

        The shards then start on `ahead` without waiting. Pass that plan as the next call's `head`, whose steps are then
        already collected. `state` is the actor's hidden state, (envs, hidden).
        """
        goes_on = self.is_ahead and head is not None
        self.is_ahead = False
        plans = [plan for plan in (None if goes_on else head, rest) if plan]
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("rollout", state[part], [plan.of(part) for plan in plans], goes_on, ahead and ahead.of(part))
        rollout = Rollout.side_by_side(self._receive())
        self.is_ahead = ahead is not None
        return rollout

    def collect_step(self, actions: np.ndarray) -> VecEnvStepReturn:
        """Take one step of a rollout whose actions are computed in this process. It is not an interruption."""
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("step", actions[part], True)
        return self.step_wait()

    def observations(self) -> Any:
        for shard in self._shards:
            shard.send("observations")
        return join(self._receive())

    def action_masks(self) -> np.ndarray:
        """The legal actions, as a row of booleans for each environment."""
        require(self._has_masks, "The environment has no action_masks().")
        for shard in self._shards:
            shard.send("masks")
        return np.concatenate(self._receive())

    def close(self) -> None:
        self._close()

    def get_images(self) -> list[np.ndarray | None]:
        return self._ask_envs(None, "ask", "render")

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks":
            return self._has_masks
        self._shards[0].send("has", attr_name)
        return self._shards[0].receive()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask_envs(indices, "ask", "_get", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask_envs(indices, "set", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "reset":
            self._interrupt()
        return self._ask_envs(indices, "call", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:  # shards report episodes as Monitor does, and SB3 asks before trusting them
            return [True for _ in self._get_indices(indices)]
        return self._ask_envs(indices, "ask", "_is_wrapped", wrapper_class)

    def _interrupt(self) -> None:
        self.is_ahead = False
        self.interruptions += 1

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        for shard in self._shards:
            shard.send("fold", function)
        return self._receive()

    def _ask_envs(self, indices: VecEnvIndices, method: str, *arguments: Any) -> list[Any]:
        """Call a `Shard` method for the given environments, and return their answers in the order of `indices`."""
        places = [self._places[env] for env in self._get_indices(indices)]
        indices_by_shard = {shard: [index for owner, index in places if owner == shard] for shard in dict(places)}
        for shard, local_indices in indices_by_shard.items():
            self._shards[shard].send(method, local_indices, *arguments)
        answers = {shard: iter(self._shards[shard].receive()) for shard in indices_by_shard}
        return [next(answers[shard]) for shard, _ in places]

    def _receive(self) -> list[Any]:
        return [shard.receive() for shard in self._shards]
