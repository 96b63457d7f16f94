"""Where a run stands on its schedules, however `learn` is called, and so what holds now."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curvrl.agents.recipe import adapting, rules
from curvrl.agents.recipe.adapting import LONG, Horizon
from curvrl.agents.recipe.limit import Limit
from curvrl.agents.recipe.now import Now
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.parts import ActionParts
from curvrl.envs.pool.rollout import Rollout, is_cut
from curvrl.errors import require

# A run of unknown length sets off as one of this length would, and levels off short of the end.
_OPEN_UPDATES, _OPEN_STEPS, _OPEN_END = 180, 360_000, 0.9
_LAST_SHARE = 0.05
_STEERING = 0.6  # the entropy's weight for each unit that the log std lies below its path
_EXPLORERS, _STRAYING_ENDS = 0.25, 0.9  # shares of the worlds, and of the run
_SEARCHING = 0.5  # choices that last find a first reward sooner, but would then bias the score
_CRITIC_STEPS, _SAMPLES_PER_ROUND, _LONG_RUN = 8, (32, 256), 200_000


@dataclass
class Course:
    """
    Attributes:
        steps, shares: the progress, from 0 to 1, at the first and the last step of this call of `learn`.
        earlier_steps: those made before the count was last reset.
        first_log_std: where the noise's path starts, and `noise_cut` how far below that path it is steered.
        noise_target: the log std that the last update steered to; None for weights that are new.
        noise_ceiling: the highest that it may steer to.
    """

    steps: tuple[int, int] = (0, 0)
    shares: tuple[float, float] = (0.0, 0.0)
    earlier_steps: int = 0
    first_log_std: float = 0.0
    noise_cut: float = 0.0
    noise_target: float | None = None
    noise_ceiling: float = math.inf
    steering: float = 0.0
    has_new_call: bool = True
    have_rewards_varied: bool = False
    horizon: Horizon = field(default_factory=Horizon)
    limit: Limit = field(default_factory=Limit)

    @staticmethod
    def parse(values: dict[str, Any]) -> "Course":
        parts: dict[str, Any] = {"horizon": Horizon(**values["horizon"]), "limit": Limit(**values["limit"])}
        return Course(**values | parts)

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

    def now(self, recipe: Recipe, task: rules.Task, steps: tuple[int, int], remaining: float) -> Now:
        """For the rollout between two `steps`. The user's functions get `remaining`, as SB3's do."""
        before, progress = map(self.progress, steps)
        usual, share = rules.defaults(recipe, task), _annealed(recipe, progress)
        kl_bound = recipe.target_kl(remaining) if callable(recipe.target_kl) else share * (recipe.target_kl or 0)
        require(0 <= kl_bound < math.inf, f"target_kl must give a number that is not negative, but gave {kl_bound}.")
        rate = recipe.learning_rate(remaining) if callable(recipe.learning_rate) else recipe.learning_rate
        given = recipe.n_critic_updates
        if recipe.gradient == "score":
            rounds = math.ceil(recipe.effort)
            work = math.ceil((usual["n_critic_updates"] if given is None else given) * recipe.effort / rounds)
        else:
            rate *= 1 if callable(recipe.learning_rate) else math.sqrt(share)
            fewest, most = _SAMPLES_PER_ROUND
            spacing = min(max(most * ((self.earlier_steps + self.steps[1]) / _LONG_RUN) ** 1.5, fewest), most)
            wanted = recipe.effort * (steps[1] - steps[0]) / spacing
            rounds = max(round(wanted), 1)
            work = math.ceil((_CRITIC_STEPS * wanted if given is None else given * recipe.effort) / rounds)
        return Now(
            recipe,
            progress,
            *self._horizon(recipe, usual, before),
            kl_bound=float(kl_bound),
            ent_coef=share * recipe.ent_coef + self.steering,
            learning_rate=float(rate),
            target_entropy=recipe.target_entropy * (progress if recipe.anneal and recipe.target_entropy < 0 else 1),
            rounds=rounds,
            critic_work=work,
            explorers=0.0 if recipe.gradient == "score" else _EXPLORERS if self.have_rewards_varied else 1.0,
            straying=max(1 - before / _STRAYING_ENDS, 0) if self.have_rewards_varied else 1.0,
            multiplier=0.0 if recipe.cost_limit is None else self.limit.multiplier,
        )

    def adapt(self, rollout: Rollout, now: Now, task: rules.Task, parts: ActionParts, is_first: bool) -> dict[str, str]:
        """See the newest rollout, and give a sentence for each choice that is made."""
        recipe, made = now.recipe, dict[str, str]()
        # A steady reward varies too, by stopping.
        has_ended = any(not is_cut(info) for _, _, info in rollout.endings)
        self.have_rewards_varied |= bool(
            np.ptp(rollout.rewards[~rollout.idle]) or (has_ended and rollout.rewards.any())
        )
        if recipe.gradient != "score":
            return made
        adapts_noise = recipe.log_std_init is None if recipe.adapt_noise is None else recipe.adapt_noise
        if is_first and adapts_noise and recipe.final_std_ratio and (cut := adapting.excess_noise(rollout, parts)):
            self.noise_cut = cut
            made["noise"] = f"The noise costs more than a step earns, so its log std falls by {cut:.2f}."
        adapts_gamma, adapts_lambda = _adapts(recipe)
        # Noise that lasts has an effect that lasts, however quick the state.
        has_brief_noise = task.quantities and task.inputs and not (recipe.noise_correlation or recipe.use_sde)
        if is_first and adapts_lambda and has_brief_noise and (short := adapting.persistence(rollout)) < now.gae_lambda:
            self.horizon.short_lambda = short
            made["lambda"] = f"The observations change quickly, so gae_lambda falls to {short}."
        if adapts_gamma and self.horizon.watch(rollout, recipe.gamma or rules.defaults(recipe, task)["gamma"]):
            made["horizon"] = f"Only the episodes' first steps have improved, so gamma rises to {LONG['gamma']}."
        return made

    def steer(self, log_std: float | None, now: Now) -> None:
        """Set the entropy's weight that leads the noise along its path. `log_std` is None where that cannot be done."""
        self.steering, ratio = 0.0, now.recipe.final_std_ratio
        if log_std is None or ratio is None:
            return
        target = self.first_log_std - self.noise_cut + now.progress * math.log(ratio)
        if ratio <= 1:  # a longer run, or weights from elsewhere, must not widen the noise again
            if self.noise_target is None:
                self.noise_ceiling = log_std
            elif self.has_new_call:  # not down to the noise itself, which the rewards keep below its target
                self.noise_ceiling = min(self.noise_ceiling, max(log_std, self.noise_target))
            target = min(target, self.noise_ceiling)
        self.noise_target, self.has_new_call, self.steering = target, False, _STEERING * (target - log_std)

    def _horizon(self, recipe: Recipe, usual: dict[str, Any], progress: float) -> tuple[float, float, float]:
        """The discount, lambda, and the noise's correlation."""
        gamma, final = recipe.gamma, recipe.final_gamma
        if gamma is None:
            gamma, final = usual["gamma"], usual.get("final_gamma") if final is None else final
        if final is not None:  # the horizon 1 / (1 - gamma) grows geometrically
            gamma = 1 - (1 - gamma) ** (1 - progress) * (1 - final) ** progress
        trace = usual["gae_lambda"] if recipe.gae_lambda is None else recipe.gae_lambda
        correlation, (adapts_gamma, adapts_lambda) = recipe.noise_correlation or 0, _adapts(recipe)
        if recipe.noise_correlation is None and not self.have_rewards_varied:
            correlation = _SEARCHING
        if adapts_gamma and self.horizon.is_long:
            trace = max(trace, LONG["gae_lambda"]) if adapts_lambda else trace
            return max(gamma, LONG["gamma"]), trace, correlation and max(correlation, LONG["noise_correlation"])
        if adapts_gamma:  # endings count late in a run: a robot that fears them from the start stands still
            gamma = max(gamma, min(1 - 1 / max(progress**2 * self.horizon.ending_age / 2, 1), LONG["gamma"]))
        if adapts_lambda and self.horizon.short_lambda is not None:
            trace = self.horizon.short_lambda
        return gamma, trace, correlation * _annealed(recipe, progress)


def _annealed(recipe: Recipe, progress: float) -> float:
    return 1 - (1 - _LAST_SHARE) * progress if recipe.anneal else 1


def _adapts(recipe: Recipe) -> tuple[bool, bool]:
    """Whether a run may move the discount, and lambda."""
    if recipe.adapt_horizon is not None:
        return recipe.adapt_horizon, recipe.adapt_horizon
    return recipe.gamma is None and recipe.final_gamma is None, recipe.gae_lambda is None
