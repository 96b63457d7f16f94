"""The update that NPG and TRPO share: advantages, gradient, direction, step, critic."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutBufferSamples
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from curvrl.agents.base import Agent
from curvrl.agents.bonus import Bonus
from curvrl.agents.critic import fit_critic
from curvrl.agents.fisher import linearise
from curvrl.agents.reuse import KeptRollout, Samples, join
from curvrl.agents.step import Candidate, Surrogate, full_step, line_search
from curvrl.errors import TrainingError
from curvrl.providers.base import UnusableDirection, checked_direction

_MAX_FAILURES_IN_A_ROW = 5
_LAST_SHARE = 0.05
_STEERING = 0.6  # the entropy's weight for each unit that the log std lies below its path


class _NaturalAgent(Agent):
    def _choose(self, surrogate: Surrogate, step: Tensor, has_momentum: bool) -> Candidate:
        raise NotImplementedError

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:  # a new run, or a new environment
            self._kept = []
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        if self.final_gamma is not None:
            done = self.num_timesteps / self._total_timesteps
            fading = (1 - self._first_gamma) ** (1 - done) * (1 - self.final_gamma) ** done
            self.gamma = rollout_buffer.gamma = 1 - fading
        is_whole = super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        if is_whole and self.reused_rollouts:
            assert self._last_obs is not None and self._last_episode_starts is not None
            newest = KeptRollout.copy(rollout_buffer, self._last_obs, self._last_episode_starts)
            self._kept = [*self._kept[-self.reused_rollouts :], newest]
        else:
            self._kept = []
        return is_whole

    def _begin_update(self) -> Callable[[], None] | None:
        self.policy.set_training_mode(False)  # dropout and BatchNorm act as they did in the rollout
        self._update_learning_rate(self.policy.optimizer)
        self._n_updates += 1
        samples = next(self.rollout_buffer.get(None))
        surrogate = self._surrogate(samples)
        policy = surrogate.policy
        self._provider_state.follow(policy.layout.names)
        try:
            taken = self._step(surrogate)
        except Exception as error:  # a provider is the user's code, and may raise anything
            self._log_update(None)
            self._skip(error)
            return None
        policy.layout.write(taken.params)
        self._failures_in_a_row = 0
        self._log_update(taken)

        return partial(
            fit_critic,
            self.policy,
            policy.layout.parameters,
            samples.observations,
            samples.returns,
            epochs=self.n_critic_updates,
            batch_size=self.batch_size,
            generator=torch.Generator().manual_seed(int(self._random("critic").integers(2**32))),
        )

    def _surrogate(self, samples: RolloutBufferSamples) -> Surrogate:
        newest = Samples(samples.observations, samples.actions, samples.advantages, torch.ones_like(samples.advantages))
        earlier = [kept.samples(self.policy, self.gamma, self.gae_lambda) for kept in self._kept[:-1]]
        parts = [part.every(self.sub_sampling_factor) for part in (newest, *earlier)]
        batch = join(parts) if earlier else parts[0]
        policy = linearise(self.policy, batch.observations)
        if earlier:  # the gradient needs the samples more than the damped Fisher does, whose products are the cost
            policy = replace(policy, fisher=linearise(self.policy, parts[0].observations).fisher)
        return Surrogate(policy, batch.actions, batch.weighted_advantages(self.normalize_advantage), self._bonus())

    def _bonus(self) -> Bonus:
        space, ent_coef = self.action_space, self._annealed(self.ent_coef)
        if not isinstance(space, spaces.Box):
            return Bonus(ent_coef)
        if self.final_std_ratio is not None and not self.use_sde:
            path = self.policy.log_std_init + (1 - self._current_progress_remaining) * math.log(self.final_std_ratio)
            ent_coef += _STEERING * (path - float(self.policy.log_std.detach().mean()))
        if not self.bound_coef or self.policy.squash_output:
            return Bonus(ent_coef)
        low, high = (
            torch.tensor(end.ravel(), dtype=torch.float32, device=self.device) for end in (space.low, space.high)
        )
        return Bonus(ent_coef, self.bound_coef, (low, high))

    def _step(self, surrogate: Surrogate) -> Candidate:
        fisher = surrogate.policy.fisher
        if not surrogate.gradient.isfinite().all():
            raise UnusableDirection("the policy gradient is not finite")
        direction = checked_direction(self.provider, surrogate.gradient.clone(), fisher)
        for key, value in direction.stats.items():
            self.logger.record(f"provider/{key}", float(value))
        if not direction.vector.any():
            return Candidate(fisher.params, gain=0.0, kl=0.0)
        step = full_step(direction, fisher, self._annealed(self.target_kl))
        return self._choose(surrogate, step, has_momentum=direction.decrement is not None)

    def _annealed(self, value: float) -> float:
        return value * (_LAST_SHARE + (1 - _LAST_SHARE) * self._current_progress_remaining) if self.anneal else value

    def _skip(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, UnusableDirection) else f"the provider raised {error!r}"
        self.logger.record("train/skip_reason", reason)
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise TrainingError(f"{self._failures_in_a_row} updates in a row failed: {reason}.") from error
        warnings.warn(f"Update {self._n_updates} was skipped: {reason}.", RuntimeWarning, stacklevel=4)

    def _log_update(self, taken: Candidate | None) -> None:
        record, buffer = self.logger.record, self.rollout_buffer
        values, returns = buffer.values.ravel(), buffer.returns.ravel()
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/is_line_search_success", float(taken is not None))
        record("train/kl_divergence_loss", taken.kl if taken else 0.0)
        record("train/target_kl", self._annealed(self.target_kl))
        record("train/policy_objective", taken.gain if taken else 0.0)
        record("train/step_cuts", taken.cuts if taken else self.line_search_max_iter)
        record("train/value_loss", float(((returns - values) ** 2).mean()))
        record("train/explained_variance", explained_variance(values, returns))
        if hasattr(self.policy, "log_std"):
            record("train/std", float(self.policy.log_std.detach().exp().mean()))


class NPG(_NaturalAgent):
    """Natural policy gradient: takes the step whose KL is `target_kl` to second order.

    `Agent` describes the arguments.
    """

    def _choose(self, surrogate: Surrogate, step: Tensor, has_momentum: bool) -> Candidate:
        candidate = surrogate.try_step(step)
        if not math.isfinite(candidate.kl):
            raise UnusableDirection("the step leads to a policy that is not finite")
        return candidate


class TRPO(_NaturalAgent):
    """Trust region policy optimization: cuts NPG's step until the measured KL is within `target_kl`.

    `Agent` describes the arguments.
    """

    def _choose(self, surrogate: Surrogate, step: Tensor, has_momentum: bool) -> Candidate:
        shares = (self.line_search_shrinking_factor**cuts for cuts in range(self.line_search_max_iter))
        return line_search(surrogate, step, shares, self._annealed(self.target_kl), has_momentum)
