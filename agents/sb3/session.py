"""One call of `learn`: the trainer's rollouts, as SB3's wrappers, callbacks and buffer are told of them."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from curvrl.agents.buffers.hindsight import GoalRewardFunction
from curvrl.agents.collect.collector import Moment
from curvrl.agents.diagnosis import clipped_share
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe import rules
from curvrl.agents.sb3 import buffer, logs
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.callbacks import Narrator, family, may_edit, step_locals, step_reader
from curvrl.agents.sb3.own_env import OwnEnv, asker
from curvrl.agents.sb3.vec_normalize import Outer
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.batches import each
from curvrl.errors import require

_SMALL_POLICY = 100_000  # parameters, below which a second thread costs more than it gives


@dataclasses.dataclass(frozen=True)
class Collection:
    """Which way collects, and why."""

    is_whole: bool
    reason: str

    def __str__(self) -> str:
        return self.reason

    @staticmethod
    def plan(env: VecEnv | None, policy: Policy, reader: str | None) -> "Collection":
        """`env` is None for the agent's own worlds. `reader` names a callback that reads single steps."""
        told = f"the callback {reader} may read each one. If it does not, give it needs_each_step = False"
        if reason := policy.why_not_plain or (reader and told):
            return Collection(False, f"step by step, since {reason}")
        if env is None or isinstance(inner := Outer(env).inner, ShardedVecEnv):
            return Collection(True, "whole rollouts in the workers, the fast path, since nothing needs single steps")
        return Collection(
            True,
            f"through your {type(inner).__name__}, one step at a time, since it is not from curvrl.envs.make_vec_env",
        )


class Session:
    """
    Attributes:
        worlds: what trains, which for an id is not what the callbacks see.
        view: of the last rollout, if anyone may have looked at the buffer.
    """

    def __init__(self, agent: Algorithm, callback: BaseCallback, was_reset: bool) -> None:
        assert agent.env is not None
        trainer = agent.trainer
        self._own = OwnEnv.behind(agent.env)
        is_plain_evaluation = any(type(own) is EvalCallback for own in family(callback))
        require(
            not (agent.surroundings.is_masked and is_plain_evaluation),
            "SB3's EvalCallback would play illegal actions. Use sb3-contrib's MaskableEvalCallback.",
        )
        if self._own:
            self._own.share(trainer.recipe.n_envs)
        self.worlds = self._own.worlds if self._own and self._own.count > 1 else agent.env
        self._agent, self._outer, self.reader = agent, Outer(self.worlds), step_reader(callback)
        self._told: tuple[BaseCallback, Narrator] | None = None
        self._is_private = False
        self.view: buffer.View | None = None
        trainer.policy = dataclasses.replace(trainer.policy)  # the user may have altered the network
        if was_reset or trainer.collector is None or trainer.collector.env is not self._outer.inner:
            if not was_reset or self.worlds is not agent.env:
                agent.bypass_normalisers(self.worlds)
                agent._last_obs, agent._last_episode_starts = self.worlds.reset(), np.ones(self.worlds.num_envs, bool)  # type: ignore[assignment]
            outer = self._outer.normaliser
            goal_reward = None
            if agent.surroundings.has_goals and trainer.recipe.relabelled_goals:
                goal_reward = GoalRewardFunction(
                    asker(agent.env), agent.env.has_attr("compute_terminated"), agent.surroundings.action_repeat
                )
            trainer.restart(self._outer.inner, outer.get_original_obs() if outer else agent._last_obs, goal_reward)
        # In place, since a callback may hold it already.
        agent.rollout_buffer.buffer_size = trainer.recipe.n_steps or 0
        agent.rollout_buffer.n_envs = self.worlds.num_envs

    @contextmanager
    def running(self, is_private: bool) -> Iterator[None]:
        """It `is_private` if no subclass can look at the buffer between a rollout and its update."""
        agent = self._agent
        trainer = self._agent.trainer
        threads = torch.get_num_threads()
        is_fresh = not trainer.updates and not trainer.is_waiting
        if agent._lacks_replay:
            warnings.warn(
                "A zip holds no replay, so training goes on with an empty one. Keep it with save_replay_buffer.",
                stacklevel=4,
            )
        if (
            sum(own.numel() for own in trainer.policy.network.parameters()) < _SMALL_POLICY
            or trainer.policy.compiled_layout
        ):
            torch.set_num_threads(1)
        self._is_private, agent._lacks_replay, own = is_private, False, self._own or SimpleNamespace()
        own.is_learning = True
        try:
            yield
        finally:
            self._is_private = own.is_learning = False
            torch.set_num_threads(threads)
        if agent.num_timesteps >= trainer.scheduler.steps[1] and trainer.scheduler.shares[1] == 1:
            trainer.conclude(is_fresh)

    def collect(self, callback: BaseCallback, shown: RolloutBuffer, steps: int) -> bool:
        agent = self._agent
        trainer = self._agent.trainer
        outer = self._outer
        if self._told is None or self._told[0] is not callback:
            self._told = (
                callback,
                Narrator(agent, callback, self.worlds.num_envs, getattr(outer.inner, "time_limit", None)),
            )
        is_last = trainer.steps[1] + steps * self.worlds.num_envs >= trainer.end
        is_watched = may_edit(callback)
        shows = not self._is_private or is_last or is_watched or not buffer.is_plain(shown)
        reader = step_reader(callback)
        self.view, self._moments, self._steps, self._is_last = None, list[Any](), steps, is_last
        if shows:
            shown.reset()
        callback.update_locals({"env": agent.env, "rollout_buffer": shown, "n_rollout_steps": agent.n_steps})
        callback.on_rollout_start()
        if is_watched:
            trainer.policy = dataclasses.replace(trainer.policy)
        starts = agent._last_episode_starts
        rollout = trainer.collect(steps, self._watch if reader else None)
        if rollout and not reader:
            outer.monitor_all(rollout)
            outer.catch_up(each(lambda part: part[1:], rollout.observations), rollout.rewards, rollout.dones)
            logs.note_episodes(agent, (info for _, _, info in rollout.endings))
        if not (rollout and (reader or self._told[1].count(steps))):
            agent._last_obs = None  # the worlds are somewhere in the lost rollout
            return False

        scale = copy.deepcopy(getattr(trainer.learner, "scale", None)) if shows else None
        first = {} if trainer.updates else {"gradient": rules.explained(trainer.recipe, trainer.task)}
        logs.note_choices(agent, first | trainer.observe(rollout))
        if not rollout.idle.all():
            agent.reward_per_step = float(rollout.rewards[~rollout.idle].mean())
            agent.logger.record("rollout/reward_per_step", agent.reward_per_step)
        agent._last_obs = trainer.policy.seen(rollout.last_observations)
        agent._last_episode_starts = rollout.dones[-1]
        if (share := clipped_share(rollout, trainer.policy)) is not None:
            agent.logger.record("rollout/clipped_actions", share)
        if self._own and self.worlds is not agent.env:
            self._own.monitor(rollout)
        if shows:
            self.view = buffer.View(shown, trainer, rollout, starts, scale)  # type: ignore[arg-type]
            callback.update_locals(
                {"values": self.view.last_values, "dones": rollout.dones[-1], "new_obs": agent._last_obs}
            )
        callback.on_rollout_end()
        return True

    def _watch(self, moment: Moment) -> bool:
        agent = self._agent
        outer = self._outer
        policy = self._agent.trainer.policy
        assert self._told is not None
        outer.monitor(moment.rewards, moment.dones, moment.infos)
        logs.note_episodes(agent, (moment.infos[world] for world in moment.dones.nonzero()[0]))
        self._moments.append((moment.following, moment.rewards.copy(), moment.dones) if outer.normaliser else ())
        if outer.normaliser:
            outer.normaliser.old_obs, outer.normaliser.old_reward = moment.following, moment.rewards.copy()
            if len(self._moments) == self._steps:
                outer.catch_up(*each(lambda *steps: np.array(steps), *self._moments))
        names = step_locals(policy, moment)
        agent._last_obs = policy.seen(moment.observations)
        before = names["rewards"].copy()
        shared = {"n_steps": len(self._moments) - 1}
        goes_on = self._told[1].show(names, shared, self._is_last and len(self._moments) == self._steps)
        edits = names["rewards"] - before
        agent._last_episode_starts = moment.dones
        moment.rewards[:] += outer.normaliser.unnormalize_reward(edits) if outer.normaliser else edits
        return goes_on
