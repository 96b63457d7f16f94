"""The interface between the trainer and a learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from curvrl.agents.algorithms.replay_sampler import lagrangian_rewards
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import RowSequences, discounted_backward_sum
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule

_SETTLED_ERROR = 0.05  # the most squared error that a settled critic has, as a share of its values' variance


class Estimate(NamedTuple):
    """The result of generalised advantage estimation. Each array is `(steps, envs)`.

    Attributes:
        future: the discounted value of each step's next state, and 0 after a termination.
    """

    rewards: np.ndarray
    values: np.ndarray
    future: np.ndarray
    advantages: np.ndarray


class Learner(ABC):
    """Updates a policy's actor and critic from a buffer.

    Attributes:
        stats: the last update's metrics, by log tag.
    """

    def __init__(self, policy: Policy, buffer: ReplayBuffer, natural_step: NaturalStep) -> None:
        self.policy = policy
        self.buffer = buffer
        self.natural_step = natural_step
        self.stats: dict[str, float] = {}

    @abstractmethod
    def update(self, schedule: Schedule, rng: np.random.Generator) -> Outcome:
        """Learn from the buffer, and give the outcome of the actor's last step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The learner's state, other than the policy's weights and the optimizers' states."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def observe(self, continues: np.ndarray, schedule: Schedule) -> None:  # noqa: B027
        """Called after a rollout is added to the buffer. `continues`, `(steps, envs)`, is False as an episode ends."""

    def inherit(self, changed: Sequence[Tensor]) -> None:  # noqa: B027
        """Called when the `changed` weights have come from elsewhere, such as another agent or behaviour cloning."""

    def forget_reward_scale(self) -> None:  # noqa: B027
        """Called before the first rollout of a new environment, whose rewards may be of another size."""

    def multiply_reward_unit(self, factor: float) -> None:  # noqa: B027
        """Called when rewards become `factor` times as large, since a VecNormalize no longer divides them."""

    def rewards(self, rows: np.ndarray, schedule: Schedule) -> np.ndarray:
        """The rewards of these buffer rows, as the critic learns from them."""
        rewards = self.buffer.read("rewards", rows)
        return lagrangian_rewards(self.policy, rewards, self.buffer.read("costs", rows), schedule)

    def estimate(self, runs: RowSequences, schedule: Schedule, trace_cuts: Any = 1.0) -> Estimate:
        """Generalised advantage estimation, whose trace is multiplied by `trace_cuts` as it passes each step."""
        continues = runs.goes_on
        rows = np.concatenate([runs.rows.ravel(), runs.after[~continues]])
        all_values = self.policy.values(self.buffer.read("observations", rows), self.buffer.read("states", rows))
        values = all_values[: runs.rows.size].reshape(continues.shape)
        future = np.roll(values, -1, 0)
        future[~continues] = all_values[runs.rows.size :]
        future *= np.float32(schedule.gamma) * ~self.buffer.read("terminated", runs.rows)
        rewards = self.rewards(runs.rows, schedule)
        next_cuts = np.roll(np.broadcast_to(trace_cuts, continues.shape), -1, 0)
        traces = np.float32(schedule.gamma * schedule.gae_lambda) * continues * next_cuts
        return Estimate(rewards, values, future, discounted_backward_sum(rewards + future - values, traces))

    def has_settled(self, schedule: Schedule) -> bool:
        """Whether the critic's values are near the returns that they imply for the newest rollout."""
        estimate = self.estimate(RowSequences.of(self.buffer, self.buffer.recent[-1]), schedule)
        return bool(np.square(estimate.advantages).mean() < _SETTLED_ERROR * estimate.values.var())
