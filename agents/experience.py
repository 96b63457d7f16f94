"""Raw rollouts, time first, and what they are worth by the present statistics, policy and critic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from curvrl.agents.networks import evaluate, select
from curvrl.agents.normaliser import RewardScale, follow_returns
from curvrl.agents.policy import Policy
from curvrl.envs.pool.shard import Rollout
from curvrl.envs.worlds.batches import each
from curvrl.errors import require

_Batch = tuple[PyTorchObs, Tensor, Tensor | None]  # observations, actions and masks
_MAX_WEIGHT = 2.0  # bounds the variance that a few unlikely actions can add


class Samples(NamedTuple):
    """A row for each sample."""

    observations: PyTorchObs
    actions: Tensor
    masks: Tensor | None
    advantages: Tensor
    returns: Tensor
    weights: Tensor  # the present policy's probability of each action over that of the policy that took it

    def rows(self, rows: Tensor | slice) -> "Samples":
        return Samples(*(None if column is None else select(column, rows) for column in self))  # type: ignore[arg-type]

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        columns = zip(*parts, strict=True)
        return Samples(*(None if own[0] is None else each(lambda *all: torch.cat(all), *own) for own in columns))  # type: ignore[arg-type]


class Estimate(NamedTuple):
    """Arrays of steps by worlds. `values` has one more step, and `rewards` hold the time limits' bootstraps."""

    values: np.ndarray
    rewards: np.ndarray
    advantages: np.ndarray
    weights: np.ndarray


def advantages_of(
    rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray, weights: np.ndarray, gae_lambda: float
) -> np.ndarray:
    """GAE, with V-trace's cut wherever an action has become less likely."""
    advantages = rewards + discounts * values[1:] - values[:-1]
    traces = gae_lambda * discounts[:-1] * np.minimum(weights[1:], 1)
    for step in reversed(range(len(traces))):
        advantages[step] += traces[step] * advantages[step + 1]
    return advantages


class Experience:
    """The newest rollout and those to be reused. The newest also goes through SB3's buffer, for callbacks to edit."""

    buffer: RolloutBuffer  # whose gamma and gae_lambda count

    def __init__(self, reward_scale: RewardScale | None) -> None:
        self.reward_scale = reward_scale
        self.forget()

    def forget(self) -> None:
        self.kept: list[tuple[Rollout, np.ndarray]] = []  # each with the log-probabilities that its actions had
        if self.reward_scale:
            self.reward_scale.returns = np.zeros(1)

    @torch.no_grad()
    def add(self, rollout: Rollout, log_probs: np.ndarray | None, policy: Policy, reused: int, is_whole: bool) -> None:
        """All statistics stood still during a rollout that `is_whole`. `log_probs` are by default the policy's."""
        outer = policy.outer if is_whole else None
        if log_probs is None:
            log_probs = _table(evaluate(policy, *_batch(rollout, policy))[1], rollout)
        self.kept = [*(self.kept[-reused:] if reused else ()), (rollout, log_probs)]
        arrivals = each(lambda part: part[1:], rollout.observations)
        if normaliser := policy.normaliser:
            normaliser.update(arrivals, 255 if policy.network.normalize_images else 1)
        if self.reward_scale:
            follow_returns(self.reward_scale, rollout.rewards, rollout.dones)
        if outer is not None:
            outer.old_obs, outer.old_reward = arrivals[-1], rollout.rewards[-1]
            if outer.training:
                follow_returns(outer, rollout.rewards, rollout.dones)
            if outer.training and outer.norm_obs:
                outer.obs_rms.update(np.concatenate(arrivals, dtype=float))

    def fill(self, policy: Policy, episode_starts: np.ndarray) -> None:
        """Put the newest rollout in the buffer, as SB3's loop would."""
        buffer, (rollout, log_probs) = self.buffer, self.kept[-1]
        self.newest = estimate = self._estimate(rollout, log_probs, policy)
        if not buffer.full:
            seen = policy.seen(each(lambda part: part[:-1], rollout.observations))
            each(lambda stored, part: np.copyto(stored, part.reshape(stored.shape)), buffer.observations, seen)
            buffer.actions[:], buffer.log_probs[:] = rollout.actions.reshape(buffer.actions.shape), log_probs
            buffer.episode_starts[0], buffer.episode_starts[1:] = episode_starts, rollout.dones[:-1]
            buffer.pos, buffer.full = buffer.buffer_size, True
        buffer.rewards[:], buffer.values[:] = estimate.rewards, estimate.values[:-1]
        if is_plain(buffer):
            buffer.advantages[:], buffer.returns[:] = estimate.advantages, estimate.advantages + buffer.values
        else:
            buffer.compute_returns_and_advantage(torch.as_tensor(estimate.values[-1]), rollout.dones[-1])

    def samples(self, policy: Policy) -> list[Samples]:
        """The newest rollout's first."""
        buffer = self.buffer
        if not self.kept or type(buffer).get not in (RolloutBuffer.get, DictRolloutBuffer.get):  # a subclass's work
            plain = all(rollout.masks is None and not np.any(rollout.idle) for rollout, _ in self.kept)
            require(plain, "A rollout buffer with its own get() takes neither action masks nor a VectorEnv's resets.")
            got = next(buffer.get(None))
            ones = torch.ones_like(got.returns)
            return [Samples(got.observations, got.actions, None, got.advantages, got.returns, ones)]

        def stored(column: np.ndarray) -> np.ndarray:
            """Time first, which it no longer is once a callback has called `get`."""
            return (
                column.reshape(buffer.n_envs, -1, *column.shape[1:]).swapaxes(0, 1)
                if buffer.generator_ready
                else column
            )

        rollout, advantages = self.kept[-1][0], stored(buffer.advantages).reshape(buffer.rewards.shape)
        rows = each(
            lambda part, raw: stored(part).reshape(-1, *raw.shape[2:]), buffer.observations, rollout.observations
        )
        batch = policy.inputs(rows), *_choices(rollout._replace(actions=stored(buffer.actions)), policy)
        parts = [_samples(batch, rollout, advantages, stored(buffer.returns), self.newest.weights)]
        if np.array_equal(advantages, self.newest.advantages):  # or else the earlier ones would lack the user's edit
            for rollout, log_probs in self.kept[:-1]:
                own = self._estimate(rollout, log_probs, policy)
                columns = own.advantages, own.advantages + own.values[:-1], own.weights
                parts.append(_samples(_batch(rollout, policy), rollout, *columns))
        return parts

    @torch.no_grad()
    def _estimate(self, rollout: Rollout, log_probs: np.ndarray, policy: Policy) -> Estimate:
        buffer = self.buffer
        values, present = (_table(column, rollout) for column in evaluate(policy, *_batch(rollout, policy)))
        weights = np.exp(np.minimum(present - log_probs, np.log(_MAX_WEIGHT)), dtype=np.float32)
        scale = policy.outer or self.reward_scale
        rewards = np.array(scale.normalize_reward(rollout.rewards) if scale else rollout.rewards, np.float32)

        cuts, last = time_limits(rollout)
        future = policy.network.predict_values(policy.inputs(policy.seen(last))).numpy(force=True).ravel()
        rewards[cuts] += buffer.gamma * future[buffer.n_envs :]
        values = np.vstack([values, future[: buffer.n_envs]])
        discounts = np.float32(buffer.gamma) * ~rollout.dones
        # The newest lags by one update at most, and cutting its traces would slow the critic's learning.
        cut = np.ones_like(weights) if rollout is self.kept[-1][0] else weights
        return Estimate(values, rewards, advantages_of(rewards, values, discounts, cut, buffer.gae_lambda), weights)


def is_plain(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


def time_limits(rollout: Rollout) -> tuple[tuple[list[int], list[int]], Any]:
    """The steps and worlds where a time limit struck; and each world's last observation, followed by theirs."""
    cuts = [
        (step, world, info["terminal_observation"])
        for step, world, info in rollout.endings
        if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None
    ]

    def joined(part: np.ndarray, *finals: Any) -> np.ndarray:
        return np.concatenate([part[-1], np.array(finals, part.dtype).reshape(-1, *part.shape[2:])])

    places = [step for step, _, _ in cuts], [world for _, world, _ in cuts]
    return places, each(joined, rollout.observations, *(final for _, _, final in cuts))


def _batch(rollout: Rollout, policy: Policy) -> _Batch:
    seen = policy.seen(each(lambda part: np.concatenate(part[:-1]), rollout.observations))
    return policy.inputs(seen), *_choices(rollout, policy)


def _choices(rollout: Rollout, policy: Policy) -> tuple[Tensor, Tensor | None]:
    count = rollout.rewards.size
    actions = torch.tensor(rollout.actions.reshape(count, -1), dtype=torch.float32, device=policy.network.device)
    return actions, None if rollout.masks is None else policy.masks(rollout.masks, count)


def _samples(batch: _Batch, rollout: Rollout, *columns: np.ndarray) -> Samples:
    samples = Samples(*batch, *(batch[1].new_tensor(column.ravel()) for column in columns))
    idle = rollout.idle
    return samples.rows(torch.as_tensor(~idle.ravel())) if idle is not None and idle.any() else samples


def _table(column: Tensor, rollout: Rollout) -> np.ndarray:
    return column.numpy(force=True).reshape(rollout.rewards.shape)
