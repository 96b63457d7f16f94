"""Shards as one Stable-Baselines3 vector environment."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from curvrl.envs.actor import Actor
from curvrl.envs.shard import Rollout
from curvrl.envs.workers import LocalShard, WorkerShard
from curvrl.errors import require

_Shard = LocalShard | WorkerShard


class ShardedVecEnv(VecEnv):
    """Steps like any VecEnv, and can also have its shards collect a whole rollout on their own."""

    def __init__(self, shards: Sequence[_Shard], counts: Sequence[int]) -> None:
        self._shards = shards
        self._close = weakref.finalize(self, _close_all, shards)
        ends = list(itertools.accumulate(counts))
        self._slices = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
        self._places = [(shard, index) for shard, n in zip(shards, counts, strict=True) for index in range(n)]
        try:
            super().__init__(ends[-1], *self._receive()[0])
            self.metadata = self.get_attr("metadata", 0)[0]
        except BaseException:
            self.close()
            raise

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Give each world its own stream. SB3's `seed + i` would share streams between nearby seeds."""
        require(seed is None or seed >= 0, f"A seed must not be negative, but is {seed}.")
        self._seeds = np.random.SeedSequence(seed).generate_state(self.num_envs).tolist()
        return self._seeds

    def reset(self) -> VecEnvObs:
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("reset", self._seeds[part], self._options[part])
        observations, infos = zip(*self._receive(), strict=True)
        self.reset_infos = list(itertools.chain(*infos))
        self._reset_seeds()
        self._reset_options()
        return self._stack(observations)

    def step_async(self, actions: np.ndarray) -> None:
        require(len(actions) == self.num_envs, f"Expected {self.num_envs} actions, got {len(actions)}.")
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
        return (self._stack(observations), np.concatenate(rewards, dtype=np.float32), np.concatenate(dones), infos)

    def rollout_async(self, actor: Actor, noise: np.ndarray) -> None:
        for shard, part in zip(self._shards, self._slices, strict=True):
            shard.send("rollout", actor, noise[:, part])

    def rollout_wait(self) -> Rollout:
        parts = self._receive()
        observations, actions, rewards, dones = (
            np.concatenate([part[field] for part in parts], axis=1) for field in range(4)
        )
        endings = [
            (step, worlds.start + index, info)
            for part, worlds in zip(parts, self._slices, strict=True)
            for step, index, info in part.endings
        ]
        return Rollout(observations, actions, rewards, dones, sorted(endings, key=lambda ending: ending[:2]))

    def close(self) -> None:
        self._close()

    def get_images(self) -> list[np.ndarray | None]:
        return self._each(None, "ask", "render")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each(indices, "ask", "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._each(indices, "ask", "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._each(indices, "call", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:  # shards report episodes as Monitor does, and SB3 asks before trusting them
            return [True for _ in self._get_indices(indices)]
        return self._each(indices, "ask", "is_wrapped", wrapper_class)

    def _each(self, indices: VecEnvIndices, method: str, *arguments: Any) -> list[Any]:
        answers = []
        for world in self._get_indices(indices):
            shard, index = self._places[world]
            shard.send(method, index, *arguments)
            answers.append(shard.receive())
        return answers

    def _receive(self) -> list[Any]:
        return [shard.receive() for shard in self._shards]

    def _stack(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        space = self.observation_space
        stacked: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, list(itertools.chain(*parts)), stacked)


def _close_all(shards: Sequence[_Shard]) -> None:
    for shard in shards:
        shard.close()
