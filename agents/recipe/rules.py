"""The rules that give a value to each setting that the user has left open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from curvrl.agents.recipe.constants import OFF_POLICY
from curvrl.agents.recipe.presets import ON_POLICY, preset
from curvrl.agents.recipe.settings import Recipe, family, merge
from curvrl.errors import require

#: These stay None in a resolved recipe unless they are given, since a value that is given holds.
FOLLOWING_THE_RUN = ("gamma", "final_gamma", "gae_lambda", "log_std_init", "n_critic_updates")
#: The settings that only one gradient has, each with the values that ask for nothing: off, and the default.
ONLY_FOR: dict[str, dict[str, tuple[Any, ...]]] = {
    "score": {
        "preset": (None,),
        "reused_rollouts": (0,),
        "final_std_ratio": (None, 0.2),
        "bound_coef": (0, 1),
        "use_sde": (False,),
        "sub_sampling_factor": (1,),
        "normalize_advantage": (True,),
        "adapt_noise": (False,),
    },
    "pathwise": {
        "replay_size": (1_000_000,),
        "target_entropy": (-1,),
        "n_critics": (),
        "relabelled_goals": (0, 4),
        "update_ratio": (),
        "learning_starts": (0,),
        "actor_starts": (0,),
        "tau": (),
        "replay_recency": (1, 2),
        "forget_unrewarded": (True, False),
        "novelty_coef": (0,),
        "actor_input_decay": (0,),
        "offline_kl": (Recipe.model_fields["offline_kl"].default,),
        "adaptive_weight_decay": (0, Recipe.model_fields["adaptive_weight_decay"].default),
        "dynamics_coef": (0, Recipe.model_fields["dynamics_coef"].default),
    },
}
_FEW_ACTIONS = 4


@dataclass(frozen=True)
class Task:
    """All that the rules may know.

    Attributes:
        n_continuous: the number of continuous actions.
        free_logits: one less than the number of values, summed over the discrete and binary actions.
        after_cnn: whether the on-policy learner would have SB3's CNN.
        encoder: what the off-policy learner would learn its features with, before any GRU.
        is_simultaneous, takes_turns: whether several agents move at once, or one after another.
        why_not_off_policy: what a Q critic cannot do here. score_only: an argument that only the on-policy learner has.
    """

    n_continuous: int
    free_logits: int
    after_cnn: bool = False
    has_goals: bool = False
    why_not_off_policy: str | None = None
    score_only: str | None = None
    continuous_inputs: int = 0
    encoder: Literal["grid", "frame", "custom"] | None = None
    is_recurrent: bool = False
    is_simultaneous: bool = False
    takes_turns: bool = False

    @property
    def has_coarse_q(self) -> bool:
        """Whether Q reads an encoder's features, or the continuous part of a mixed action.

        Both change during training, so Q's errors can exceed the small gap between a useful and a useless action.
        """
        return self.encoder is not None or bool(self.n_continuous and self.free_logits)


def asking_for(gradient: str, settings: Mapping[str, Any]) -> list[str]:
    """The names of those `settings` that only this gradient has, and whose values ask for something."""
    return [name for name, idle in ONLY_FOR[gradient].items() if settings.get(name) not in (None, *idle)]


def require_settings_of(gradient: str, settings: Mapping[str, Any], remedy: str) -> None:
    """Refuse what the gradient would ignore. A preset has values for both."""
    other = "score" if gradient == "pathwise" else "pathwise"
    lacking = [name for name in asking_for(other, settings) if name != "preset"]
    require(not lacking, f"The {gradient} gradient has no {', '.join(lacking)}. {remedy.format(other=other)}")


def shared_gradient(values: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """The one gradient for all runs of a sweep, in which each setting takes each of its `values`. May be empty."""
    if "gradient" in values:
        return {}

    def selects(gradient: str, name: str) -> bool:
        first, *others = values[name]
        is_varied = name in ONLY_FOR[gradient] and any(value != first for value in others)
        return is_varied or bool(asking_for(gradient, {name: first}))

    asked = {gradient for gradient in ONLY_FOR for name in values if selects(gradient, name)}
    require(len(asked) < 2, "Some of these values are only for each of the two gradients. Vary them in turn.")
    return {"gradient": asked.pop()} if asked else {}


def choose_gradient(given: Mapping[str, Any], task: Task) -> tuple[str, str | None]:
    """The gradient, and a sentence if a setting has made it another than the task alone would."""
    usual = "score" if task.why_not_off_policy else "pathwise"
    of_score = asking_for("score", given)
    of_q = asking_for("pathwise", given)
    if gradient := given.get("gradient"):
        advice = 'Use gradient="score" (--gradient score).'
        require(
            gradient == "score" or not task.why_not_off_policy,
            f"The pathwise gradient cannot take {task.why_not_off_policy}. {advice}",
        )
        require_settings_of(gradient, given, "Leave that out, or take {other}.")
        return gradient, None
    of_score += filter(None, [task.score_only])
    require(
        not (of_q and task.why_not_off_policy),
        f"Only the pathwise gradient has {', '.join(of_q)}, and it cannot take {task.why_not_off_policy}.",
    )
    require(
        not (of_q and of_score), f"No gradient has both {', '.join(of_q)} and {', '.join(of_score)}. Name the gradient."
    )
    gradient = "pathwise" if of_q else "score" if of_score else usual
    if task.has_goals and task.why_not_off_policy:
        return gradient, f"No goals are relabelled, since the pathwise gradient cannot take {task.why_not_off_policy}."
    reason = f"The gradient is {gradient}, not {usual}, since you give {', '.join(of_q or of_score)}."
    return gradient, None if gradient == usual else reason


def explained(recipe: Recipe, task: Task) -> str:
    """A sentence that names the gradient, for the log."""
    if recipe.gradient == "pathwise":
        return "The gradient is pathwise, which is the default wherever it can run."
    return "The gradient is score" + (
        f", since the pathwise one cannot take {task.why_not_off_policy}." if task.why_not_off_policy else "."
    )


def resolve(given: Mapping[str, Any], task: Task) -> Recipe:
    """Fill in the settings that are not `given`, from the preset and then the defaults. `given` has the gradient."""
    recipe = Recipe.parse(given)
    chosen = merge(preset(recipe.preset, recipe.provider, recipe.use_sde), recipe.given())
    rules = {name: value for name, value in defaults(recipe, task).items() if name not in FOLLOWING_THE_RUN}
    values = merge(dict(recipe), rules, chosen)
    require(values["final_gamma"] is None or values["gamma"] != 1, "With a final_gamma, gamma must be below 1.")
    if values["episodes_per_update"]:
        require_one_env(values["n_envs"])
    samples = usual_samples(values["gradient"], task.encoder, values["cost_limit"] is not None)
    values["n_steps"] = values["n_steps"] or math.ceil(samples / values["n_envs"])
    return Recipe.parse(values)


def require_one_env(n_envs: int) -> None:
    """Several environments' episodes end at different steps, so there is no time between them all."""
    require(n_envs == 1, f"Updates between episodes need one environment, not {n_envs}. Give n_envs=1 (--n-envs 1).")


def usual_samples(gradient: str | None, encoder: str | None = None, has_cost_limit: bool = False) -> int:
    """The default size of a rollout, over all environments."""
    if gradient == "score":
        return 512 if has_cost_limit else 2048  # the actor moves once in a rollout, and must follow the multiplier
    return 512 if encoder == "grid" else 256


def defaults(recipe: Recipe, task: Task) -> dict[str, Any]:
    """The values of the settings that depend on the learner or the task's spaces."""
    values = _for_score(task) if recipe.gradient == "score" else _for_pathwise(task)
    options = values.pop("provider_options")
    if family(recipe.provider) != "adacurv":
        options = {} if ":" in recipe.provider else {"damping": options["damping"]}
    if recipe.provider == "shp" and recipe.gradient == "pathwise":
        options["steps"] = 20  # this learner takes many steps of the actor, so each solve is short, as CG's is
    if recipe.provider in ("adam", "ekfac"):
        options["beta1"] = 0.5  # as AdaCurv's: a step of the actor is long, so older gradients are stale
    return {
        **values,
        "provider_options": options,
        "log_std_init": -2.0 if recipe.use_sde else -0.25,  # state-dependent noise adds up over the features
        "critic_activation": "relu",
    }


def _for_pathwise(task: Task) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "provider_options": {"damping": 0.05, "beta1": 0.5, "beta2": 0.5, "max_steps": 4},
        "critic_provider": "ekfac",
        "reused_rollouts": 0,
        "overlap": 0.5,
        "fisher_share": 0.5,
        # Relabelled goals are near, and a long horizon would drown the few steps to them.
        "gamma": 0.95 if task.has_goals else 0.98,
        "final_gamma": 0.98 if task.has_goals else 0.993,
        "actor_layers": (128, 128),
        "critic_layers": (128, 128, 128),
        "tau": 0.15,
    }
    if task.n_continuous:
        defaults |= {"target_kl": 0.25, "learning_rate": 3e-3, "gae_lambda": 0.7, "novelty_coef": 0.1}
    else:
        defaults |= {"target_kl": 0.1, "learning_rate": 2e-3, "gae_lambda": 0.85, "novelty_coef": 0.03}
        defaults["actor_activation"] = "tanh"  # saturating logits would kill a state's last ReLU
    if task.takes_turns:
        # A game's outcome says little about an early move. With long traces, the critic would memorise the games.
        defaults |= {"gae_lambda": 0.4, "critic_weight_decay": 0.3}
    if task.encoder or task.is_recurrent:
        # The gradients of earlier features leave the Fisher matrix's range, where the solve would magnify them.
        defaults["provider_options"]["beta1"] = 0.0
    if task.encoder:
        return defaults | _for_encoder(task)
    if task.continuous_inputs > OFF_POLICY.large_observation:
        defaults["critic_layers"] = (256, 256)
        defaults["dynamics_coef"] = 0.0  # predicting so many numbers takes the capacity that Q needs
        defaults["novelty_coef"] = 0.0  # with so many every state is new, and most of all those of a fall
    return defaults


def _for_encoder(task: Task) -> dict[str, Any]:
    """A CNN costs many times as much as an MLP for each sample, and does much of the MLP's work."""
    is_grid = task.encoder == "grid"
    return {
        "convolutions": task.encoder != "custom",
        "board_convolutions": task.takes_turns,
        "critic_layers": (128,),
        "actor_layers": (128,),
        "batch_size": 128 if is_grid else 64,
        # curvrl's CNNs end in a LayerNorm, which lets them take a high rate.
        "learning_rate": {"grid": 4e-3, "frame": 3e-3}.get(task.encoder or "", 1e-3),
        "dynamics_coef": 0.0,
        "novelty_coef": 0.03 if is_grid else 0.0,
        "overlap": 0.0,
    }


def _for_score(task: Task) -> dict[str, Any]:
    n_actions = max(task.n_continuous, 1)
    layers = () if task.after_cnn else (64, 64)
    defaults: dict[str, Any] = {
        # The joint KL, and so the Fisher matrix, grows with the number of actions. The damping keeps pace.
        "provider_options": {"damping": round(0.1 * n_actions, 6)},
        "actor_layers": layers,
        "critic_layers": layers,
        "actor_activation": "tanh",
        "critic_weight_decay": 0.0,
    }
    discrete_kl = min(task.free_logits, 3) / 100
    if task.n_continuous:
        defaults["provider_options"] |= {"beta1": 0.2, "beta2": 0.2}  # more momentum drives the noise down too soon
        defaults |= {"reused_rollouts": 3, "overlap": 0.5, "gamma": 0.98, "final_gamma": 0.993, "gae_lambda": 0.92}
        defaults["fisher_share"] = 1.0  # with less, a robot that can fall over finds its gait later
        defaults["target_kl"] = 0.01 * n_actions + discrete_kl
        # With few actions, the noise of each must last for the policy to explore.
        defaults["noise_correlation"] = 0.5 if n_actions <= _FEW_ACTIONS else 0.0
    elif task.after_cnn:
        defaults |= {**ON_POLICY, "gamma": 0.99, "gae_lambda": 0.98, "target_kl": 0.01}
    else:
        defaults |= {"reused_rollouts": 3, "overlap": 0.0, "fisher_share": 0.25}
        # The long horizon finds a reward that only the episode's end pays, as a landing's.
        defaults |= {"gamma": 0.997, "gae_lambda": 0.98, "target_kl": max(discrete_kl, 0.01)}

    if task.after_cnn:
        # A Fisher product through a CNN costs as much as five forward passes.
        return defaults | {"n_critic_updates": 10, "learning_rate": 1e-3, "fisher_share": 0.125}
    # A small value network fits as well in three epochs at this rate as in ten at a third of it.
    return defaults | {"n_critic_updates": 3, "learning_rate": 3e-3}
