"""Shards as one Stable-Baselines3 vector environment."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from curvrl.envs.multiagent.roster import rows_per_copy
from curvrl.envs.pool.placement import Pool
from curvrl.envs.pool.rollout import Plan, Rollout
from curvrl.envs.worlds.base import env_seeds
from curvrl.envs.worlds.batches import join
from curvrl.errors import require


class ShardedVecEnv(VecEnv):
    """Steps like any VecEnv, and can also have its shards collect a whole rollout on their own.

    Attributes:
        time_limit: the most steps of an episode; None if there is no limit or it is unknown.
        action_repeat: the number of simulator steps per `step`.
        can_idle: whether a row may skip a step, for its reset or an absent agent. Its info is then `{"idle": True}`.
        has_prefetched: whether the environments have already stepped beyond the last rollout that was returned.
        interruptions: the number of resets and steps that were made outside rollouts.
    """

    def __init__(self, pool: Pool, action_repeat: int = 1) -> None:
        self.action_repeat = action_repeat
        self._pool = pool
        self.has_prefetched = False
        self.interruptions = 0
        self._needs_stagger = False
        self._close = weakref.finalize(self, pool.close)
        try:
            pool.wait_until_made()
            first = pool.description
            self.time_limit: int | None = first.time_limit
            self.can_idle: bool = first.can_idle
            self._has_masks = any(pool.ask_shards("has_masks"))
            super().__init__(pool.slices[-1].stop, first.observation_space, first.action_space)
            self.metadata = dict(self.get_attr("metadata", 0)[0])
        except BaseException:
            self.close()
            raise

    def forget_seeds(self) -> None:
        """Drop the pending seeds, so that the next reset does not reseed the environments."""
        self._reset_seeds()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(env_seeds(seed, self.num_envs))
        return self._seeds

    def seed_each(self, seeds: Sequence[int]) -> None:
        """Give each copy of the environment one of these seeds at the next reset."""
        self._seeds = [seed for seed in seeds for _ in range(rows_per_copy(self))]

    def add_state_to_observations(self) -> None:
        """Add a PettingZoo `ParallelEnv`'s `state()` to each agent's observation, from the next reset on."""
        self.observation_space = self.env_method("add_state_to_observations")[0]

    def cut_episodes_at(self, length: int | None) -> None:
        """Truncate every episode that reaches `length` steps, as a time limit does. None undoes that."""
        self._pool.ask_shards("cut_episodes_at", length)

    def reset(self) -> VecEnvObs:
        self._interrupt()
        self._needs_stagger = True
        observations, infos = zip(*self._pool.reset(self._seeds, self._options), strict=True)
        self.reset_infos = list(itertools.chain(*infos))
        self._has_masks = self._has_masks or any(self._pool.ask_shards("has_masks"))  # a reset's info may have one
        self._reset_seeds()
        self._reset_options()
        return join(observations)

    def step_async(self, actions: np.ndarray) -> None:
        require(len(actions) == self.num_envs, f"Expected {self.num_envs} actions, got {len(actions)}.")
        self._interrupt()
        self._pool.send("step", lambda envs: [actions[envs]])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, step_infos, reset_infos = zip(*self._pool.receive(), strict=True)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for part, after_step, after_reset in zip(self._pool.slices, step_infos, reset_infos, strict=True):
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
            self._pool.send("stagger", lambda envs: [lengths[envs]])
            self._pool.receive()
        self._needs_stagger = False

    def collect_rollout(
        self, state: np.ndarray, head: Plan | None, rest: Plan | None = None, next_head: Plan | None = None
    ) -> Rollout:
        """Collect a rollout in the shards: the steps of `head`, then those of `rest`.

        The shards then start on `next_head` without waiting. Pass that plan as the next call's `head`, whose steps
        are then already collected. `state` is the actor's hidden state, (envs, hidden).
        """
        uses_prefetched = self.has_prefetched and head is not None
        self.has_prefetched = False
        plans = [plan for plan in (None if uses_prefetched else head, rest) if plan]
        self._pool.send(
            "rollout",
            lambda envs: [
                state[envs],
                [plan.of(envs) for plan in plans],
                uses_prefetched,
                next_head and next_head.of(envs),
            ],
        )
        rollout = Rollout.side_by_side(self._pool.receive())
        self.has_prefetched = next_head is not None
        return rollout

    def collect_step(self, actions: np.ndarray) -> VecEnvStepReturn:
        """Take one step of a rollout whose actions are computed in this process. It is not an interruption."""
        self._pool.send("step", lambda envs: [actions[envs], True])
        return self.step_wait()

    def observations(self) -> Any:
        return join(self._pool.ask_shards("observations"))

    def action_masks(self) -> np.ndarray:
        """The legal actions, as a row of booleans for each environment."""
        require(self._has_masks, "The environment has no action masks.")
        return np.concatenate(self._pool.ask_shards("masks"))

    def has_mask_method(self) -> bool:
        """Whether the masks come from the environment's own `action_masks()`, and not from an `action_mask` key."""
        return self._ask_envs(0, "has", "action_masks")[0]

    def close(self) -> None:
        self._close()

    def get_images(self) -> list[np.ndarray | None]:
        return self._ask_envs(None, "ask", "render")

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks":
            return self._has_masks
        return self._ask_envs(0, "has", attr_name)[0]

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
        self.has_prefetched = False
        self.interruptions += 1

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return self._pool.ask_shards("fold", function)

    def _ask_envs(self, indices: VecEnvIndices, method: str, *arguments: Any) -> list[Any]:
        return self._pool.ask_envs(list(self._get_indices(indices)), method, *arguments)
