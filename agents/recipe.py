"""Every setting of an agent, declared once for Python and the commands."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

from gymnasium import spaces
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from curvrl.agents import presets
from curvrl.common.settings import Settings
from curvrl.errors import require

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "leakyrelu"]
_LAST_SHARE = 0.05
#: What a file of release 1, or of SB3's own algorithms, means by each setting that it lacks. Never change a value.
RELEASE_1: dict[str, Any] = {
    "provider": "adacurv-adam",
    "preset": None,
    "gradient": "score",
    "replay_size": 1_000_000,
    "target_entropy": -0.5,
    "batch_size": 256,
    "n_critic_updates": 10,
    "line_search_shrinking_factor": 0.8,
    "line_search_max_iter": 10,
    "sub_sampling_factor": 1,
    "anneal": False,
    "final_gamma": None,
    "final_std_ratio": None,
    "bound_coef": 0.0,
    "reused_rollouts": 0,
    "overlap": 0.0,
    "fisher_share": 1.0,
    "stagger": False,
    "noise_correlation": 0.0,
    "adapt_horizon": False,
    "adapt_noise": False,
    "normalize": False,
    "normalize_observations": False,
    "scale_actions": False,
    "actor_activation": "tanh",
    "critic_activation": None,
    "critic_weight_decay": 0.0,
}


class Recipe(Settings):
    """What is given wins over the preset, and the preset over the rules that `resolved` applies."""

    provider: str = "adacurv-adam"
    """cg, adacurv-adam, adacurv-amsgrad, adacurv-adagrad, shp, kfac, or module:Class."""
    provider_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the provider, such as damping=0.3 shrinkage=lanczos."""
    preset: Literal["plain", "thesis", "basketball"] | None = None
    """Other defaults: plain has no schedules, reuse or normalisation, and thesis is the thesis's table D.2."""
    gradient: Literal["score", "pathwise"] | None = None
    """score weights actions by their advantages. pathwise, the default for over 12 actions, goes through a Q critic."""
    n_envs: PositiveInt = 16
    """Copies of an environment that is given by its id."""
    n_steps: PositiveInt | None = None
    """Steps of each copy in one update. By default, 2048 over all copies."""
    target_kl: PositiveFloat | Callable[[float], float] | None = None
    """The bound on the joint KL of an update. By default it grows with the number of actions or choices."""
    gamma: float | None = Field(None, ge=0, le=1)
    """The first discount. By default, 0.98 for continuous actions and 0.997 for others, but 0.99 from images."""
    final_gamma: float | None = Field(None, ge=0, lt=1)
    """The discount at the end of the run. By default, 0.993 for continuous actions, unless gamma is given."""
    adapt_horizon: bool | None = None
    """Fit the discount and gae_lambda to what the run shows. On, unless gamma, final_gamma or gae_lambda is given."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """The weight of longer returns in the advantages. By default, 0.92 for continuous actions and 0.98 for others."""
    reused_rollouts: NonNegativeInt | None = None
    """Earlier rollouts that the actor learns from again. By default 3, but 0 for choices from images."""
    overlap: float | None = Field(None, ge=0, lt=1)
    """The share of a rollout that workers play during the update before it. By default, half for continuous actions."""
    fisher_share: float | None = Field(None, gt=0, le=1)
    """The share of new samples, 256 at least, in the Fisher matrix. By default all, but a quarter for choices."""
    stagger: bool = True
    """Give up the worlds' first episodes at different times, so that each rollout holds all stages of an episode."""
    normalize: bool = True
    """Scale rewards, and by default observations, by running statistics, unless the environment does."""
    normalize_observations: bool | None = None
    """By default as normalize, except in front of a features extractor of your own."""
    scale_actions: bool = True
    """Measure the noise, the first weights and the damping as if each action's range were -1 to 1."""
    normalize_advantage: bool = True
    """Standardise each batch of advantages."""
    line_search_shrinking_factor: float = Field(0.8, gt=0, lt=1)
    """What TRPO multiplies a refused step by."""
    line_search_max_iter: PositiveInt = 10
    """The most candidates that TRPO tries."""
    sub_sampling_factor: PositiveInt = 1
    """Update the actor from every n-th sample only."""
    actor_layers: tuple[PositiveInt, ...] | None = None
    """The widths of the actor's hidden layers. By default 64 64, and none after a CNN."""
    actor_activation: Activation = "tanh"
    """The actor's activation."""
    log_std_init: float | None = None
    """The log of the first action noise. By default, -0.25; more for one or two actions, and -2 with use_sde."""
    adapt_noise: bool | None = None
    """Narrow that noise if its cost makes it best to end an episode. On, unless log_std_init is given."""
    noise_correlation: float | None = Field(None, ge=0, lt=1)
    """Between the action noise of one step and the next. By default 0.5, but 0 for over four continuous actions."""
    final_std_ratio: PositiveFloat | None = 0.35
    """Steer the action noise to this share of its first size at the end of the run. None or use_sde leaves it free."""
    bound_coef: NonNegativeFloat = 1.0
    """The weight of a penalty on mean actions outside their bounds."""
    ent_coef: NonNegativeFloat = 0.0
    """The weight of the policy's entropy in the objective."""
    anneal: bool = True
    """Let that weight, the KL bound and the noise's correlation fall in a line, to a twentieth at the run's end."""
    use_sde: bool = False
    """State-dependent exploration."""
    sde_sample_freq: int = -1
    """Steps between draws of that noise; -1 is once a rollout."""
    critic_layers: tuple[PositiveInt, ...] | None = None
    """The widths of the critic's hidden layers, with the same default."""
    critic_activation: Activation | None = None
    """The critic's activation. By default relu, but tanh for one or two continuous actions."""
    critic_weight_decay: NonNegativeFloat = 0.0
    """The critic's L2 penalty."""
    learning_rate: NonNegativeFloat | Callable[[float], float] = 1e-3
    """The critic's rate."""
    batch_size: PositiveInt = 256
    """The critic's minibatch."""
    n_critic_updates: NonNegativeInt = 10
    """The critic's epochs in each update; with the pathwise gradient, its minibatches, and up to 6 times more early."""
    replay_size: int = Field(1_000_000, ge=1000)
    """The most observations that the pathwise gradient replays, in at most 2 GB."""
    target_entropy: float = Field(-1.0, lt=math.log(2))
    """The entropy, for each action from -1 to 1, that the pathwise gradient steers to. With anneal, from 0."""

    def given(self) -> dict[str, Any]:
        """The recipe's settings that were chosen. None is a choice only where it turns a schedule off."""
        chosen = {name: getattr(self, name) for name in Recipe.model_fields if name in self.model_fields_set}
        return {name: value for name, value in chosen.items() if value is not None or name.startswith("final_")}

    def resolved(
        self, actions: spaces.Space, after_cnn: bool = False, can_replay: bool = False, inputs: int = 0
    ) -> Self:
        """With nothing left to a rule or a preset, so that it means the same in later versions.

        The rule takes the pathwise gradient only for an environment and a policy that `can_replay`.
        `inputs` is the size of an observation that is a vector.
        """
        chosen = presets.merge(presets.preset(self.preset, self.provider, self.use_sde), self.given())
        rules = presets.by_rule(actions, self.provider, self.use_sde, after_cnn, 0 if self.preset else inputs)
        gradient = self.gradient or (presets.gradient(actions, chosen) if can_replay else "score")
        rules["adapt_horizon"] = chosen.keys().isdisjoint(presets.OF_THE_HORIZON)
        rules["adapt_noise"] = "log_std_init" not in chosen
        if gradient == "pathwise":
            rules = presets.merge(rules, presets.pathwise(actions, self.provider))
        values = presets.merge(dict(self), rules, chosen, {"gradient": gradient})
        if "gamma" in chosen:
            values["final_gamma"] = chosen.get("final_gamma")
        require(values["final_gamma"] is None or values["gamma"] < 1, "With a final_gamma, gamma must be below 1.")
        is_continuous = isinstance(actions, spaces.Box)
        require(is_continuous or not chosen.get("overlap") or gradient != "score", "overlap needs a Box of actions.")
        samples = presets.samples_per_update(gradient, actions)
        values["n_steps"] = values["n_steps"] or math.ceil(samples / values["n_envs"])
        if values["normalize_observations"] is None:
            values["normalize_observations"] = values["normalize"]
        return self.parse(values)

    # The schedules. `progress` goes from 0 to 1 over a run.

    def annealed(self, value: float, progress: float) -> float:
        return value * (1 - (1 - _LAST_SHARE) * progress) if self.anneal else value

    def kl_bound(self, progress: float, remaining: float) -> float:
        """A function of the user's gets `remaining`, as SB3's rates do, and is not annealed again."""
        assert self.target_kl is not None
        bound = (
            float(self.target_kl(remaining)) if callable(self.target_kl) else self.annealed(self.target_kl, progress)
        )
        require(0 <= bound < math.inf, f"target_kl must give a number that is not negative, but gave {bound}.")
        return bound

    def discount(self, progress: float) -> float:
        """The horizon 1 / (1 - gamma) grows geometrically."""
        assert self.gamma is not None
        if self.final_gamma is None:
            return self.gamma
        return 1 - (1 - self.gamma) ** (1 - progress) * (1 - self.final_gamma) ** progress
