"""Where a run stands on its schedules, however `learn` is called, and so what holds now."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curvrl.agents.recipe import adapting, rules
from curvrl.agents.recipe.adapting import LONG, Horizon
from curvrl.agents.recipe.limit import Limit
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.parts import ActionParts
from curvrl.envs.pool.rollout import Rollout, is_cut
from curvrl.errors import require

# A run of unknown length sets off as one of this length would, and levels off short of the end.
_OPEN_UPDATES, _OPEN_STEPS, _OPEN_END = 180, 360_000, 0.9
_LAST_SHARE = 0.05
_STEERING = 0.6  # the entropy's weight for each unit that the log std lies below its path
_NOISE_PATH = (0, 0.6, 1), (0, 0.4, 1)  # the shares of the run and of the fall: wide to explore, then narrow to ship
_SEARCHING = 0.5  # choices that last find a first reward sooner, but would then bias the score
_EXPLORERS, _EXPLORING = 0.125, 0.25  # the first share of the worlds, for quantities; and the share of the run
_CHOOSING_BLINDLY = 0.75  # of the run, where no fall punishes it: nothing else tries an option that is mostly bad
_RESTLESS, _RESTING = 0.8, 0.5  # the first share of the worlds, and the share of the run
_LOOKING, _LONGEST_LOOK = 0.05, 10_000  # the share of the steps in which the actor only looks around, and the most
_CLUES = 20  # Q makes nothing of a prize that it has met only a few times
_CRITIC_STEPS = 16  # for each of the actor's
_SAMPLES_PER_CRITIC_STEP, _SETTLED = (4, 32), 800_000
_WITH_ENDINGS = {"final_gamma": 0.997}  # a fall costs all that would follow
_SPANS_IN_A_HORIZON, _FIRST_HORIZONS, _LAST_HORIZONS, _LAMBDAS = 30, (33, 50), (50, 200), (0.3, 0.8)
_HORIZONS_IN_AN_EPISODE, _SHORTEST_HORIZON = 2, 20
_MEASURED_STEPS, _LONGEST_SPAN = 4096, 16
_SPANS = (0.3, 1.2, 5)  # of the slow parts of the noise, as multiples of the state's


@dataclass
class Scheduler:
    """
    Attributes:
        steps, shares: the progress, from 0 to 1, at the first and the last step of this call of `learn`.
        earlier_steps: those made before the count was last reset.
        first_log_std: where the noise's path starts, and `noise_cut` how far below that path it is steered.
        noise_target: the log std that the last update steered to; None for weights that are new.
        noise_ceiling: the highest that it may steer to.
        persistence: how like its last value an observed number is, or 0 until that is measured.
        guidance: from 0 to 1, as rewards are seen that tell the states apart.
        reward_changes: the share of the newest steps whose reward was not that of the step before.
        first_fall: the steps that each world had made at the first fall, or 0.
        time_limit: the steps of the longest episode that has been cut off, or 0.
        is_inherited: whether the actor's weights came from elsewhere.
        has_set_off: whether it has had a step to take.
    """

    steps: tuple[int, int] = (0, 0)
    shares: tuple[float, float] = (0.0, 0.0)
    earlier_steps: int = 0
    first_log_std: float = 0.0
    noise_cut: float = 0.0
    noise_target: float | None = None
    noise_ceiling: float = math.inf
    steering: float = 0.0
    persistence: float = 0.0
    has_new_call: bool = True
    guidance: float = 0.0
    reward_changes: float = 0.0
    has_terminated: bool = False
    first_fall: int = 0
    is_inherited: bool = False
    has_set_off: bool = False
    time_limit: int = 0
    horizon: Horizon = field(default_factory=Horizon)
    limit: Limit = field(default_factory=Limit)

    @staticmethod
    def parse(values: dict[str, Any]) -> "Scheduler":
        parts: dict[str, Any] = {"horizon": Horizon(**values["horizon"]), "limit": Limit(**values["limit"])}
        return Scheduler(**values | parts)

    def begin(self, steps: tuple[int, int], samples: int, is_whole: bool, planned: int | None) -> None:
        """A call goes through `steps`, with `samples` an update. It `is_whole` if the run has no other."""
        lifetime = [self.earlier_steps + own for own in steps]
        if planned and lifetime[0] < planned:
            self.steps, self.shares = (-self.earlier_steps, planned - self.earlier_steps), (0.0, 1.0)
        elif is_whole:
            self.steps, self.shares = steps, (0.0, 1.0)
        elif not (0 < steps[0] < self.steps[1] == steps[1]):  # or else it finishes a call that was stopped
            length = max(_OPEN_UPDATES * samples, _OPEN_STEPS)
            first, last = (_OPEN_END * math.tanh(count / (_OPEN_END * length)) for count in lifetime)
            self.steps, self.shares = steps, (first, last)
        self.has_new_call = True

    def progress(self, steps: int) -> float:
        return float(np.interp(steps, self.steps, self.shares))

    def schedule(self, recipe: Recipe, task: rules.Task, steps: tuple[int, int], remaining: float) -> Schedule:
        """For the rollout between two `steps`. The user's functions get `remaining`, as SB3's do."""
        before, progress = map(self.progress, steps)
        usual, share = rules.defaults(recipe, task), _annealed(recipe, progress)
        stride = 0 if self._is_looking(recipe, task, steps[1]) else share
        kl_bound = recipe.target_kl(remaining) if callable(recipe.target_kl) else stride * (recipe.target_kl or 0)
        require(0 <= kl_bound < math.inf, f"target_kl must give a number that is not negative, but gave {kl_bound}.")
        rate = recipe.learning_rate(remaining) if callable(recipe.learning_rate) else recipe.learning_rate or 0
        if recipe.gradient == "pathwise" and not callable(recipe.learning_rate):
            rate *= math.sqrt(share)
        return Schedule(
            recipe,
            progress,
            *self._horizon(recipe, task, usual, before),
            self._noise_correlations(recipe, task, before),
            float(kl_bound),
            share * recipe.ent_coef + self.steering,
            float(rate),
            recipe.target_entropy * (progress if recipe.anneal and recipe.target_entropy < 0 else 1),
            *self._work(recipe, usual, steps),
            explorers=self._explorers(recipe, task, before),
            # Within a span the state has changed, and a longer push only throws a robot on its back.
            longest_hold=math.ceil(self._span) if self.guidance >= 1 or not self.persistence else math.inf,
            restless=self._restless(recipe, before),
            multiplier=0.0 if recipe.cost_limit is None else self.limit.multiplier,
            can_fall=bool(self.first_fall),
        )

    def adapt(
        self, rollout: Rollout, schedule: Schedule, task: rules.Task, parts: ActionParts, before: int
    ) -> dict[str, str]:
        """See the newest rollout, which follows `before` steps, and give a sentence for each choice that is made."""
        recipe, made, before = schedule.recipe, dict[str, str](), self.earlier_steps + before
        ends = [(step, world) for step, world, info in rollout.endings if not is_cut(info)]
        self.has_terminated |= bool(ends)
        self.reward_changes = float((np.diff(rollout.rewards, axis=0) != 0).sum() / max(rollout.rewards[1:].size, 1))
        if ends and not self.first_fall and not task.has_goals:
            usual = np.median(rollout.rewards[~rollout.idle])
            falls = [int(step) for step, world in ends if rollout.rewards[step, world] <= usual]  # the rest succeed
            self.first_fall = before // rollout.rewards.shape[1] + min(falls) + 1 if falls else 0
        cut_off = (info["episode"]["l"] for _, _, info in rollout.endings if is_cut(info) and "episode" in info)
        self.time_limit = int(max([self.time_limit, *cut_off]))
        if self.guidance < 1 and not rollout.idle.all():
            stops = len(ends) if rollout.rewards.any() else 0  # a steady reward varies too, by stopping
            if recipe.gradient == "pathwise" and task.quantities:
                self.guidance = min(self.guidance + max(adapting.clues(rollout, parts), stops) / _CLUES, 1.0)
            else:
                self.guidance = float(bool(stops or np.ptp(rollout.rewards[~rollout.idle])))
        if recipe.gradient == "pathwise" and (before < _MEASURED_STEPS or not self.persistence):
            weight = rollout.rewards.size / (before + rollout.rewards.size) if self.persistence else 1
            self.persistence += weight * (max(adapting.persistence(rollout), 1e-3) - self.persistence)
        if not before and recipe.adapt_noise and (cut := adapting.excess_noise(rollout, parts)):
            self.noise_cut = cut
            made["noise"] = f"The noise costs more than a step earns, so its log std falls by {cut:.2f}."
        # Where a robot can fall, the first steps improve first because the later ones are those of the lucky few.
        is_watched = _adapts(recipe)[0] and not self.first_fall
        if is_watched and self.horizon.watch(rollout, recipe.gamma or rules.defaults(recipe, task)["gamma"]):
            made["horizon"] = f"Only the episodes' first steps have improved, so gamma rises to {LONG['gamma']}."
        return made

    def steer(self, log_std: float | None, schedule: Schedule) -> None:
        """Set the entropy's weight that leads the noise along its path. `log_std` is None where that cannot be done."""
        self.steering, ratio = 0.0, schedule.recipe.final_std_ratio
        if log_std is None or ratio is None:
            return
        target = (
            self.first_log_std - self.noise_cut + float(np.interp(schedule.progress, *_NOISE_PATH)) * math.log(ratio)
        )
        if ratio <= 1:  # a longer run, or weights from elsewhere, must not widen the noise again
            if self.noise_target is None:
                self.noise_ceiling = log_std
            elif self.has_new_call:  # not down to the noise itself, which the rewards keep below its target
                self.noise_ceiling = min(self.noise_ceiling, max(log_std, self.noise_target))
            target = min(target, self.noise_ceiling)
        self.noise_target, self.has_new_call, self.steering = target, False, _STEERING * (target - log_std)

    @property
    def _span(self) -> float:
        """The steps in which the state changes."""
        return 1 / max(1 - self.persistence, 1e-3)

    def _paced(self) -> dict[str, float]:
        """The horizons count in spans, so that a task with short steps is learned as one with long steps would be."""
        last = np.clip(_SPANS_IN_A_HORIZON * self._span, *_LAST_HORIZONS)
        first, trace = np.clip(last / 3, *_FIRST_HORIZONS), np.clip(self.persistence, *_LAMBDAS)
        if self.first_fall:  # with a horizon far beyond a fall, standing still pays too well to be left
            first = min(first, max(self.first_fall, _SHORTEST_HORIZON))
        return {"gamma": float(1 - 1 / first), "final_gamma": float(1 - 1 / last), "gae_lambda": float(trace)}

    def _horizon(self, recipe: Recipe, task: rules.Task, usual: dict[str, Any], progress: float) -> tuple[float, float]:
        """The discount and lambda."""
        gamma, final = recipe.gamma, recipe.final_gamma
        if task.quantities and not task.has_goals and recipe.adapt_horizon is not False:
            if recipe.gradient == "score" and self.first_fall:
                usual = usual | _WITH_ENDINGS
            elif recipe.gradient == "pathwise" and self.persistence:
                usual = usual | self._paced()
        if gamma is None:
            gamma, final = usual["gamma"], usual.get("final_gamma") if final is None else final
        if final is not None:  # the horizon 1 / (1 - gamma) grows geometrically
            gamma = 1 - (1 - gamma) ** (1 - progress) * (1 - final) ** progress
        trace = usual["gae_lambda"] if recipe.gae_lambda is None else recipe.gae_lambda
        adapts_gamma, adapts_lambda = _adapts(recipe)
        if adapts_gamma and self.horizon.is_long:
            is_on_policy = adapts_lambda and recipe.gradient == "score"  # a long trace through replay is biased
            return max(gamma, LONG["gamma"]), max(trace, LONG["gae_lambda"]) if is_on_policy else trace
        if adapts_gamma and self.time_limit and recipe.gradient == "pathwise" and not task.has_goals:
            # No reward checks what Q expects beyond the time limit, and the actor would put off a success for that.
            gamma = min(gamma, 1 - 1 / max(self.time_limit / _HORIZONS_IN_AN_EPISODE, _SHORTEST_HORIZON))
        return gamma, trace

    def _noise_correlations(self, recipe: Recipe, task: rules.Task, progress: float) -> tuple[float, ...]:
        given, share = recipe.noise_correlation, _annealed(recipe, progress)
        if given and self.horizon.is_long and _adapts(recipe)[0]:
            return (max(given, LONG["noise_correlation"]),)
        if given is not None:
            return (share * given,)
        if not task.quantities:
            return (0.0 if self.guidance or recipe.gradient == "pathwise" else share * _SEARCHING,)
        # Nearly pink noise (Eberhard et al., Pink Noise Is All You Need), at the pace at which the state changes.
        span = share * self.persistence**2 / max(1 - self.persistence, 1 / _LONGEST_SPAN)
        return 0.0, *(math.exp(-1 / (own * span)) if span else 0.0 for own in _SPANS)

    def _work(self, recipe: Recipe, usual: dict[str, Any], steps: tuple[int, int]) -> tuple[int, int]:
        """The actor's steps, and the critic's work after each."""
        epochs, samples = recipe.n_critic_updates, steps[1] - steps[0]
        if recipe.gradient == "score":
            rounds = math.ceil(recipe.effort)
            return rounds, math.ceil((usual["n_critic_updates"] if epochs is None else epochs) * recipe.effort / rounds)
        # A young critic has the most to learn from each sample, and the actor would follow it into a dead end.
        fewest, most = _SAMPLES_PER_CRITIC_STEP
        batches = samples / min(max(most * math.sqrt((self.earlier_steps + steps[1]) / _SETTLED), fewest), most)
        rounds = max(round(recipe.effort * batches / _CRITIC_STEPS), 1)
        batches = batches if epochs is None else epochs * samples / recipe.batch_size
        return rounds, math.ceil(recipe.effort * batches / rounds)

    def _explorers(self, recipe: Recipe, task: rules.Task, progress: float) -> float:
        if recipe.gradient == "score":
            return 0.0
        first = _EXPLORERS if task.quantities else 1.0
        lasting = _EXPLORING if task.quantities or self.first_fall else _CHOOSING_BLINDLY
        return max(first * (1 - progress / lasting), 1 - self.guidance)

    @property
    def _stickiness(self) -> float:
        """From 0 to 1. Where no episode terminates, worlds pile up in dead ends, and the actor learns to live there.

        A rare reward takes long to reach, so the remedies need one that changes at most steps.
        """
        return self.reward_changes if self.guidance >= 1 and not self.has_terminated else 0.0

    def _is_looking(self, recipe: Recipe, task: rules.Task, steps: int) -> bool:
        """Whether the actor waits for Q to see more than one way. Only steps that were asked for count."""
        may_wait = recipe.anneal and recipe.gradient == "pathwise" and task.quantities > 0 and not task.has_goals
        look = self._stickiness * min(_LOOKING * (self.earlier_steps + self.steps[1]), _LONGEST_LOOK)
        return may_wait and not (self.is_inherited or self.has_set_off) and self.earlier_steps + steps < look

    def _restless(self, recipe: Recipe, progress: float) -> float:
        may_restart = recipe.stagger and recipe.gradient == "pathwise"
        return _RESTLESS * self._stickiness * max(1 - progress / _RESTING, 0) if may_restart else 0.0


def _annealed(recipe: Recipe, progress: float) -> float:
    return 1 - (1 - _LAST_SHARE) * progress if recipe.anneal else 1


def _adapts(recipe: Recipe) -> tuple[bool, bool]:
    """Whether a run may move the discount, and lambda."""
    if recipe.adapt_horizon is not None:
        return recipe.adapt_horizon, recipe.adapt_horizon
    return recipe.gamma is None and recipe.final_gamma is None, recipe.gae_lambda is None
