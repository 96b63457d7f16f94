"""The training loop: collect, update, log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from curvrl.agents.rollouts import FiniteEnv, WholeRollout, needs_each_step
from curvrl.envs.shard import require_finite

_SMALL_POLICY = 100_000  # parameters, below which a second thread costs more than it gives


class TrainingLoop(OnPolicyAlgorithm):
    """SB3's on-policy loop, with rollouts inside the workers and the critic fitted while they run."""

    _entropy: int
    _unfinished: Callable[[], None] | None = None

    def _begin_update(self) -> Callable[[], None] | None:
        """Update the actor, and return the work that the next rollout does not have to wait for."""
        raise NotImplementedError

    def train(self) -> None:
        """Update the actor and the critic from the rollout buffer."""
        self._unfinished = self._begin_update()
        self._finish_update()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        name = tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None
        overlap = type(self).train is TrainingLoop.train  # a subclass's own train() must not be bypassed
        iteration = 0
        with self._fitting_threads():
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                    break
                iteration += 1
                # The last rollout may pass the total, where SB3's schedules would go negative.
                self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
                if overlap:
                    self._unfinished = self._begin_update()
                else:
                    self.train()
                if log_interval and (iteration % log_interval == 0 or self.num_timesteps >= total_timesteps):
                    self.dump_logs(iteration)
            self._finish_update()
        callback.on_training_end()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        require_finite("observation", self._last_obs)
        whole = None
        if type(rollout_buffer) is RolloutBuffer and not needs_each_step(callback) and not _is_unseen(env):
            whole = WholeRollout.plan(env, self.policy)
        if whole is None:
            self._finish_update()
            return super().collect_rollouts(FiniteEnv(env), callback, rollout_buffer, n_rollout_steps)

        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        whole = WholeRollout.plan(env, self.policy) or whole  # the callback may have changed the weights
        whole.start(n_rollout_steps, self._random("noise"))
        self._finish_update()
        assert self._last_episode_starts is not None
        rollout, self._last_obs = whole.finish(rollout_buffer, self._last_episode_starts)
        self._last_episode_starts = rollout.dones[-1]
        endings = [info for _, _, info in rollout.endings]
        self._update_info_buffer(endings, np.ones(len(endings), bool))
        for _ in range(n_rollout_steps):
            self.num_timesteps += env.num_envs
            if not callback.on_step():
                return False
        callback.on_rollout_end()
        return True

    def get_parameters(self) -> dict[str, dict]:
        self._finish_update()
        return super().get_parameters()

    def _finish_update(self) -> None:
        work, self._unfinished = self._unfinished, None
        if work is not None:
            work()

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream that depends on the seed and the counters alone, so that resuming needs no more state."""
        return np.random.default_rng([self._entropy, self._n_updates, self.num_timesteps, *purpose.encode()])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_unfinished"]

    @contextmanager
    def _fitting_threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        if sum(parameter.numel() for parameter in self.policy.parameters()) < _SMALL_POLICY:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _is_unseen(env: VecEnv) -> bool:
    """Whether the observation statistics rest on so little that they must move with every step."""
    if not (isinstance(env, VecNormalize) and env.training and env.norm_obs) or isinstance(env.obs_rms, dict):
        return False
    return env.obs_rms.count < 2 * env.num_envs
