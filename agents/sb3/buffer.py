"""SB3's rollout buffer as a view of the newest rollout, in the reward's own units. Edits to it reach the memory."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space

from curvrl.agents.algorithms.on_policy import OnPolicyLearner
from curvrl.agents.buffers.samplers import Runs
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.trainer import Trainer
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import each
from curvrl.errors import require

_COLUMNS = ("observations", "actions", "rewards", "advantages", "returns")


def make_buffer(
    kind: type[RolloutBuffer] | None, options: dict[str, Any], trainer: Trainer, steps: int, worlds: int
) -> RolloutBuffer:
    def stored(space: Any) -> spaces.Space:
        """The buffer casts to its space's type, which would round normalised integers."""
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, stored(part)) for key, part in space.items()])
        is_whole = isinstance(space, spaces.Box) and space.dtype.kind != "f" and not is_image_space(space)
        return spaces.Box(-np.inf, np.inf, space.shape) if is_whole else space

    network = trainer.policy.network
    schedule = trainer.schedule()
    kind = kind or (DictRolloutBuffer if isinstance(network.observation_space, spaces.Dict) else RolloutBuffer)
    both = stored(network.observation_space), network.action_space
    return kind(
        steps,
        *both,
        device=network.device,
        gamma=schedule.gamma,
        gae_lambda=schedule.gae_lambda,
        n_envs=worlds,
        **options,
    )


def is_plain(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


class View:
    """Fills the buffer as SB3's loop would have.

    Attributes:
        last_values: of the observations after the rollout.
    """

    def __init__(
        self, buffer: RolloutBuffer, trainer: Trainer, rollout: Rollout, starts: np.ndarray, scale_before: Any
    ) -> None:
        policy = trainer.policy
        memory = trainer.buffer
        schedule = trainer.schedule()
        self._buffer = buffer
        self._trainer = trainer
        self._dones = rollout.dones
        self._scale_before = scale_before
        estimate = trainer.learner.estimate(Runs.of(memory, memory.recent[-1]), schedule)
        self._bootstraps = estimate.future * rollout.dones
        last = policy.values(rollout.last_observations, rollout.last_state)
        self.last_values = torch.as_tensor(last[:, None], device=policy.network.device)
        seen = policy.flat(policy.seen(each(lambda part: np.concatenate(part[:-1]), rollout.observations)))
        actions, log_probs = policy.shown(rollout.actions, rollout.log_probs)
        columns = {
            "observations": each(
                lambda part, like: part.reshape(like.shape).astype(like.dtype), seen, buffer.observations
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
            *arrays, values, likelihoods = (
                each(lambda part, at=step: part[at], own) for own in list(columns.values())[:6]
            )
            buffer.add(*arrays, torch.as_tensor(values), torch.as_tensor(likelihoods))  # type: ignore[call-arg]
        buffer.compute_returns_and_advantage(self.last_values, rollout.dones[-1])

    def take_edits(self) -> None:
        trainer = self._trainer
        shown = self._shown
        buffer = self._buffer
        if type(buffer).get not in (RolloutBuffer.get, DictRolloutBuffer.get):
            return take_samples(buffer, trainer)
        policy = trainer.policy
        memory = trainer.buffer
        rows = trainer.buffer.recent[-1]
        found = {name: each(self._time_first, getattr(buffer, name), shown[name]) for name in _COLUMNS}
        edited = {name for name in _COLUMNS[:3] if not _is_same(found[name], shown[name])}
        if "observations" in edited:
            memory.write(rows, observations=_raw(policy, found["observations"], memory.read("observations", rows)))
        if "actions" in edited:
            is_squashed = isinstance(policy.network, QPolicy) and policy.network.squash_output
            memory.write(rows, actions=policy.parts.squashed(found["actions"]) if is_squashed else found["actions"])
        if "rewards" in edited:
            memory.write(rows, rewards=memory.read("rewards", rows) + self._reward_edits(found["rewards"]))
            if isinstance(trainer.learner, OnPolicyLearner):
                trainer.learner.scale = self._scale_before
            trainer.learner.observe(~self._dones, trainer.schedule())
        # Computing them again from the rewards is no edit of its own.
        slack = 1e-4 * np.abs(shown["returns"]).max()
        if any(np.abs(found[name] - shown[name]).max() > slack for name in ("advantages", "returns")):
            if isinstance(trainer.learner, OnPolicyLearner):
                trainer.learner.given = found["advantages"], found["returns"]
            else:
                require(
                    "rewards" in edited,
                    'The pathwise gradient has no advantages. Edit the rewards, or use gradient="score".',
                )

    def _reward_edits(self, edited: np.ndarray) -> np.ndarray:
        """At a time limit the buffer adds a value to the reward. A factor on all rewards is not meant for that."""
        shown = self._shown["rewards"]
        factor = 1.0
        before, after = (own[self._bootstraps == 0].astype(float) for own in (shown, edited))
        if before.any():
            terms = np.column_stack([before, np.ones(len(before))][: 1 + bool(np.ptp(before))])
            fitted = np.linalg.lstsq(terms, after)[0]
            factor = fitted[0] if np.allclose(terms @ fitted, after, atol=1e-5 * np.abs(after).max()) else 1
        edits = edited - shown - (factor - 1) * self._bootstraps
        outer = self._trainer.policy.vec_normalize
        return edits if outer is None else outer.unnormalize_reward(edits)

    def _time_first(self, column: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Which it no longer is once a callback has called `get`."""
        if self._buffer.generator_ready and like is not self._shown["rewards"]:
            column = column.reshape(self._buffer.n_envs, self._buffer.buffer_size, -1).swapaxes(0, 1)
        return np.reshape(column, like.shape)


def take_samples(buffer: RolloutBuffer, trainer: Trainer) -> None:
    """Learn from what the buffer's `get` gives, and from nothing else."""
    policy = trainer.policy
    critic = trainer.learner
    memory = trainer.buffer
    is_simple = "masks" not in memory.columns and not policy.state_size
    require(
        isinstance(critic, OnPolicyLearner) and is_simple,
        "A buffer's own samples suit only the score gradient, without masks or a memory.",
    )
    assert isinstance(critic, OnPolicyLearner)
    got = each(lambda part: part.numpy(force=True)[None], tuple(next(buffer.get(None))))
    observations, actions, _, log_probs, advantages, returns = got
    shapes = each(
        lambda part: np.zeros((*returns.shape, *part.shape[1:]), part.dtype),
        each(lambda own: np.asarray(own)[None], policy.observation_space.sample()),
    )
    raw = each(lambda part: np.concatenate([part, part]), _raw(policy, observations, shapes))
    never = np.zeros(returns.shape, bool)
    memory.add(
        Rollout(raw, np.zeros((2, never.size, 0)), actions, log_probs, 0 * returns, never, never, None, None, []), 0
    )
    critic.given, critic.unit = (advantages, returns), critic.unit or 1.0


def _raw(policy: Policy, seen: Any, like: Any) -> Any:
    require(
        policy.network.observation_space == policy.observation_space,
        "Observations of this space cannot be edited in the buffer.",
    )
    seen = each(lambda part, own: part.reshape(own.shape), seen, like)
    return seen if policy.vec_normalize is None else policy.vec_normalize.unnormalize_obs(seen)


def _is_same(one: Any, other: Any) -> bool:
    return all(map(_is_same, one.values(), other.values())) if isinstance(one, dict) else np.array_equal(one, other)
