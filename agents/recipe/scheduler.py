"""Where a run stands, however `learn` is called, and so the `Schedule` of each update."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curvrl.agents.recipe import adapting, rules
from curvrl.agents.recipe.adapting import LONG, Horizon
from curvrl.agents.recipe.constants import COST_LIMIT, SCHEDULE
from curvrl.agents.recipe.lagrange_multiplier import LagrangeMultiplier
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.rollout import Rollout, is_truncated
from curvrl.envs.pool.spaces import ActionParts
from curvrl.errors import require


@dataclass
class Scheduler:
    """The state behind the schedules.

    Attributes:
        steps, shares: the progress, from 0 to 1, at the first and the last step of this call of `learn`.
        earlier_steps: those made before the count was last reset.
        first_log_std: where the on-policy noise's path starts, and `noise_cut` how far below that path it is steered.
        noise_target: the log std that the last update steered to; None for weights that are new.
        noise_ceiling: the highest that it may steer to.
        steering: the entropy's weight that does this steering.
        has_terminated: whether any episode has terminated.
        ending_rate: the running share of the steps that end an episode.
        has_failed: whether one without a goal has terminated with no more than the usual reward.
        rewards_differ: whether any two steps have had different rewards.
        is_inherited: whether the actor's weights came from elsewhere.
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
    has_terminated: bool = False
    ending_rate: float = 0.0
    has_failed: bool = False
    rewards_differ: bool = False
    is_inherited: bool = False
    horizon: Horizon = field(default_factory=Horizon)
    limit: LagrangeMultiplier = field(default_factory=LagrangeMultiplier)

    @staticmethod
    def parse(values: dict[str, Any]) -> "Scheduler":
        parts: dict[str, Any] = {
            "horizon": Horizon(**values["horizon"]),
            "limit": LagrangeMultiplier(**values["limit"]),
        }
        return Scheduler(**values | parts)

    def begin(self, steps: tuple[int, int], samples: int, is_whole: bool, planned: int | None) -> None:
        """A call goes through `steps`, with `samples` an update. It `is_whole` if the run has no other."""
        lifetime = [self.earlier_steps + count for count in steps]
        if planned and lifetime[0] < planned:
            self.steps = -self.earlier_steps, planned - self.earlier_steps
            self.shares = 0.0, 1.0
        elif is_whole:
            self.steps = steps
            self.shares = 0.0, 1.0
        elif not (0 < steps[0] < self.steps[1] == steps[1]):  # or else it finishes a call that was stopped
            length = max(SCHEDULE.open_updates * samples, SCHEDULE.open_steps)
            first, last = (SCHEDULE.open_end * math.tanh(count / (SCHEDULE.open_end * length)) for count in lifetime)
            self.steps = steps
            self.shares = first, last
        self.has_new_call = True

    def progress(self, steps: int) -> float:
        return float(np.interp(steps, self.steps, self.shares))

    def schedule(self, recipe: Recipe, task: rules.Task, steps: tuple[int, int], remaining: float) -> Schedule:
        """For the rollout between two `steps`. The user's functions get `remaining`, as SB3's do."""
        progress_before, progress = map(self.progress, steps)
        defaults = rules.defaults(recipe, task)
        gamma, gae_lambda = self._gamma_and_lambda(recipe, task, defaults, progress_before)
        if recipe.gradient == "score":
            actor_steps, critic_steps = _on_policy_steps(recipe, defaults)
        else:
            actor_steps, critic_steps = _off_policy_steps(
                recipe, task, steps[1] - steps[0], self.earlier_steps + steps[1]
            )
        return Schedule(
            recipe=recipe,
            progress=progress,
            steps=self.earlier_steps + steps[1],
            gamma=gamma,
            gae_lambda=gae_lambda,
            noise_correlations=self._noise_correlations(recipe, task, progress_before),
            epsilon=self._epsilon(recipe, task, progress_before, self.earlier_steps + steps[0]),
            action_gap=_action_gap(recipe, task, progress),
            kl_bound=_kl_bound(recipe, progress, remaining),
            ent_coef=_annealed(recipe, progress) * recipe.ent_coef + self.steering,
            learning_rate=_learning_rate(recipe, task, progress, remaining),
            actor_steps=actor_steps,
            critic_steps=critic_steps,
            learning_starts=self._learning_starts(recipe),
            actor_starts=self._warm_up_steps() if recipe.actor_starts is None else recipe.actor_starts,
            target_entropy=_target_entropy(recipe, progress),
            discrete_entropy_share=_discrete_entropy_share(recipe, progress),
            novelty_coef=_novelty_coef(recipe, progress, gamma),
            # Clipped double Q only after a termination: elsewhere its pessimism slows the learning of sparse rewards.
            n_critics=recipe.n_critics or (2 if self.has_terminated else 1),
            actor_input_decay=self._actor_input_decay(recipe, task),
            cost_multiplier=0.0 if recipe.cost_limit is None else self.limit.multiplier,
            deterministic_every=self._deterministic_every(recipe, task, progress_before),
        )

    def adapt(
        self, rollout: Rollout, recipe: Recipe, task: rules.Task, parts: ActionParts, steps_before: int
    ) -> dict[str, str]:
        """See the newest rollout, and give a sentence for each decision that it leads to."""
        decisions = {}
        terminations = [(step, env) for step, env, info in rollout.endings if not is_truncated(info)]
        if terminations and not self.has_terminated and recipe.gradient == "pathwise" and not recipe.n_critics:
            decisions["critics"] = "An episode has terminated, so the targets now take the lower of two Q networks."
        self.has_terminated |= bool(terminations)
        weight = min(rollout.dones.size / SCHEDULE.ending_rate_steps, 1)
        self.ending_rate += weight * (float(rollout.dones.mean()) - self.ending_rate)
        if recipe.gradient == "score":
            self._note_failures_and_rewards(rollout, task, terminations)

        is_first_rollout = self.earlier_steps + steps_before == 0
        if is_first_rollout and recipe.adapt_noise and (cut := adapting.excess_noise(rollout, parts)):
            self.noise_cut = cut
            decisions["noise"] = f"The noise costs more than a step earns, so its log std falls by {cut:.2f}."

        # Where episodes end early, the first steps improve first because the later ones are those of the lucky few.
        ends_early = self.has_failed if recipe.gradient == "score" else self.has_terminated
        first_gamma = recipe.gamma or rules.defaults(recipe, task)["gamma"]
        if _adapts_gamma(recipe) and not ends_early and self.horizon.watch(rollout, first_gamma):
            decisions["horizon"] = f"Only the episodes' first steps have improved, so gamma rises to {LONG['gamma']}."
        return decisions

    def steer(self, log_std: float | None, schedule: Schedule) -> None:
        """Set the entropy's weight that leads the noise along its path. `log_std` is None where that cannot be done."""
        self.steering = 0.0
        ratio = schedule.recipe.final_std_ratio
        if log_std is None or ratio is None:
            return
        share = float(np.interp(schedule.progress, *SCHEDULE.std_path))
        target = self.first_log_std - self.noise_cut + share * math.log(ratio)
        if ratio <= 1:  # a longer run, or weights from elsewhere, must not widen the noise again
            if self.noise_target is None:
                self.noise_ceiling = log_std
            elif self.has_new_call:  # not down to the noise itself, which the rewards keep below its target
                self.noise_ceiling = min(self.noise_ceiling, max(log_std, self.noise_target))
            target = min(target, self.noise_ceiling)
        self.noise_target = target
        self.has_new_call = False
        self.steering = SCHEDULE.std_gain * (target - log_std)

    def _note_failures_and_rewards(
        self, rollout: Rollout, task: rules.Task, terminations: list[tuple[int, int]]
    ) -> None:
        rewards = rollout.rewards[~rollout.idle]
        if terminations and not self.has_failed and not task.has_goals:
            usual_reward = np.median(rewards)
            self.has_failed = any(rollout.rewards[place] <= usual_reward for place in terminations)
        if not self.rewards_differ and rewards.size:
            # A steady reward varies too, by stopping.
            self.rewards_differ = bool(np.ptp(rewards) or (terminations and rewards.any()))

    def _gamma_and_lambda(
        self, recipe: Recipe, task: rules.Task, defaults: dict[str, Any], progress: float
    ) -> tuple[float, float]:
        is_on_policy = recipe.gradient == "score"
        gamma = recipe.gamma
        final_gamma = recipe.final_gamma
        if gamma is None:
            gamma = defaults["gamma"]
            if final_gamma is None:
                fears_failure = self.has_failed and task.n_continuous and recipe.adapt_horizon is not False
                final_gamma = SCHEDULE.final_gamma_with_failures if fears_failure else defaults.get("final_gamma")
        if final_gamma is not None:  # the horizon 1 / (1 - gamma) grows geometrically
            gamma = 1 - (1 - gamma) ** (1 - progress) * (1 - final_gamma) ** progress
        if _adapts_gamma(recipe) and not is_on_policy:
            gamma = min(gamma, self._highest_gamma(task))
        gae_lambda = defaults["gae_lambda"] if recipe.gae_lambda is None else recipe.gae_lambda
        if _adapts_gamma(recipe) and self.horizon.is_long:
            gamma = max(gamma, LONG["gamma"])
            if is_on_policy and (recipe.adapt_horizon or recipe.gae_lambda is None):  # through replay it is biased
                gae_lambda = max(gae_lambda, LONG["gae_lambda"])
        return gamma, gae_lambda

    def _highest_gamma(self, task: rules.Task) -> float:
        """Under a far longer horizon, putting a success off costs less than the critic's errors promise for it."""
        if task.is_simultaneous:
            episodes = SCHEDULE.simultaneous_horizon_in_episodes
            shortest = SCHEDULE.shortest_simultaneous_horizon
        else:
            episodes = SCHEDULE.horizon_in_episodes
            shortest = SCHEDULE.shortest_horizon
        return 1 - min(self.ending_rate / episodes, 1 / shortest)

    def _noise_correlations(self, recipe: Recipe, task: rules.Task, progress: float) -> tuple[float, ...]:
        given = recipe.noise_correlation
        share = _annealed(recipe, progress)
        if given and self.horizon.is_long and _adapts_gamma(recipe):
            return (max(given, LONG["noise_correlation"]),)
        if given is not None:
            return (share * given,)
        if task.n_continuous:  # nearly pink noise (Eberhard et al., Pink Noise Is All You Need)
            return 0.0, *(math.exp(-1 / (share * steps)) for steps in SCHEDULE.noise_time_constants)
        is_searching = recipe.gradient == "score" and not self.rewards_differ
        return (share * SCHEDULE.search_correlation if is_searching else 0.0,)

    def _epsilon(self, recipe: Recipe, task: rules.Task, progress: float, steps_so_far: int) -> float:
        if recipe.gradient == "score" or not task.free_logits or self.is_inherited:
            return 0.0
        decayed = max(progress / SCHEDULE.epsilon_end, steps_so_far / SCHEDULE.longest_epsilon_decay)
        return max(1 - decayed, SCHEDULE.least_self_play_epsilon if task.takes_turns else 0.0)

    def _deterministic_every(self, recipe: Recipe, task: rules.Task, progress: float) -> int:
        """A deterministic policy can repeat a useless action for ever, where any randomness would hide that."""
        if recipe.cost_limit is not None:
            return COST_LIMIT.deterministic_every
        is_q_learning = recipe.gradient == "pathwise" and task.free_logits
        is_due = task.has_coarse_q and progress >= SCHEDULE.deterministic_start
        return SCHEDULE.deterministic_every if is_q_learning and is_due else 0

    def _actor_input_decay(self, recipe: Recipe, task: rules.Task) -> float:
        """Where no episode terminates, a jolt costs little, and the decay would slow the learning of sparse rewards."""
        if recipe.actor_input_decay is not None:
            return recipe.actor_input_decay
        return SCHEDULE.actor_input_decay if self.has_terminated and task.n_continuous else 0.0

    def _learning_starts(self, recipe: Recipe) -> int:
        if recipe.learning_starts is not None:
            return recipe.learning_starts
        steps = max(self._warm_up_steps() // 2, SCHEDULE.least_learning_starts)
        return min(steps, recipe.replay_size // 2)

    def _warm_up_steps(self) -> int:
        """An actor that follows a new critic at once often settles on the first gait that pays, however poor."""
        if self.is_inherited:
            return 0
        return min(round(SCHEDULE.warm_up_share * (self.earlier_steps + self.steps[1])), SCHEDULE.longest_warm_up)


def _on_policy_steps(recipe: Recipe, defaults: dict[str, Any]) -> tuple[int, int]:
    """The actor's steps, and the critic's epochs after each."""
    epochs = defaults["n_critic_updates"] if recipe.n_critic_updates is None else recipe.n_critic_updates
    actor_steps = math.ceil(recipe.effort)
    return actor_steps, math.ceil(epochs * recipe.effort / actor_steps)


def _off_policy_steps(recipe: Recipe, task: rules.Task, samples: int, steps_so_far: int) -> tuple[int, int]:
    """The actor's steps for so many new `samples`, and the critic's minibatches before each."""
    # A young critic has the most to learn from each sample.
    decay = math.sqrt(SCHEDULE.update_ratio_steps / max(steps_so_far, SCHEDULE.update_ratio_steps))
    share = SCHEDULE.grid_update_share if task.encoder == "grid" else 1
    update_ratio = recipe.update_ratio or share * max(SCHEDULE.first_update_ratio * decay, SCHEDULE.least_update_ratio)
    minibatches = recipe.effort * update_ratio * samples
    if recipe.n_critic_updates is not None:
        minibatches = recipe.effort * recipe.n_critic_updates * samples / recipe.batch_size
    actor_steps = max(round(minibatches / SCHEDULE.critic_steps_per_actor_step), 1)
    return actor_steps, max(round(minibatches / actor_steps), min(math.ceil(minibatches), 1))


def _kl_bound(recipe: Recipe, progress: float, remaining: float) -> float:
    target_kl = recipe.target_kl
    bound = target_kl(remaining) if callable(target_kl) else _annealed(recipe, progress) * (target_kl or 0)
    require(0 <= bound < math.inf, f"target_kl must give a number that is not negative, but gave {bound}.")
    return float(bound)


def _learning_rate(recipe: Recipe, task: rules.Task, progress: float, remaining: float) -> float:
    if callable(recipe.learning_rate):
        return float(recipe.learning_rate(remaining))
    decays = recipe.anneal and recipe.gradient == "pathwise"
    final_share = SCHEDULE.final_coarse_rate_share if task.has_coarse_q else SCHEDULE.final_learning_rate_share
    share = 1 - (1 - final_share) * progress if decays else 1
    return float(share * (recipe.learning_rate or 0))


def _novelty_coef(recipe: Recipe, progress: float, gamma: float) -> float:
    annealed_share = max(1 - progress / SCHEDULE.novelty_end, 0) if recipe.anneal else 1
    horizon_share = min(SCHEDULE.novelty_horizon * max(1 - gamma, 1e-3), 1)
    return annealed_share * horizon_share * (recipe.novelty_coef or 0)


def _action_gap(recipe: Recipe, task: rules.Task, progress: float) -> float:
    final_gap = SCHEDULE.final_coarse_action_gap if task.has_coarse_q and recipe.anneal else SCHEDULE.action_gap
    return SCHEDULE.action_gap + progress * (final_gap - SCHEDULE.action_gap)


def _discrete_entropy_share(recipe: Recipe, progress: float) -> float:
    return float(np.interp(progress if recipe.anneal else 0.5, (0, 1), SCHEDULE.discrete_entropy_shares))


def _target_entropy(recipe: Recipe, progress: float) -> float:
    return recipe.target_entropy * progress if recipe.anneal and recipe.target_entropy < 0 else recipe.target_entropy


def _annealed(recipe: Recipe, progress: float) -> float:
    return 1 - (1 - SCHEDULE.final_share) * progress if recipe.anneal else 1


def _adapts_gamma(recipe: Recipe) -> bool:
    if recipe.adapt_horizon is not None:
        return recipe.adapt_horizon
    return recipe.gamma is None and recipe.final_gamma is None
