"""The training loop and its state. Neither it nor the modules that it uses know of callbacks, loggers or files."""

import copy
import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from curvrl.agents.algorithms.base import Learner
from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.algorithms.on_policy import OnPolicyLearner
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.collect.collector import Collector, Watcher
from curvrl.agents.diagnosis import Diagnosis, time_limit_of
from curvrl.agents.extensions.cost_limit import CostLimit
from curvrl.agents.goals.relabeller import Relabeller
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.scheduler import Scheduler
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.self_play.collector import SelfPlayCollector
from curvrl.agents.self_play.opponents import League
from curvrl.envs.multiagent.roster import copy_count, roster_of
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import TrainingError, require
from curvrl.providers.base import UnusableDirection

_MAX_FAILURES_IN_A_ROW = 5
_MIN_WAIT_SAMPLES = 2048  # the shortest time for which an inherited actor waits for its critic
_MAX_WAIT_SHARE = 0.25  # the longest, as a share of the run, even if that is shorter


class Trainer:
    """Runs the training loop. Call `begin`, and then `collect`, `observe` and `update` in turn.

    Attributes:
        steps: the sample counts before and after the current rollout.
        end: the sample count at which the current `learn` call ends.
        is_waiting: whether an inherited actor is frozen until its critic is accurate enough to follow.
        has_new_env: whether the next rollout is of another environment than the weights were trained in.
        first_sizes: each weight matrix's initial squared norm, which shows whether the user has changed it since.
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
        self.buffer = ReplayBuffer(
            recipe.replay_size if recipe.gradient == "pathwise" else 0, policy.parts.mask_columns
        )
        self._off_policy_class = off_policy_class
        self.learner = self._make_learner(policy)
        self.scheduler = Scheduler(first_log_std=policy.network.log_std_init)
        self.cost_limit = CostLimit(self.scheduler, natural_step)
        self.league = League()
        self.diagnosis = Diagnosis()
        self.collector: Collector | None = None
        self.steps = 0, 0
        self.end = 0
        self.updates = 0
        self.seed = int(np.random.randint(2**31))
        self.is_waiting = False
        self.has_new_env = False
        self.first_sizes = self._weight_norms()
        self._failures_in_a_row = 0
        self._rollout_statistics: Any = None  # an inherited actor's observation statistics at the rollout's start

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
        self.cost_limit.cancel_calibration()
        self.collector = None

    @property
    def has_other_weights(self) -> bool:
        """Whether the user has replaced the initial weights, before any update."""
        return not self.updates and self._weight_norms() != self.first_sizes

    @property
    def freezes_statistics(self) -> bool:
        """True during a calibration: new observation statistics would change the policy that it is measuring."""
        return self.cost_limit.calibration is not None

    def schedule(self) -> Schedule:
        """The current values of the scheduled hyperparameters."""
        # The last rollout may pass the end, where SB3's schedules would go negative.
        remaining = max(1 - self.steps[1] / max(self.end, 1), 0)
        return self.cost_limit.adjust(self.scheduler.schedule(self.recipe, self.task, self.steps, remaining))

    def begin(self, steps: int, end: int, is_whole: bool, planned: int | None) -> None:
        """Start a `learn` call that goes from `steps` to `end`. It `is_whole` if it is the run's only call."""
        self.steps = steps, steps
        self.end = end
        samples = self.recipe.n_envs * (self.recipe.n_steps or 0)
        if self.has_other_weights:
            self.adopt_weights()
        self.scheduler.begin((steps, end), samples, is_whole, planned)
        self.cost_limit.begin(steps, end)

    def restart(self, env: Any, observations: Any, relabeller: Relabeller | None) -> None:
        """Start collecting from environments that have just been reset, and relabel their goals with `relabeller`."""
        self.start_episodes(env, observations)
        if isinstance(self.learner, OffPolicyLearner):
            self.learner.relabeller = relabeller

    def start_episodes(self, env: Any, observations: Any) -> None:
        """Drop the episodes in progress, and go on from the `observations` of a reset."""
        time_limit = time_limit_of(env)
        roster = roster_of(env)
        require(roster is None or self.recipe.cost_limit is None, "A cost_limit needs an environment of one agent.")
        if roster and roster.takes_turns:
            self.collector = SelfPlayCollector(env, observations, self.policy, time_limit, self.league)
        else:
            self.collector = Collector(env, observations, self.policy, time_limit)
        self.buffer.recent = []
        self.scheduler.horizon.forget()
        self.scheduler.limit.forget(time_limit)

    def rollout_length(self, n_steps: int) -> int:
        """The steps of each environment in the next rollout. With `episodes_per_update`, the fewest it may have."""
        if self.cost_limit.probe_steps:
            return self.cost_limit.probe_steps
        # An on-policy gradient from a few steps would be mostly noise.
        return 1 if self.recipe.episodes_per_update and self.recipe.gradient == "pathwise" else n_steps

    def collect(self, steps: int, watcher: Watcher | None) -> Rollout | None:
        """Collect `steps` steps from each environment, or with `episodes_per_update` at least that many.

        Returns None if the watcher stops the rollout.
        """
        collector = self.collector
        assert collector is not None
        start = self.steps[1]
        n_copies = copy_count(collector.env)
        self.steps = start, start + steps * n_copies
        self._stop_training_mode()
        is_inherited_mlp = self.scheduler.is_inherited and self.policy.plain
        self._rollout_statistics = self.policy.statistics() if is_inherited_mlp else None
        request = self.policy, self.schedule(), steps, self._info_keys(), self._rng_for("noise")
        if self.recipe.episodes_per_update:
            rollout = collector.collect_episodes(*request, steps_left=self.end - start, watcher=watcher)
        else:
            rollout = collector.collect(*request, is_last=self.steps[1] >= self.scheduler.steps[1], watcher=watcher)
        if rollout:
            self.steps = start, start + len(rollout.dones) * n_copies
        return rollout

    def store(self, rollout: Rollout) -> None:
        """Add a rollout to the buffer and to the observation statistics."""
        recipe = self.recipe
        extra_columns = self.cost_limit.columns(rollout, recipe, self._is_deterministic)
        if self._relabeller and (infos := self._relabeller.infos_to_store(rollout)) is not None:
            extra_columns["infos"] = infos
        reused_rollouts = (recipe.reused_rollouts or 0) if recipe.gradient == "score" else 0
        self.buffer.add(rollout, reused_rollouts, **extra_columns)
        if self.freezes_statistics:
            return
        observations = map_arrays(lambda part: part[1:].reshape(-1, *part.shape[2:]), rollout.observations)
        self.policy.observe(self._relabeller.as_replayed(observations) if self._relabeller else observations)

    def observe(self, rollout: Rollout) -> dict[str, str]:
        """Store a rollout and adapt the schedule to it. Returns a sentence for each decision that it leads to."""
        policy = self.policy
        schedule = self.schedule()
        if self.has_new_env:
            self._meet_new_env()
        self.store(rollout)
        if self._rollout_statistics:  # new statistics would change an inherited actor's actions
            policy.compensate_statistics(self._rollout_statistics)
        if self.recipe.cost_limit is not None:
            costs = self.buffer.read("costs", self.buffer.recent[-1])
            self.cost_limit.observe(rollout, costs, self._is_deterministic, self.recipe.cost_limit, self.steps[1])
        decisions = self.scheduler.adapt(rollout, self.recipe, self.task, policy.parts, self.steps[0])
        self.scheduler.steer(policy.mean_log_std(), schedule)
        self.learner.observe(~rollout.dones, self.schedule())
        assert self.collector is not None
        self.diagnosis.examine(rollout, policy, self.collector.env)
        return decisions

    def update(self) -> Outcome:
        """Run one update of the learner. It is skipped, with a warning, if the provider fails."""
        if self.cost_limit.probe_steps:  # the rollout only measured the cost
            return Outcome()
        self.updates += 1
        schedule = self.schedule()
        self._stop_training_mode()
        self._end_wait_if_settled(schedule)
        outcome = self.update_with(dataclasses.replace(schedule, is_waiting=self.is_waiting), self._rng_for("update"))
        self.cost_limit.after_update(self.policy.network, self.recipe, self.steps)
        return outcome

    def update_with(self, schedule: Schedule, rng: np.random.Generator) -> Outcome:
        """As `update`, but under any schedule, and without counting toward the run."""
        self._stop_training_mode()
        for group in self.policy.network.optimizer.param_groups:
            group["lr"] = schedule.learning_rate
        try:
            outcome = self.learner.update(schedule, rng)
            self._failures_in_a_row = 0
        except UnusableDirection as failure:
            outcome = self._skip_update(failure)
        outcome.stats |= self.learner.stats | self.league.stats
        return outcome

    def conclude(self, was_fresh: bool) -> None:
        """At the end of the schedules, warn if the run has missed its cost limit or has not learned."""
        if self.recipe.cost_limit is not None:
            self.cost_limit.warn_if_missed(self.recipe.cost_limit)
        elif was_fresh and self.scheduler.shares[1] == 1:
            self.diagnosis.conclude(self.recipe, self.task)

    def adopt_weights(self) -> None:
        """Prepare to train weights that came from elsewhere, perhaps from another task."""
        norms = self._weight_norms()
        names = [name for name, norm in norms.items() if not math.isclose(norm, self.first_sizes[name])]
        changed = [self.policy.network.get_parameter(name) for name in names]
        has_other_actor = self.policy.may_move_actor(changed)
        normaliser = self.policy.normaliser
        if normaliser and has_other_actor and not normaliser.count:  # it was trained on raw observations
            normaliser.load_state_dict(normaliser.pass_through())
        self.learner.inherit(changed)
        self.is_waiting |= has_other_actor
        self.scheduler.is_inherited |= has_other_actor
        self._rollout_statistics = None
        self.first_sizes = self._weight_norms()
        self.scheduler.noise_target = None
        self.cost_limit.cancel_calibration()
        self.buffer.recent = []
        self.has_new_env = True

    def state_dict(self) -> dict[str, Any]:
        network = self.policy.network
        normaliser = self.policy.normaliser
        state = {
            "policy": network.state_dict(),
            "critic_optimizer": network.optimizer.state_dict(),
            "learner": self.learner.state_dict(),
            "provider": self.natural_step.state_dict(),
            "observations": normaliser and normaliser.moments_state(),
            "scheduler": dataclasses.asdict(self.scheduler),
            "calibration": self.cost_limit.state_dict(),
            "league": self.league.state_dict(),
            "updates": self.updates,
            "is_waiting": self.is_waiting,
            "first_sizes": self.first_sizes,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        network = self.policy.network
        normaliser = self.policy.normaliser
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        saved_shapes = {name: tensor.shape for name, tensor in state["policy"].items()}
        require(shapes == saved_shapes, "This state is of another network, or of other spaces.")
        network.load_state_dict(state["policy"])
        network.optimizer.load_state_dict(copy.deepcopy(state["critic_optimizer"]))
        self.learner.load_state_dict(state["learner"])
        self.natural_step.load_state_dict(state["provider"], network.device)
        if normaliser:
            normaliser.load_moments(state["observations"])
        self.scheduler = Scheduler.parse(copy.deepcopy(state["scheduler"]))
        self.cost_limit = CostLimit(self.scheduler, self.natural_step)
        self.cost_limit.load_state_dict(state.get("calibration"), network)
        self.league = League()
        if state.get("league"):
            self.league.load_state_dict(state["league"])
        self.updates = int(state["updates"])
        self.is_waiting = bool(state["is_waiting"])
        self.first_sizes = self._weight_norms() | state["first_sizes"]
        self.collector = None
        self.buffer.recent = []

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the collector: it belongs to one environment, which a copy does not share."""
        learner = copy.copy(self.learner)
        learner.policy = dataclasses.replace(self.policy)
        return vars(self) | {"collector": None, "learner": learner}

    @property
    def _relabeller(self) -> Relabeller | None:
        return self.learner.relabeller if isinstance(self.learner, OffPolicyLearner) else None

    @property
    def _is_deterministic(self) -> np.ndarray:
        """Which of the last rollout's `(steps, envs)` were taken without noise."""
        assert self.collector is not None
        return self.collector.is_deterministic

    def _info_keys(self) -> tuple[str, ...] | None:
        """The keys of each step's `info` that a rollout must keep. None stands for all."""
        keys = self._relabeller.info_keys if self._relabeller else ()
        return keys if keys is None or self.recipe.cost_limit is None else (*keys, "cost")

    def _make_learner(self, policy: Policy) -> Learner:
        if self.recipe.gradient == "score":
            return OnPolicyLearner(policy, self.buffer, self.natural_step)
        network: Any = policy.network
        return self._off_policy_class(
            policy,
            self.buffer,
            self.natural_step,
            critic=network.critic,
            target_critic=network.critic_target,
            critic_optimizer=network.optimizer,
        )

    def _end_wait_if_settled(self, schedule: Schedule) -> None:
        if self.is_waiting:
            run_start, run_end = self.scheduler.steps
            waited = self.steps[1] - run_start
            has_settled = waited >= _MIN_WAIT_SAMPLES and self.learner.has_settled(schedule)
            self.is_waiting = not (has_settled or waited >= _MAX_WAIT_SHARE * (run_end - run_start))

    def _stop_training_mode(self) -> None:
        """Switch to eval mode, so that dropout and BatchNorm act in the update as they did in the rollout."""
        if self.policy.network.training or not self.policy.plain:
            self.policy.network.set_training_mode(False)

    def _skip_update(self, failure: UnusableDirection) -> Outcome:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise TrainingError(f"{self._failures_in_a_row} updates in a row failed: {failure}.") from failure
        warnings.warn(f"Update {self.updates} was skipped: {failure}.", RuntimeWarning, stacklevel=5)
        return Outcome(backtracks=self.recipe.line_search_max_iter, refusal=str(failure))

    def _meet_new_env(self) -> None:
        self.has_new_env = False
        self.learner.forget_reward_scale()
        if self.policy.normaliser:
            self.policy.normaliser.check_units(refuses=self.is_waiting)

    def _weight_norms(self) -> dict[str, float]:
        """The squared norm of each weight matrix, by name."""
        weights = self.policy.network.named_parameters()
        return {name: float(weight.detach().double().square().sum()) for name, weight in weights if weight.ndim > 1}

    def _rng_for(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed and the counters, so that resuming needs no further state."""
        return np.random.default_rng([self.seed, self.updates, self.steps[0], *purpose.encode()])
