"""The loop of learning, and all that it remembers. Nothing from here down knows of callbacks, loggers or files."""

import copy
import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from torch import nn

from curvrl.agents.algorithms.base import Learner
from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.algorithms.on_policy import OnPolicyLearner
from curvrl.agents.buffers.hindsight import GoalRewardFunction
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.collect.collector import Collector, Watcher
from curvrl.agents.diagnosis import Diagnosis
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.limit import costs_of
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.scheduler import Scheduler
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import each
from curvrl.errors import TrainingError, require
from curvrl.providers.base import UnusableDirection

_MAX_FAILURES_IN_A_ROW = 5
_SLACK = 1.1  # for the noise of a mean over a few episodes
_SHORTEST_WAIT, _LONGEST_WAIT = 2048, 0.25  # in samples; and of a run


class Trainer:
    """Call `begin`, and then `collect`, `observe` and `update` in turn.

    Attributes:
        steps: the counts of samples before and after the present rollout; `end` is that at which this call ends.
        is_waiting: whether the actor has been handed over, and stands still until its critic is worth following.
        first_sizes: a trace of each weight as it was made, by which to tell that the user has changed it since.
    """

    def __init__(
        self,
        recipe: Recipe,
        task: rules.Task,
        policy: Policy,
        natural_step: NaturalStep,
        off_policy_class: type[OffPolicyLearner],
    ) -> None:
        self.recipe = recipe
        self.task = task
        self.natural_step = natural_step
        self.buffer = ReplayBuffer(recipe.replay_size if recipe.gradient == "pathwise" else 0)
        self._off_policy_class = off_policy_class
        self.learner = self._make_learner(policy)
        self.scheduler = Scheduler(first_log_std=policy.network.log_std_init)
        self.diagnosis = Diagnosis()
        self.collector: Collector | None = None
        self.steps = 0, 0
        self.end = 0
        self.updates = 0
        self.entropy = int(np.random.randint(2**31))
        self.is_waiting = False
        self.first_sizes = self._sizes()
        self._failures_in_a_row = 0
        self._statistics: Any = None  # under which an inherited actor began the present rollout

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if policy.network is self.policy.network:
            self.learner.policy = policy
            return
        state = self.learner.state_dict()
        self.learner = self._make_learner(policy)
        self.learner.load_state_dict(state)
        self.collector = None

    def schedule(self) -> Schedule:
        # The last rollout may pass the end, where SB3's schedules would go negative.
        remaining = max(1 - self.steps[1] / max(self.end, 1), 0)
        return self.scheduler.schedule(self.recipe, self.task, self.steps, remaining)

    def begin(self, steps: int, end: int, is_whole: bool, planned: int | None) -> None:
        """A call that goes from `steps` to `end`. It `is_whole` if the run has no other."""
        self.steps, self.end, samples = (steps, steps), end, self.recipe.n_envs * (self.recipe.n_steps or 0)
        if not self.updates and self._sizes() != self.first_sizes:
            self.take_over()
        self.scheduler.begin((steps, end), samples, is_whole, planned)

    def restart(self, env: Any, observations: Any, goal_reward: GoalRewardFunction | None) -> None:
        """The worlds have been reset."""
        self.collector = Collector(env, observations, self.policy)
        self.buffer.recent = []
        self.scheduler.horizon.forget()
        self.scheduler.limit.forget()
        if isinstance(self.learner, OffPolicyLearner):
            self.learner.goal_reward = goal_reward

    def collect(self, steps: int, watcher: Watcher | None) -> Rollout | None:
        assert self.collector is not None
        self.steps = self.steps[1], self.steps[1] + steps * self.collector.env.num_envs
        noted = (
            None if getattr(self.learner, "goal_reward", None) else () if self.recipe.cost_limit is None else ("cost",)
        )
        self._stop_training_mode()
        self._statistics = self.policy.statistics() if self.scheduler.is_inherited and self.policy.plain else None
        is_last = self.steps[1] >= self.scheduler.steps[1]
        return self.collector.collect(
            self.policy, self.schedule(), steps, noted, self._random("noise"), is_last, watcher
        )

    def remember(self, rollout: Rollout) -> None:
        recipe = self.recipe
        more = dict[str, Any]()
        if recipe.cost_limit is not None:
            more["costs"] = costs_of(rollout)
        if getattr(self.learner, "goal_reward", None):
            more["infos"] = rollout.infos
        self.buffer.add(rollout, (recipe.reused_rollouts or 0) * (recipe.gradient == "score"), **more)
        self.policy.observe(each(lambda part: part[1:].reshape(-1, *part.shape[2:]), rollout.observations))

    def observe(self, rollout: Rollout) -> dict[str, str]:
        """Take a rollout in, and give a sentence for each choice that it leads to."""
        policy = self.policy
        schedule = self.schedule()
        conversions = self._conversions()
        self.remember(rollout)
        # New statistics would change what an inherited actor does, which only a change of units calls for.
        if self._statistics and self._conversions() in (0, conversions):
            policy.restate(self._statistics)
        if (limit := self.recipe.cost_limit) is not None:
            costs = self.buffer.read("costs", self.buffer.recent[-1])
            self.scheduler.limit.watch(rollout, costs, limit, self.scheduler.earlier_steps + self.scheduler.steps[1])
        choices = self.scheduler.adapt(rollout, self.recipe, self.task, policy.parts, self.steps[0])
        self.scheduler.steer(policy.mean_log_std(), schedule)
        self.learner.observe(~rollout.dones, self.schedule())
        assert self.collector is not None
        self.diagnosis.examine(rollout, policy, self.collector.env)
        return choices

    def update(self) -> Outcome:
        schedule = self._prepare(self.schedule())
        try:
            outcome = self.learner.update(schedule, self._random("update"))
            self._failures_in_a_row = 0
        except UnusableDirection as failure:
            outcome = self._fail(failure)
        outcome.stats |= self.learner.stats
        return outcome

    def conclude(self, was_fresh: bool) -> None:
        """Say what a run that has come to its planned end has failed to do."""
        limit = self.recipe.cost_limit
        found = self.scheduler.limit
        if (
            limit is not None
            and found.episodes
            and (cost := float(np.mean(found.episodes[-max(len(found.episodes) // 4, 8) :]))) > _SLACK * limit
        ):
            warnings.warn(
                f"The cost limit of {limit:g} was not met: the last episodes cost {cost:.4g}. Train for longer.",
                stacklevel=6,
            )
        elif was_fresh and limit is None:
            self.diagnosis.conclude(self.recipe)

    def take_over(self) -> None:
        """The weights have come from elsewhere, perhaps from a task in other units."""
        changed = {name for name, size in self._sizes().items() if not math.isclose(size, self.first_sizes[name])}
        normaliser = self.policy.normaliser
        if normaliser and changed and not normaliser.count:  # they have learned from raw observations, as by cloning
            normaliser.load_state_dict(normaliser.pass_through())
        self.learner.inherit([weight for name, weight in self.policy.network.named_parameters() if name in changed])
        self.is_waiting |= bool(changed)
        self.scheduler.is_inherited |= bool(changed)
        self._statistics = None
        self.first_sizes = self._sizes()
        self.scheduler.noise_target = None
        self.buffer.recent = []
        self.doubt_units()

    def doubt_units(self, is_in_doubt: bool = True) -> None:
        self.learner.doubt_units(is_in_doubt)
        if self.policy.normaliser:
            self.policy.normaliser.moments.doubt(is_in_doubt)

    def state_dict(self) -> dict[str, Any]:
        network = self.policy.network
        normaliser = self.policy.normaliser
        state = {
            "policy": network.state_dict(),
            "critic_optimizer": network.optimizer.state_dict(),
            "learner": self.learner.state_dict(),
            "provider": self.natural_step.state_dict(),
            "observations": normaliser and normaliser.past(),
            "scheduler": dataclasses.asdict(self.scheduler),
            "updates": self.updates,
            "is_waiting": self.is_waiting,
            "first_sizes": self.first_sizes,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        network = self.policy.network
        normaliser = self.policy.normaliser
        shapes = [{name: own.shape for name, own in part.items()} for part in (network.state_dict(), state["policy"])]
        require(shapes[0] == shapes[1], "This state is of another network, or of other spaces.")
        network.load_state_dict(state["policy"])
        network.optimizer.load_state_dict(copy.deepcopy(state["critic_optimizer"]))
        self.learner.load_state_dict(state["learner"])
        self.natural_step.load_state_dict(state["provider"], network.device)
        if normaliser:
            normaliser.remember(state["observations"])
        self.scheduler = Scheduler.parse(copy.deepcopy(state["scheduler"]))
        self.updates = int(state["updates"])
        self.is_waiting, self.first_sizes = bool(state["is_waiting"]), self._sizes() | state["first_sizes"]
        self.collector = None
        self.buffer.recent = []

    def __getstate__(self) -> dict[str, Any]:
        """The collector is of one environment, which a copy does not share."""
        learner = copy.copy(self.learner)
        learner.policy = dataclasses.replace(self.policy)
        return vars(self) | {"collector": None, "learner": learner}

    def _make_learner(self, policy: Policy) -> Learner:
        if self.recipe.gradient == "score":
            return OnPolicyLearner(policy, self.buffer, self.natural_step)
        network: Any = policy.network
        return self._off_policy_class(
            policy,
            self.buffer,
            self.natural_step,
            encoder=nn.Identity(),  # a flat observation needs no more than its standardisation
            critic=network.critic,
            target_critic=network.critic_target,
            critic_optimizer=network.optimizer,
        )

    def _prepare(self, schedule: Schedule) -> Schedule:
        self.updates += 1
        self._stop_training_mode()
        for group in self.policy.network.optimizer.param_groups:
            group["lr"] = schedule.learning_rate
        if self.is_waiting:
            waited, longest = (end - self.scheduler.steps[0] for end in (self.steps[1], self.scheduler.steps[1]))
            has_settled = waited >= _SHORTEST_WAIT and self.learner.has_settled(schedule)
            self.is_waiting = not (has_settled or waited >= _LONGEST_WAIT * longest)
        return dataclasses.replace(schedule, is_waiting=self.is_waiting)

    def _stop_training_mode(self) -> None:
        """So that dropout and BatchNorm act in the update as they did in the rollout."""
        if self.policy.network.training or not self.policy.plain:
            self.policy.network.set_training_mode(False)

    def _fail(self, failure: UnusableDirection) -> Outcome:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise TrainingError(f"{self._failures_in_a_row} updates in a row failed: {failure}.") from failure
        warnings.warn(f"Update {self.updates} was skipped: {failure}.", RuntimeWarning, stacklevel=5)
        return Outcome(cuts=self.recipe.line_search_max_iter, refusal=str(failure))

    def _conversions(self) -> int:
        return own.moments.conversions if (own := self.policy.normaliser) else 0

    def _sizes(self) -> dict[str, float]:
        weights = self.policy.network.named_parameters()
        return {name: float(own.detach().double().square().sum()) for name, own in weights if own.ndim > 1}

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream that depends on the seed and the counters alone, so that resuming needs no more state."""
        return np.random.default_rng([self.entropy, self.updates, self.steps[0], *purpose.encode()])
