"""One call of `learn`: collects the trainer's rollouts, and reports them to SB3's wrappers, callbacks and buffer."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from curvrl.agents.collect.collector import StepRecord
from curvrl.agents.diagnosis import clipped_share
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe import rules
from curvrl.agents.sb3 import buffer, logs
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.callbacks import CallbackDriver, may_edit, step_locals, step_reader, walk_callbacks
from curvrl.agents.sb3.goals import relabeller_for
from curvrl.agents.sb3.own_env import OwnEnv
from curvrl.agents.sb3.vec_normalize import OuterWrappers
from curvrl.envs.multiagent.roster import copy_count
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import require


@dataclasses.dataclass(frozen=True)
class Collection:
    """How rollouts are collected, and why. `is_whole` is false if the policy or a callback needs single steps."""

    is_whole: bool
    reason: str

    def __str__(self) -> str:
        return self.reason

    @staticmethod
    def plan(env: VecEnv | None, policy: Policy, reader: str | None, takes_turns: bool) -> "Collection":
        """Describe the collection. `env` is None for the agent's own batch. `reader` is as in `Session`."""
        reader_reason = f"the callback {reader} may read each one. If it does not, give it needs_each_step = False"
        turns_reason = "the agents take turns" if takes_turns else None
        if reason := turns_reason or policy.why_not_plain or (reader and reader_reason):
            return Collection(False, f"step by step, since {reason}")
        if env is None or isinstance(inner := OuterWrappers(env).inner, ShardedVecEnv):
            return Collection(True, "whole rollouts in the workers, the fast path, since nothing needs single steps")
        return Collection(
            True,
            f"through your {type(inner).__name__}, one step at a time, since it is not from curvrl.envs.make_vec_env",
        )


class Session:
    """The state of one call of `learn`.

    Attributes:
        envs: the VecEnv that trains. For an id it is the batch, and not the single environment that callbacks see.
        reader: the name of a callback that may read single steps, if any.
        view: the view of the last rollout, if the user's code may have looked at the rollout buffer.
    """

    def __init__(self, agent: Algorithm, callback: BaseCallback, was_reset: bool) -> None:
        assert agent.env is not None
        trainer = agent.trainer
        self._own_env = OwnEnv.behind(agent.env)
        if self._own_env:
            self._own_env.share(trainer.recipe.n_envs)
        self.envs = self._own_env.batch if self._own_env and self._own_env.count > 1 else agent.env
        self._agent = agent
        self._wrappers = OuterWrappers(self.envs)
        self.reader = step_reader(callback)
        self._callback_and_driver: tuple[BaseCallback, CallbackDriver] | None = None
        self._is_private = False
        self.view: buffer.BufferView | None = None
        trainer.policy = dataclasses.replace(trainer.policy)  # the user may have altered the network
        if was_reset or trainer.collector is None or trainer.collector.env is not self._wrappers.inner:
            if not was_reset or self.envs is not agent.env:
                agent.bypass_normalisers(self.envs)
                agent._last_obs = self.envs.reset()  # type: ignore[assignment]
                agent._last_episode_starts = np.ones(self.envs.num_envs, bool)
            vec_normalize = self._wrappers.normaliser
            relabeller = None
            if agent.env_properties.has_goals and trainer.recipe.relabelled_goals and trainer.buffer.buffer_size:
                relabeller = relabeller_for(agent.env, agent.env_properties.action_repeat)
            trainer.restart(
                self._wrappers.inner,
                vec_normalize.get_original_obs() if vec_normalize else agent._last_obs,
                relabeller,
            )
        assert trainer.collector is not None
        agent.env_properties.is_masked |= trainer.collector.is_masked  # masks in the info show only at a reset
        needs_masks = agent.env_properties.is_masked and not agent.env_properties.mask_is_observed
        require(
            not (needs_masks and any(type(member) is EvalCallback for member in walk_callbacks(callback))),
            "SB3's EvalCallback would play illegal actions. Use sb3-contrib's MaskableEvalCallback.",
        )
        require(
            not agent.env_properties.takes_turns
            or not any(isinstance(member, EvalCallback) for member in walk_callbacks(callback)),
            "SB3's EvalCallback would score the policy against itself, which says nothing of its strength. "
            "Read rollout/ep_rew_mean, which is against a random player, or use curvrl train --eval-every.",
        )
        self.n_steps = trainer.recipe.n_steps or 0
        # Resize the buffer in place, since a callback may already hold it.
        agent.rollout_buffer.buffer_size = self.n_steps
        agent.rollout_buffer.n_envs = self.envs.num_envs

    @contextmanager
    def running(self, is_private: bool) -> Iterator[None]:
        """Set up and tear down training. It `is_private` if no subclass can see the buffer before its update."""
        agent = self._agent
        trainer = self._agent.trainer
        is_fresh = not trainer.updates and not trainer.is_waiting
        if agent._lacks_replay:
            warnings.warn(
                "A zip holds no replay buffer, so training goes on with an empty one. "
                "Keep it with save_replay_buffer, and restore it with load_replay_buffer.",
                stacklevel=4,
            )
        self._is_private = is_private
        agent._lacks_replay = False
        own_env = self._own_env or SimpleNamespace()
        own_env.is_learning = True
        try:
            with trainer.policy.best_thread_count():
                yield
        finally:
            self._is_private = own_env.is_learning = False
        if agent.num_timesteps >= trainer.scheduler.steps[1]:
            trainer.conclude(is_fresh)

    def collect(self, callback: BaseCallback, rollout_buffer: RolloutBuffer, steps: int) -> bool:
        """Collect `steps` steps of each environment and give them to the trainer. Return False if a callback stops."""
        agent = self._agent
        trainer = self._agent.trainer
        wrappers = self._wrappers
        if self._callback_and_driver is None or self._callback_and_driver[0] is not callback:
            self._callback_and_driver = (
                callback,
                CallbackDriver(agent, callback, copy_count(self.envs), getattr(wrappers.inner, "time_limit", None)),
            )
        steps = trainer.rollout_length(steps)
        is_episodic = bool(trainer.recipe.episodes_per_update)  # then nobody knows the rollout's length in advance
        may_be_last = is_episodic or trainer.steps[1] + steps * copy_count(self.envs) >= trainer.end
        callback_may_edit = may_edit(callback)
        fills_buffer = not self._is_private or may_be_last or callback_may_edit or not buffer.is_plain(rollout_buffer)
        reader = step_reader(callback)
        self.view = None
        self._step_results: list[Any] = []
        self._steps = None if is_episodic else steps
        self._is_last = may_be_last
        if fills_buffer:
            rollout_buffer.reset()
        callback.update_locals({"env": agent.env, "rollout_buffer": rollout_buffer, "n_rollout_steps": agent.n_steps})
        callback.on_rollout_start()
        if callback_may_edit:
            trainer.policy = dataclasses.replace(trainer.policy)
        starts = agent._last_episode_starts
        rollout = trainer.collect(steps, self._on_step if reader else None)
        if rollout and is_episodic and reader and wrappers.normaliser:
            self._update_statistics(*map_arrays(lambda *steps: np.array(steps), *self._step_results))
        if rollout and not reader:
            wrappers.monitor_all(rollout)
            self._update_statistics(
                map_arrays(lambda part: part[1:], rollout.observations), rollout.rewards, rollout.dones
            )
            logs.record_episodes(agent, (info for _, _, info in rollout.endings))
        if not (rollout and (reader or self._callback_and_driver[1].count(len(rollout.dones)))):
            agent._last_obs = None  # the environments stopped partway through a discarded rollout, and need a reset
            return False

        scale = copy.deepcopy(getattr(trainer.learner, "scale", None)) if fills_buffer else None
        initial_choices = {} if trainer.updates else {"gradient": rules.explained(trainer.recipe, trainer.task)}
        assert trainer.collector is not None
        transitions = trainer.collector.transitions(rollout)
        logs.record_choices(agent, initial_choices | trainer.observe(transitions))
        if not transitions.idle.all():
            agent.reward_per_step = float(transitions.rewards[~transitions.idle].mean())
            agent.logger.record("rollout/reward_per_step", agent.reward_per_step)
        agent._last_obs = trainer.policy.wrapped_obs(rollout.last_observations)
        agent._last_episode_starts = rollout.dones[-1]
        if (share := clipped_share(rollout, trainer.policy)) is not None:
            agent.logger.record("rollout/clipped_actions", share)
        if self._own_env and self.envs is not agent.env:
            self._own_env.monitor(rollout)
        if fills_buffer:
            if (rollout_buffer.buffer_size, rollout_buffer.n_envs) != transitions.dones.shape:
                rollout_buffer.buffer_size, rollout_buffer.n_envs = transitions.dones.shape
                rollout_buffer.reset()
            if transitions is not rollout:
                starts = np.ones(rollout_buffer.n_envs, bool)
            self.view = buffer.BufferView(rollout_buffer, trainer, transitions, starts, scale)  # type: ignore[arg-type]
            callback.update_locals(
                {"values": self.view.last_values, "dones": rollout.dones[-1], "new_obs": agent._last_obs}
            )
        callback.on_rollout_end()
        return True

    def _update_statistics(self, observations: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
        if not self._agent.trainer.freezes_statistics:
            self._wrappers.update_statistics(observations, rewards, dones)

    def _on_step(self, step_record: StepRecord) -> bool:
        """Report one step to the wrappers and callbacks, and apply their edits to its rewards. Return False to stop."""
        agent = self._agent
        wrappers = self._wrappers
        policy = self._agent.trainer.policy
        assert self._callback_and_driver is not None
        wrappers.monitor(step_record.rewards, step_record.dones, step_record.infos)
        logs.record_episodes(agent, (step_record.infos[env_index] for env_index in step_record.dones.nonzero()[0]))
        self._step_results.append(
            (step_record.next_observations, step_record.rewards.copy(), step_record.dones)
            if wrappers.normaliser
            else ()
        )
        if wrappers.normaliser:
            wrappers.normaliser.old_obs = step_record.next_observations
            wrappers.normaliser.old_reward = step_record.rewards.copy()
            if len(self._step_results) == self._steps:
                self._update_statistics(*map_arrays(lambda *steps: np.array(steps), *self._step_results))
        batch_locals = step_locals(policy, step_record)
        agent._last_obs = policy.wrapped_obs(step_record.observations)
        original_rewards = batch_locals["rewards"].copy()
        shared_locals = {"n_steps": len(self._step_results) - 1}
        should_continue = self._callback_and_driver[1].show(
            batch_locals, shared_locals, self._is_last and len(self._step_results) == self._steps
        )
        edits = batch_locals["rewards"] - original_rewards
        agent._last_episode_starts = step_record.dones
        step_record.rewards[:] += wrappers.normaliser.unnormalize_reward(edits) if wrappers.normaliser else edits
        return should_continue
