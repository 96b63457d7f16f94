"""Training data for the off-policy learner: raw transitions as tensors, with their rewards relabelled and scaled."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import RowSequences
from curvrl.agents.goals.relabeller import Relabeller
from curvrl.agents.goals.sampling import ACHIEVED, DESIRED, is_unmet, select, stored_goals
from curvrl.agents.models.encoders import EncoderInputs
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.constants import ENCODER
from curvrl.agents.recipe.schedule import Schedule
from curvrl.envs.worlds.batches import map_arrays


class Sequences(NamedTuple):
    """Consecutive transitions of one episode each, as `(time, batch, ...)`. Short ones are padded.

    Attributes:
        inputs: for the encoder, with a row for each entry of `features`.
        features, obs, action, mask: have one more time step than the rest, for the last transition's next state.
        features: the encoder's, without gradients.
        obs: the observations as standardised vectors. Images are at a low resolution.
        reward: in the reward's units, and float64 so that a large offset does not round it away.
        is_valid: False for padding, and for a GRU's burn-in.
        continues: whether the next entry is this episode's next transition.
    """

    inputs: EncoderInputs
    features: Tensor
    obs: Tensor
    action: Tensor
    mask: Tensor | None
    reward: np.ndarray
    terminated: np.ndarray
    is_valid: np.ndarray
    continues: np.ndarray


class States(NamedTuple):
    """A batch for the actor: the encoder's inputs, and its features without gradients."""

    inputs: EncoderInputs
    features: Tensor
    mask: Tensor | None


@dataclass(frozen=True)
class ReplaySampler:
    """Samples batches from the replay buffer, standardised with the policy's current statistics.

    Attributes:
        relabeller: None unless goals are relabelled.
        reward_bounds: stored rewards are clipped to these.
    """

    buffer: ReplayBuffer
    policy: Policy
    schedule: Schedule
    rng: np.random.Generator
    relabeller: Relabeller | None = None
    reward_bounds: tuple[float, float] = (-np.inf, np.inf)

    def sequences(self, count: int, length: int) -> Sequences:
        """Sequences with `count` valid transitions or a few more. Only a recurrent policy's exceed `length`."""
        runs, is_valid = self._runs(count, length)
        rows = np.vstack([runs.rows, runs.after[-1:]])
        raw_obs = self.buffer.read("observations", rows.ravel())
        reward, terminated = self._outcomes(runs, raw_obs)
        encoder = self.policy.state_encoder
        inputs = self.policy.encoder_inputs(raw_obs, self.buffer.read("states", rows[0]))
        features = encoder.encode(inputs)
        return Sequences(
            inputs=inputs,
            features=features.unflatten(0, rows.shape),
            obs=encoder.summary(inputs.observations, features).unflatten(0, rows.shape),
            action=self.policy.as_tensor(self.buffer.read("actions", rows)),
            mask=self._masks(rows),
            reward=reward,
            terminated=terminated,
            is_valid=is_valid,
            continues=runs.goes_on & ~terminated,
        )

    def rewards(self, count: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `reward`, `terminated` and `is_valid` of such sequences, without the cost of their observations."""
        runs = samplers.windows(self.buffer, count, length, self.schedule.recipe.replay_recency, self.rng)
        reward, terminated = self._outcomes(runs, None)
        has_ended = np.cumsum(terminated, 0) > terminated  # a relabelled goal may be reached sooner
        return reward, terminated, runs.is_transition & ~has_ended

    def states(self, count: int) -> States:
        if self.policy.state_size:
            return self._states_of(self.sequences(count, 1), count)
        rows = samplers.steps(self.buffer, count, self.schedule.recipe.replay_recency, self.rng)
        relabelled = self._relabelled_count(count)
        raw_obs = self.buffer.read("observations", rows)
        if self.relabeller and relabelled:
            goals = self.relabeller.draw_goals(self.buffer, rows[:relabelled], self.rng)
            real, achieved = (
                stored_goals(self.buffer, key, rows[:relabelled], self.relabeller.stacks) for key in (DESIRED, ACHIEVED)
            )
            # While an object is seldom touched most goals are met already, and would teach the actor to keep away.
            unmet = is_unmet(goals, real, achieved).nonzero()[0]
            self._show_goals(raw_obs, unmet, select(goals, unmet))
        inputs = self.policy.encoder_inputs(raw_obs)
        return States(inputs, self.policy.state_encoder.encode(inputs), self._masks(rows))

    def _states_of(self, sequences: Sequences, count: int) -> States:
        """The states before `count` of the sequences' valid transitions."""
        chosen = self.rng.permutation(np.flatnonzero(sequences.is_valid))[:count]
        rows = torch.as_tensor(chosen, device=sequences.features.device)
        mask = None if sequences.mask is None else sequences.mask.flatten(0, 1)[rows]
        return States(sequences.inputs._replace(rows=rows), sequences.features.flatten(0, 1)[rows], mask)

    def _runs(self, count: int, length: int) -> tuple[RowSequences, np.ndarray]:
        """The sequences' rows, and which of them are to be trained on."""
        recency = self.schedule.recipe.replay_recency
        if self.policy.state_size:
            return samplers.chunks(self.buffer, count, ENCODER.replayed_steps, ENCODER.burn_in_steps, recency, self.rng)
        runs = samplers.windows(self.buffer, count, length, recency, self.rng)
        return runs, runs.is_transition

    def _outcomes(self, runs: RowSequences, raw_obs: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations, as `(time, batch)`. Relabels some sequences, also in any `raw_obs`."""
        reward = self.buffer.read("rewards", runs.rows).astype(float).clip(*self.reward_bounds)
        terminated = self.buffer.read("terminated", runs.rows)
        time, batch = runs.rows.shape
        if self.relabeller and (count := self._relabelled_count(batch)):
            sequences = self.relabeller.can_relabel(self.buffer, runs.rows[0, :count]).nonzero()[0]
            goals = self.relabeller.draw_goals(self.buffer, runs.rows[0, sequences], self.rng)
            times, indices = runs.is_transition[:, sequences].nonzero()
            steps = times, sequences[indices]
            outcomes = self.relabeller.relabel(self.buffer, runs.rows[steps], select(goals, indices), reward[steps])
            if outcomes:
                reward[steps], terminated[steps] = outcomes
                if raw_obs:
                    self._show_goals(raw_obs, batch * np.arange(time + 1)[:, None] + sequences, goals)
        costs = self.buffer.read("costs", runs.rows)
        return lagrangian_rewards(self.policy, reward, costs, self.schedule), terminated

    def _show_goals(self, raw_obs: Any, indices: np.ndarray, goals: Any) -> None:
        """Make `goals` the desired goals of these rows of `raw_obs`. They are broadcast along any first axis."""
        assert self.relabeller is not None
        stacked_goals = map_arrays(self.relabeller.stacks.repeated, goals)
        map_arrays(lambda column, part: column.__setitem__(indices, part), raw_obs[DESIRED], stacked_goals)

    def _relabelled_count(self, count: int) -> int:
        goals_per_real = self.schedule.recipe.relabelled_goals if self.relabeller and self.relabeller.is_on else 0
        return count * goals_per_real // (goals_per_real + 1)

    def _masks(self, rows: np.ndarray) -> Tensor | None:
        masks = self.buffer.read("masks", rows)
        return None if masks is None else torch.as_tensor(masks, device=self.policy.network.device)


def lagrangian_rewards(policy: Policy, rewards: np.ndarray, costs: np.ndarray | None, schedule: Schedule) -> np.ndarray:
    """The rewards less the costs times the Lagrange multiplier, as the user's VecNormalize would scale them."""
    if costs is not None:
        rewards = rewards - np.float32(schedule.cost_multiplier) * costs
    return rewards if policy.vec_normalize is None else policy.vec_normalize.normalize_reward(rewards)
