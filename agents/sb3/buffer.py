"""SB3's rollout buffer as a view of the newest rollout, in the reward's units. Edits reach the trainer's buffer."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space

from curvrl.agents.algorithms.on_policy import OnPolicyLearner
from curvrl.agents.buffers.samplers import RowSequences
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.trainer import Trainer
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import require

_COLUMNS = ("observations", "actions", "rewards", "advantages", "returns")


def make_buffer(
    buffer_class: type[RolloutBuffer] | None, options: dict[str, Any], trainer: Trainer, steps: int, n_envs: int
) -> RolloutBuffer:
    """Make the SB3 rollout buffer that callbacks and subclasses see."""

    def storage_space(space: Any) -> spaces.Space:
        """Use a float Box for an integer one: the buffer casts to its space's dtype, which rounds normalised values."""
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, storage_space(part)) for key, part in space.items()])
        is_integer = isinstance(space, spaces.Box) and space.dtype.kind != "f" and not is_image_space(space)
        return spaces.Box(-np.inf, np.inf, space.shape) if is_integer else space

    network = trainer.policy.network
    schedule = trainer.schedule()
    buffer_class = buffer_class or (
        DictRolloutBuffer if isinstance(network.observation_space, spaces.Dict) else RolloutBuffer
    )
    return buffer_class(
        steps,
        storage_space(network.observation_space),
        network.action_space,
        device=network.device,
        gamma=schedule.gamma,
        gae_lambda=schedule.gae_lambda,
        n_envs=n_envs,
        **options,
    )


def is_plain(buffer: RolloutBuffer) -> bool:
    """Whether the buffer is of one of SB3's two classes, and not of a subclass."""
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


class BufferView:
    """Fills SB3's rollout buffer as SB3's loop would have, and copies the user's edits back to the trainer.

    Attributes:
        last_values: the values of the observations after the rollout, of shape (n_envs, 1).
    """

    def __init__(
        self, buffer: RolloutBuffer, trainer: Trainer, rollout: Rollout, starts: np.ndarray, scale_before: Any
    ) -> None:
        policy = trainer.policy
        replay_buffer = trainer.buffer
        schedule = trainer.schedule()
        self._buffer = buffer
        self._trainer = trainer
        self._dones = rollout.dones
        self._scale_before = scale_before
        estimate = trainer.learner.estimate(RowSequences.of(replay_buffer, replay_buffer.recent[-1]), schedule)
        self._bootstraps = estimate.future * rollout.dones
        last_values = policy.values(rollout.last_observations, rollout.last_state)
        self.last_values = torch.as_tensor(last_values[:, None], device=policy.network.device)
        observations = policy.flat(
            policy.wrapped_obs(map_arrays(lambda part: np.concatenate(part[:-1]), rollout.observations))
        )
        actions, log_probs = policy.in_env_units(rollout.actions, rollout.log_probs)
        columns = {
            "observations": map_arrays(
                lambda part, like: part.reshape(like.shape).astype(like.dtype), observations, buffer.observations
            ),
            "actions": actions.astype(buffer.actions.dtype),
            "rewards": estimate.rewards + self._bootstraps,
            "episode_starts": np.vstack([starts, rollout.dones[:-1]]).astype(np.float32),
            "values": estimate.values,
            "log_probs": log_probs.copy(),
            "advantages": estimate.advantages,
            "returns": estimate.advantages + estimate.values,
        }
        self._shown = copy.deepcopy(columns)
        buffer.gamma = schedule.gamma
        buffer.gae_lambda = schedule.gae_lambda
        if is_plain(buffer):
            vars(buffer).update(columns, pos=buffer.buffer_size, full=True)
            return
        for step in range(len(rollout.rewards)):
            *arrays, values, step_log_probs = (
                map_arrays(lambda part, at=step: part[at], column) for column in list(columns.values())[:6]
            )
            buffer.add(*arrays, torch.as_tensor(values), torch.as_tensor(step_log_probs))  # type: ignore[call-arg]
        buffer.compute_returns_and_advantage(self.last_values, rollout.dones[-1])

    def apply_edits(self) -> None:
        """Compare the buffer with what was put in it, and pass the changes on to the trainer."""
        trainer = self._trainer
        original = self._shown
        buffer = self._buffer
        if type(buffer).get not in (RolloutBuffer.get, DictRolloutBuffer.get):
            return take_samples(buffer, trainer)
        policy = trainer.policy
        replay_buffer = trainer.buffer
        rows = trainer.buffer.recent[-1]
        current = {name: map_arrays(self._time_first, getattr(buffer, name), original[name]) for name in _COLUMNS}
        edited = {name for name in _COLUMNS[:3] if not _is_same(current[name], original[name])}
        if "observations" in edited:
            stored = replay_buffer.read("observations", rows)
            replay_buffer.write(rows, observations=_raw_observations(policy, current["observations"], stored))
        if "actions" in edited:
            is_squashed = isinstance(policy.network, QPolicy) and policy.network.squash_output
            actions = policy.parts.squashed(current["actions"]) if is_squashed else current["actions"]
            replay_buffer.write(rows, actions=actions)
        if "rewards" in edited:
            rewards = replay_buffer.read("rewards", rows) + self._reward_edits(current["rewards"])
            replay_buffer.write(rows, rewards=rewards)
            if isinstance(trainer.learner, OnPolicyLearner):
                trainer.learner.scale = self._scale_before
            trainer.learner.observe(~self._dones, trainer.schedule())
        # Recomputing the advantages from the same rewards changes them only by rounding, which is not an edit.
        tolerance = 1e-4 * np.abs(original["returns"]).max()
        if any(np.abs(current[name] - original[name]).max() > tolerance for name in ("advantages", "returns")):
            if isinstance(trainer.learner, OnPolicyLearner):
                trainer.learner.given = current["advantages"], current["returns"]
            else:
                require(
                    "rewards" in edited,
                    'The pathwise gradient has no advantages. Edit the rewards, or use gradient="score".',
                )

    def _reward_edits(self, edited: np.ndarray) -> np.ndarray:
        """Return the changes to the raw rewards, of shape (n_steps, n_envs).

        At a truncation the buffer's reward includes a bootstrapped value. If the user has scaled all rewards by one
        factor, the scaling of that value is not counted as a change.
        """
        original = self._shown["rewards"]
        factor = 1.0
        before, after = (rewards[self._bootstraps == 0].astype(float) for rewards in (original, edited))
        if before.any():
            # Fit after = factor * before + offset. Constant rewards cannot tell the two apart, so they get no offset.
            regressors = [before, np.ones(len(before))] if np.ptp(before) else [before]
            terms = np.column_stack(regressors)
            fitted = np.linalg.lstsq(terms, after)[0]
            factor = fitted[0] if np.allclose(terms @ fitted, after, atol=1e-5 * np.abs(after).max()) else 1
        edits = edited - original - (factor - 1) * self._bootstraps
        vec_normalize = self._trainer.policy.vec_normalize
        return edits if vec_normalize is None else vec_normalize.unnormalize_reward(edits)

    def _time_first(self, column: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Return `column` in the time-first shape of `like`. A call of the buffer's `get` flattens it env-first."""
        if self._buffer.generator_ready and like is not self._shown["rewards"]:
            column = column.reshape(self._buffer.n_envs, self._buffer.buffer_size, -1).swapaxes(0, 1)
        return np.reshape(column, like.shape)


def take_samples(buffer: RolloutBuffer, trainer: Trainer) -> None:
    """Make the next update learn only from the samples that the buffer's `get` returns."""
    policy = trainer.policy
    learner = trainer.learner
    replay_buffer = trainer.buffer
    is_supported = "masks" not in replay_buffer.columns and not policy.state_size
    require(
        isinstance(learner, OnPolicyLearner) and is_supported,
        "A buffer's own samples suit only the score gradient, without masks or a recurrent policy.",
    )
    assert isinstance(learner, OnPolicyLearner)
    samples = map_arrays(lambda part: part.numpy(force=True)[None], tuple(next(buffer.get(None))))
    observations, actions, _, log_probs, advantages, returns = samples
    template = map_arrays(
        lambda part: np.zeros((*returns.shape, *part.shape[1:]), part.dtype),
        map_arrays(lambda sample: np.asarray(sample)[None], policy.observation_space.sample()),
    )
    raw = map_arrays(lambda part: np.concatenate([part, part]), _raw_observations(policy, observations, template))
    all_false = np.zeros(returns.shape, bool)
    replay_buffer.add(
        Rollout(
            raw, np.zeros((2, all_false.size, 0)), actions, log_probs, 0 * returns, all_false, all_false, None, None, []
        ),
        0,
    )
    learner.given = advantages, returns
    learner.unit = learner.unit or 1.0


def _raw_observations(policy: Policy, observations: Any, like: Any) -> Any:
    """Undo any VecNormalize on the buffer's observations, and give them the shapes of `like`."""
    require(
        policy.network.observation_space == policy.observation_space,
        "Observations of this space cannot be edited in the buffer.",
    )
    observations = map_arrays(lambda part, template: part.reshape(template.shape), observations, like)
    return observations if policy.vec_normalize is None else policy.vec_normalize.unnormalize_obs(observations)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(map(_is_same, first.values(), second.values()))
    return np.array_equal(first, second)
