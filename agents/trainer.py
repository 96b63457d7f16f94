"""The loop of learning, and all that it remembers. Nothing from here down knows of callbacks, loggers or files."""

import copy
import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from curvrl.agents.algorithms.base import Critic
from curvrl.agents.algorithms.off_policy import QCritic
from curvrl.agents.algorithms.on_policy import ValueCritic
from curvrl.agents.buffers.hindsight import Judge
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.collect.collector import Collector, Watcher
from curvrl.agents.diagnosis import Diagnosis
from curvrl.agents.natural_step.objective import Objective
from curvrl.agents.natural_step.solver import Solver
from curvrl.agents.natural_step.steps import FullStep, Outcome
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.limit import costs_of
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.scheduler import Scheduler
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import each
from curvrl.errors import TrainingError, require
from curvrl.providers import Provider
from curvrl.providers.base import UnusableDirection

_MAX_FAILURES_IN_A_ROW = 5
_SLACK = 1.1  # for the noise of a mean over a few episodes
_SHORTEST_WAIT, _LONGEST_WAIT = 2048, 0.25  # in samples; and of a run
_FITS_WHILE_WAITING = 8  # each carries values back only as far as a trace reaches
_SAMPLES_BETWEEN_REVIEWS = 4096


class Trainer:
    """Call `begin`, and then `collect`, `observe` and `update` in turn.

    Attributes:
        steps: the counts of samples before and after the present rollout; `end` is that at which this call ends.
        is_waiting: whether the actor has been handed over, and stands still until its critic is worth following.
        first_sizes: a trace of each weight as it was made, by which to tell that the user has changed it since.
    """

    def __init__(self, recipe: Recipe, task: rules.Task, policy: Policy, provider: Provider, step_rule: type[FullStep]):
        self.recipe = recipe
        self.task = task
        self.policy = policy
        self.solver = Solver(provider)
        self._step_rule = step_rule
        self.critic: Critic = QCritic() if recipe.gradient == "pathwise" else ValueCritic()
        self.buffer = ReplayBuffer(recipe.replay_size if recipe.gradient == "pathwise" else 0)
        self.scheduler, self.diagnosis = Scheduler(first_log_std=policy.network.log_std_init), Diagnosis()
        self.collector: Collector | None = None
        self.steps, self.end, self.updates, self.entropy = (0, 0), 0, 0, int(np.random.randint(2**31))
        self.is_waiting, self.first_sizes, self._failures_in_a_row = False, self._sizes(), 0
        self._statistics: Any = None  # under which an inherited actor began the present rollout

    def schedule(self) -> Schedule:
        # The last rollout may pass the end, where SB3's schedules would go negative.
        schedule = self.scheduler.schedule(
            self.recipe, self.task, self.steps, max(1 - self.steps[1] / max(self.end, 1), 0)
        )
        return dataclasses.replace(schedule, explorers=0.0) if self.is_waiting else schedule

    def begin(self, steps: int, end: int, is_whole: bool, planned: int | None) -> None:
        """A call that goes from `steps` to `end`. It `is_whole` if the run has no other."""
        self.steps, self.end, samples = (steps, steps), end, self.recipe.n_envs * (self.recipe.n_steps or 0)
        if not self.updates and self._sizes() != self.first_sizes:
            self.take_over()
        self.scheduler.begin((steps, end), samples, is_whole, planned)

    def restart(self, env: Any, observations: Any, judge: Judge | None) -> None:
        """The worlds have been reset."""
        self.collector, self.buffer.recent = Collector(env, observations, self.policy), []
        self.scheduler.horizon.forget()
        self.scheduler.limit.forget()
        if isinstance(self.critic, QCritic):
            self.critic.judge = judge

    def collect(self, steps: int, watcher: Watcher | None) -> Rollout | None:
        assert self.collector is not None
        self.steps = self.steps[1], self.steps[1] + steps * self.collector.env.num_envs
        noted = None if getattr(self.critic, "judge", None) else () if self.recipe.cost_limit is None else ("cost",)
        self._stop_training_mode()
        self._statistics = self.policy.statistics() if self.scheduler.is_inherited and self.policy.plain else None
        is_last = self.steps[1] >= self.scheduler.steps[1]
        return self.collector.collect(
            self.policy, self.schedule(), steps, noted, self._random("noise"), is_last, watcher
        )

    def remember(self, rollout: Rollout) -> None:
        recipe, more = self.recipe, dict[str, Any]()
        if recipe.cost_limit is not None:
            more["costs"] = costs_of(rollout)
        if getattr(self.critic, "judge", None):
            more["infos"] = rollout.infos
        self.buffer.add(rollout, (recipe.reused_rollouts or 0) * (recipe.gradient == "score"), **more)
        self.policy.observe(each(lambda part: part[1:].reshape(-1, *part.shape[2:]), rollout.observations))

    def observe(self, rollout: Rollout) -> dict[str, str]:
        """Take a rollout in, and give a sentence for each choice that it leads to."""
        policy, schedule = self.policy, self.schedule()
        conversions = self._conversions()
        self.remember(rollout)
        # New statistics would change what an inherited actor does, which only a change of units calls for.
        if self._statistics and self._conversions() in (0, conversions):
            policy.restate(self._statistics)
        if (limit := self.recipe.cost_limit) is not None:
            costs = self.buffer.read("costs", self.buffer.recent[-1])
            self.scheduler.limit.watch(rollout, costs, limit, self.scheduler.earlier_steps + self.scheduler.steps[1])
        choices = self.scheduler.adapt(rollout, schedule, self.task, policy.parts, self.steps[0])
        self.scheduler.steer(policy.mean_log_std(), schedule)
        self.critic.observe(policy, self.buffer, ~rollout.dones, self.schedule())
        assert self.collector is not None
        self.diagnosis.examine(rollout, policy, self.collector.env)
        return choices

    def update(self) -> Outcome:
        policy, buffer, critic, random = self.policy, self.buffer, self.critic, self._random("update")
        schedule, outcome = self._prepare(self.schedule()), Outcome()
        for left in reversed(range(schedule.rounds if critic.can_start(buffer) else 0)):
            objective = critic.objective(policy, buffer, schedule, random)
            try:
                with critic.fitting(policy, buffer, schedule, random):  # also after a refused step
                    outcome = Outcome() if self.is_waiting else self._step(objective, schedule, is_logged=not left)
            except UnusableDirection as failure:
                return self._fail(failure)  # with the actor as it was
        if critic.can_start(buffer) and len({own // _SAMPLES_BETWEEN_REVIEWS for own in self.steps}) > 1:
            critic.review(policy, buffer, schedule)
        outcome.stats |= critic.stats
        return outcome

    def conclude(self, was_fresh: bool) -> None:
        """Say what a run that has come to its planned end has failed to do."""
        limit, found = self.recipe.cost_limit, self.scheduler.limit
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
        normaliser, last = self.policy.normaliser, {id(own.weight) for own in self.critic.last_layers(self.policy)}
        if normaliser and changed and not normaliser.count:  # they have learned from raw observations, as by cloning
            normaliser.load_state_dict(normaliser.pass_through())
        if any(name in changed and id(own) in last for name, own in self.policy.network.named_parameters()):
            self.critic.unit = self.critic.unit or 1.0
        self.is_waiting |= bool(changed)
        self.scheduler.is_inherited |= bool(changed)
        self._statistics = None
        self.first_sizes, self.scheduler.noise_target, self.buffer.recent = self._sizes(), None, []
        self.doubt_units()

    def doubt_units(self, is_in_doubt: bool = True) -> None:
        normaliser, scale = self.policy.normaliser, self.critic.scale
        for moments in (scale.rewards, scale.sums, *([normaliser.moments] if normaliser else [])):
            moments.doubt(is_in_doubt)

    def state_dict(self) -> dict[str, Any]:
        network, normaliser = self.policy.network, self.policy.normaliser
        state = {
            "policy": network.state_dict(),
            "critic_optimizer": network.optimizer.state_dict(),
            "critic": self.critic.state_dict(),
            "provider": self.solver.state_dict(),
            "observations": normaliser and normaliser.past(),
            "course": dataclasses.asdict(self.scheduler),
            "updates": self.updates,
            "is_waiting": self.is_waiting,
            "first_sizes": self.first_sizes,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        network, normaliser = self.policy.network, self.policy.normaliser
        shapes = [{name: own.shape for name, own in part.items()} for part in (network.state_dict(), state["policy"])]
        require(shapes[0] == shapes[1], "This state is of another network, or of other spaces.")
        network.load_state_dict(state["policy"])
        network.optimizer.load_state_dict(copy.deepcopy(state["critic_optimizer"]))
        self.critic.load_state_dict(state["critic"])
        self.solver.load_state_dict(state["provider"], network.device)
        if normaliser:
            normaliser.remember(state["observations"])
        self.scheduler, self.updates = Scheduler.parse(copy.deepcopy(state["course"])), int(state["updates"])
        self.is_waiting, self.first_sizes = bool(state["is_waiting"]), self._sizes() | state["first_sizes"]
        self.collector, self.buffer.recent = None, []

    def __getstate__(self) -> dict[str, Any]:
        """The collector is of one environment, which a copy does not share."""
        return vars(self) | {"collector": None, "policy": dataclasses.replace(self.policy)}

    def _prepare(self, schedule: Schedule) -> Schedule:
        self.updates += 1
        self._stop_training_mode()
        for group in self.policy.network.optimizer.param_groups:
            group["lr"] = schedule.learning_rate
        if self.is_waiting:
            waited, longest = (end - self.scheduler.steps[0] for end in (self.steps[1], self.scheduler.steps[1]))
            has_settled = waited >= _SHORTEST_WAIT and self.critic.has_settled(self.policy, self.buffer, schedule)
            self.is_waiting = not (has_settled or waited >= _LONGEST_WAIT * longest)
        fits = _FITS_WHILE_WAITING if self.is_waiting and self.recipe.gradient == "score" else 1
        return dataclasses.replace(schedule, is_waiting=self.is_waiting, rounds=fits * schedule.rounds)

    def _stop_training_mode(self) -> None:
        """So that dropout and BatchNorm act in the update as they did in the rollout."""
        if self.policy.network.training or not self.policy.plain:
            self.policy.network.set_training_mode(False)

    def _step(self, objective: Objective, schedule: Schedule, is_logged: bool) -> Outcome:
        direction = self.solver.direction(objective)
        outcome = self._step_rule(schedule.kl_bound, schedule.recipe).take(direction, objective)
        if is_logged:
            outcome.stats["train/entropy"] = float(self.policy.head.entropy(objective.actor.outputs).mean())
            outcome.stats |= {f"provider/{key}": float(value) for key, value in direction.stats.items()}
        self._failures_in_a_row = 0
        self.scheduler.has_set_off |= schedule.kl_bound > 0
        return outcome

    def _fail(self, failure: UnusableDirection) -> Outcome:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise TrainingError(f"{self._failures_in_a_row} updates in a row failed: {failure}.") from failure
        warnings.warn(f"Update {self.updates} was skipped: {failure}.", RuntimeWarning, stacklevel=5)
        return Outcome(cuts=self.recipe.line_search_max_iter, refusal=str(failure), stats=dict(self.critic.stats))

    def _conversions(self) -> int:
        return own.moments.conversions if (own := self.policy.normaliser) else 0

    def _sizes(self) -> dict[str, float]:
        weights = self.policy.network.named_parameters()
        return {name: float(own.detach().double().square().sum()) for name, own in weights if own.ndim > 1}

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream that depends on the seed and the counters alone, so that resuming needs no more state."""
        return np.random.default_rng([self.entropy, self.updates, self.steps[0], *purpose.encode()])
