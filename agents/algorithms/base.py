"""What a critic is, and how it keeps the reward's unit from mattering."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import Runs, traced
from curvrl.agents.natural_step.objective import Objective
from curvrl.agents.policy.moments import Moments
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule

Fitting = AbstractContextManager[None]
_SETTLED = 0.05


class Estimate(NamedTuple):
    """Steps by worlds. `future` is the value of each step's outcome, discounted, and 0 after a termination."""

    rewards: np.ndarray
    values: np.ndarray
    future: np.ndarray
    advantages: np.ndarray


class RewardScale:
    """The spread of the discounted sums of rewards, and a bound that only a reward with no like can pass."""

    def __init__(self, clip: float) -> None:
        self.rewards, self.sums, self._running, self._clip = Moments(1), Moments(1), np.zeros(1), clip

    @property
    def size(self) -> float:
        """0 until there has been a reward."""
        spread, mean = math.sqrt(self.sums.var[0]), abs(float(self.sums.mean[0]))
        return spread if spread > 1e-5 * mean else mean

    def clipped(self, rewards: np.ndarray) -> np.ndarray:
        bound = self._clip * max(self.size, float(self.rewards.peak[0]))
        return rewards.clip(-bound, bound) if self.rewards.peak[0] else rewards

    def add(self, rewards: np.ndarray, goes_on: np.ndarray, gamma: float) -> None:
        self.rewards.add(rewards.reshape(-1, 1))
        sums = self.clipped(rewards).astype(float)
        sums[0] += self._running if self._running.shape == sums[0].shape else 0
        traced(sums[::-1], gamma * goes_on[-2::-1])
        self._running = gamma * goes_on[-1] * sums[-1]
        self.sums.add(sums.reshape(-1, 1))


class Critic(ABC):
    """Its networks give values in the reward's own units, and are fitted as if that unit were the returns' spread.

    Attributes:
        unit: the rewards that a network's output of 1 stands for until its next rollout; None while it means nothing.
        stats: what is logged of its last objective and fit.
    """

    reward_clip = 10.0

    def __init__(self) -> None:
        self.scale = RewardScale(self.reward_clip)
        self.unit: float | None = None
        self.stats: dict[str, float] = {}

    @abstractmethod
    def last_layers(self, policy: Policy) -> Sequence[nn.Linear]: ...

    @abstractmethod
    def objective(
        self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator
    ) -> Objective: ...

    @abstractmethod
    def fitting(self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator) -> Fitting:
        """The actor takes its step in this context, and by its end the critic has been fitted."""

    def can_start(self, buffer: ReplayBuffer) -> bool:
        return True

    def review(self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule) -> None:  # noqa: B027
        """Add the `stats` that are too costly for every update."""

    def has_settled(self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule) -> bool:
        """Whether its values are near the returns that they imply for the newest rollout."""
        estimate = self.estimate(policy, buffer, Runs.of(buffer, buffer.recent[-1]), schedule)
        return bool(np.square(estimate.advantages).mean() < _SETTLED * estimate.values.var())

    def observe(self, policy: Policy, buffer: ReplayBuffer, goes_on: np.ndarray, schedule: Schedule) -> None:
        """Take in the newest rollout's rewards."""
        before, was_doubted = self.scale.size, self.scale.sums.is_on_trial
        if schedule.recipe.normalize:
            self.scale.add(self._unclipped(policy, buffer, buffer.recent[-1], schedule), goes_on, schedule.gamma)
        size = self.scale.size if schedule.recipe.normalize else 1.0
        factor = size if self.unit is None else self.unit
        if was_doubted and before and self.scale.sums.has_new_unit:
            factor *= size / before
        if factor:
            self.rescale(policy, factor)
            self.unit = 1.0

    def rewards(self, policy: Policy, buffer: ReplayBuffer, rows: np.ndarray, schedule: Schedule) -> np.ndarray:
        return self.scale.clipped(self._unclipped(policy, buffer, rows, schedule))

    def estimate(
        self, policy: Policy, buffer: ReplayBuffer, runs: Runs, schedule: Schedule, cuts: Any = 1.0
    ) -> Estimate:
        """GAE, whose trace is multiplied by `cuts` as it passes each step."""
        linked, size = runs.goes_on, runs.rows.size
        rows = np.concatenate([runs.rows.ravel(), runs.after[~linked]])
        found = policy.values(buffer.read("observations", rows), buffer.read("states", rows))
        values = found[:size].reshape(linked.shape)
        future = np.roll(values, -1, 0)
        future[~linked] = found[size:]
        future *= np.float32(schedule.gamma) * ~buffer.read("terminated", runs.rows)
        rewards = self.rewards(policy, buffer, runs.rows, schedule)
        traces = (
            np.float32(schedule.gamma * schedule.gae_lambda)
            * linked
            * np.roll(np.broadcast_to(cuts, linked.shape), -1, 0)
        )
        return Estimate(rewards, values, future, traced(rewards + future - values, traces))

    def rescale(self, policy: Policy, factor: float) -> None:
        for layer in self.last_layers(policy) if factor != 1 else ():
            for own in layer.parameters():
                own.data *= factor

    @contextmanager
    def in_own_unit(self, policy: Policy) -> Iterator[float]:
        """Meanwhile the networks' outputs are multiples of the number that this gives."""
        size = self.scale.size or 1.0
        self.rescale(policy, 1 / size)
        try:
            yield size
        finally:
            self.rescale(policy, size)

    def state_dict(self) -> dict[str, Any]:
        return {"unit": self.unit, "rewards": self.scale.rewards.state_dict(), "sums": self.scale.sums.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unit, self.scale = state["unit"], RewardScale(self.reward_clip)
        self.scale.rewards.load_state_dict(state["rewards"])
        self.scale.sums.load_state_dict(state["sums"])

    @staticmethod
    def priced(policy: Policy, rewards: np.ndarray, costs: np.ndarray | None, schedule: Schedule) -> np.ndarray:
        rewards = rewards if costs is None else rewards - np.float32(schedule.multiplier) * costs
        return rewards if policy.outer is None else policy.outer.normalize_reward(rewards)

    def _unclipped(self, policy: Policy, buffer: ReplayBuffer, rows: np.ndarray, schedule: Schedule) -> np.ndarray:
        return self.priced(policy, buffer.read("rewards", rows), buffer.read("costs", rows), schedule)
