"""Hindsight experience replay, with the "future" strategy: new goals, and their rewards and terminations."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.goals.methods import Arguments, GoalMethod, GoalMethodError, InfoEntries, MethodCaller
from curvrl.agents.goals.outcomes import GoalTermination, RewardFit
from curvrl.agents.goals.sampling import ACHIEVED, DESIRED, FrameStacks, distances, later_rows, stored_goals
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.batches import join, map_arrays

_CHECK_GROWTH = 1.25  # the check is repeated whenever the number of stored steps has grown by this factor
_CHECKED_STEPS = 2048  # drawn at random
_CHECKED_RARE_STEPS = 64  # of the best rewarded, and as many that terminated
_PROBED_STEPS = 64  # on which the methods are also called row by row
_INFO_PROBES = 4


class Relabelled(NamedTuple):
    """What each transition would have given under its new goal."""

    rewards: np.ndarray
    terminated: np.ndarray


class Relabeller:
    """Relabels goals for as long as real transitions show that the result is right.

    A relabelled reward is the real one plus the change in `compute_reward`, scaled as wrappers scale it. So it keeps
    whatever was paid beyond `compute_reward`. Likewise, a termination that had nothing to do with the goal stays.

    Args:
        action_repeat: the number of the environment's rewards that a step adds up.

    Attributes:
        is_on: False once a check has failed.
        entries: what the methods read of `info`. None until the first rollout has shown it.
    """

    def __init__(self, call: MethodCaller, stacks: FrameStacks, action_repeat: int) -> None:
        self.stacks = stacks
        self.is_on = True
        self.entries: InfoEntries | None = None
        self.reward_slope = float(action_repeat)
        self._action_repeat = action_repeat
        self._compute_reward = GoalMethod(call, "compute_reward")
        self._compute_terminated: GoalMethod | None = GoalMethod(call, "compute_terminated")
        self._termination = GoalTermination()
        self._pays_for_next_goal = True  # or else for the goal before the step, where goals change within an episode
        self._checked_at = 0

    @property
    def info_keys(self) -> tuple[str, ...] | None:
        """The keys of `info` that a rollout must keep. None stands for all."""
        return None if self.entries is None else tuple({path[0] for path in self.entries.read})

    def infos_to_store(self, rollout: Rollout) -> np.ndarray | None:
        """The entries of each step's `info` that the methods read, as `(steps, envs)`. None if they read none."""
        if self.entries is None:
            self.entries = InfoEntries()
            with self._stopping_on_error():
                self.entries = self._find_entries(rollout)
        if not (self.entries.read and self.is_on):
            return None
        assert rollout.infos is not None
        return np.array([[self.entries.keep(info) for info in infos] for infos in rollout.infos])

    def as_replayed(self, observations: dict[str, Any]) -> dict[str, Any]:
        """A batch in which every other goal is the achieved one. Its statistics cover the relabelled goals too.

        Under the statistics of the real goals alone, a goal that never changes would be hidden from the networks.
        """
        if not self.is_on:
            return observations

        def mixed(desired: np.ndarray, achieved: np.ndarray) -> np.ndarray:
            goals = desired.copy()
            goals[1::2] = achieved[1::2]
            return goals

        return observations | {DESIRED: map_arrays(mixed, observations[DESIRED], observations[ACHIEVED])}

    def can_relabel(self, buffer: ReplayBuffer, rows: np.ndarray) -> np.ndarray:
        """Whether each row has the entries of `info` that the methods require. Logged data may lack them."""
        if not (self.entries and self.entries.required):
            return np.ones(len(rows), bool)
        return np.array([self.entries.are_in(info) for info in _stored_infos(buffer, rows)], bool)

    def draw_goals(self, buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> Any:
        """For each row, a goal that its episode achieved with that step or one of the next 63."""
        return stored_goals(buffer, ACHIEVED, later_rows(buffer, rows, rng), self.stacks)

    def relabel(self, buffer: ReplayBuffer, rows: np.ndarray, goals: Any, rewards: np.ndarray) -> Relabelled | None:
        """The outcomes of the transitions in `rows`, which earned `rewards`, under `goals`. None if a method fails."""
        real = self._real_arguments(buffer, rows, self._pays_for_next_goal)
        relabelled = real._replace(desired=goals)
        with self._stopping_on_error():
            real_goal_rewards = self._compute_reward(real)
            goal_rewards = self._compute_reward(relabelled)
            # First keep only the terminations that the real goal does not explain.
            terminated = buffer.read("terminated", rows)
            ended = terminated.nonzero()[0]
            terminated[ended] = ~self._termination(real.rows(ended), real_goal_rewards[ended])
            terminated |= self._termination(relabelled, goal_rewards)
            return Relabelled(rewards + self.reward_slope * (goal_rewards - real_goal_rewards), terminated)
        return None

    def check(self, buffer: ReplayBuffer, rng: np.random.Generator) -> None:
        """Compare the environment's methods with the real transitions, if there are enough new ones."""
        if not self.is_on or buffer.total < _CHECK_GROWTH * self._checked_at:
            return
        self._checked_at = buffer.total
        rows = _rows_to_check(buffer, rng)
        rows = rows[self.can_relabel(buffer, rows)]
        if len(rows) < 2:
            return
        with self._stopping_on_error():
            probes = _at_many_distances(self._real_arguments(buffer, rows[:_PROBED_STEPS], True), rng)
            probe_rewards = self._compute_reward.try_batches(probes)
            real, goal_rewards = self._check_rewards(buffer, rows)
            self._check_terminations(real, goal_rewards, buffer.read("terminated", rows), probes, probe_rewards)

    def _check_rewards(self, buffer: ReplayBuffer, rows: np.ndarray) -> tuple[Arguments, np.ndarray]:
        """Fit the real rewards, and return the real arguments with `compute_reward`'s answers."""
        rewards = buffer.read("rewards", rows).astype(float)
        candidates = []
        for pays_for_next_goal in (True, False):
            real = self._real_arguments(buffer, rows, pays_for_next_goal)
            goal_rewards = self._compute_reward(real)
            fit = RewardFit.of(goal_rewards, rewards, self._action_repeat)
            misfit = 0.0 if fit.extras is None else fit.extras.var()
            candidates.append((misfit, pays_for_next_goal, real, goal_rewards, fit))
        _, self._pays_for_next_goal, real, goal_rewards, fit = min(candidates, key=lambda candidate: candidate[0])
        self.reward_slope = fit.slope

        distance = distances(real.achieved, real.desired)
        measures_of_the_goal = [goal_rewards, distance]
        if self._action_repeat == 1:  # a sum over several steps depends on the way taken, which is not stored
            distance_before = distances(stored_goals(buffer, ACHIEVED, rows, self.stacks), real.desired)
            measures_of_the_goal.append(distance - distance_before)
        # A trained policy acts by its distance from the goal, and so an action's cost seems to depend on the goal.
        if fit.extras_depend_on(np.column_stack(measures_of_the_goal), controls=buffer.read("actions", rows)):
            self._stop("the real rewards depend on the goal in a way that compute_reward does not show")
        return real, goal_rewards

    def _check_terminations(
        self,
        real: Arguments,
        goal_rewards: np.ndarray,
        terminated: np.ndarray,
        probes: Arguments,
        probe_rewards: np.ndarray,
    ) -> None:
        """Use `compute_terminated` if it ends some episodes, and none that really went on."""
        if method := self._compute_terminated:
            with suppress(GoalMethodError):
                termination = GoalTermination.from_method(method, probe_rewards, method.try_batches(probes) != 0)
                contradicts = (termination(real, goal_rewards) & ~terminated).any()
                if termination(probes, probe_rewards).any() and not contradicts:
                    self._termination = termination
                    return
        self._termination = GoalTermination.from_transitions(goal_rewards, terminated)

    def _find_entries(self, rollout: Rollout) -> InfoEntries:
        assert rollout.infos is not None
        steps, envs = (axis[-_INFO_PROBES:] for axis in (~rollout.idle).nonzero())
        achieved, desired = (
            map_arrays(lambda part: self.stacks.newest(part[steps + 1, envs]), rollout.observations[key])
            for key in (ACHIEVED, DESIRED)
        )
        if map_arrays(np.shape, achieved) != map_arrays(np.shape, desired):
            raise GoalMethodError("the achieved and the desired goal have different shapes")
        real = Arguments(achieved, desired, rollout.infos[steps, envs])
        probes = Arguments._make(join([real, real._replace(desired=achieved)]))
        try:
            assert self._compute_terminated is not None
            self._compute_terminated.singly(probes)
        except GoalMethodError:  # it is missing, or is the one of Gymnasium-Robotics' GoalEnv, which raises
            self._compute_terminated = None
        return InfoEntries.of(list(filter(None, [self._compute_reward, self._compute_terminated])), probes)

    def _real_arguments(self, buffer: ReplayBuffer, rows: np.ndarray, with_next_goal: bool) -> Arguments:
        next_rows = buffer.after(rows)
        return Arguments(
            stored_goals(buffer, ACHIEVED, next_rows, self.stacks),
            stored_goals(buffer, DESIRED, next_rows if with_next_goal else rows, self.stacks),
            _stored_infos(buffer, rows),
        )

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except GoalMethodError as error:
            self._stop(str(error))

    def _stop(self, reason: str) -> None:
        if self.is_on:
            warnings.warn(
                f"Goals are not relabelled, since {reason}. Training goes on with the real goals alone. To relabel "
                "them, give the outermost wrapper a compute_reward that fits its observations and rewards.",
                stacklevel=2,
            )
        self.is_on = False


def _stored_infos(buffer: ReplayBuffer, rows: np.ndarray) -> np.ndarray:
    stored = buffer.read("infos", rows)
    return np.full(len(rows), {}) if stored is None else np.array([info or {} for info in stored], object)


def _rows_to_check(buffer: ReplayBuffer, rng: np.random.Generator) -> np.ndarray:
    """Rows of transitions in random order, among which successes are sure to be, however rare."""
    rows = np.arange(buffer.first, buffer.total)
    rows = rng.permutation(rows[buffer.after(rows) > rows])
    best_rewarded = rows[np.argsort(buffer.read("rewards", rows), kind="stable")[-_CHECKED_RARE_STEPS:]]
    terminated = rows[buffer.read("terminated", rows)][:_CHECKED_RARE_STEPS]
    return rng.permutation(np.unique(np.concatenate([rows[:_CHECKED_STEPS], best_rewarded, terminated])))


def _at_many_distances(real: Arguments, rng: np.random.Generator) -> Arguments:
    """The real arguments, the same with each goal achieved, and the same with each goal at some distance between."""
    shares = 10 ** rng.uniform(-2, 0, len(real.infos))

    def between(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if achieved.dtype.kind != "f":
            return desired
        return (achieved + ((desired - achieved).T * shares).T).astype(desired.dtype)

    nearer = map_arrays(between, real.achieved, real.desired)
    return Arguments._make(join([real, real._replace(desired=real.achieved), real._replace(desired=nearer)]))
