"""Every setting of an agent, declared once for Python and the commands."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from curvrl.common.settings import Settings
from curvrl.errors import require

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "leakyrelu"]
#: The settings that name a provider. Each has a matching `NAME_options` setting.
PROVIDERS = ("provider", "critic_provider")
#: The settings that the networks are built from, which an existing agent cannot change.
BUILT_IN = (
    *("gradient", "actor_layers", "actor_activation", "critic_layers", "critic_activation", "n_critics", "critic_only"),
    *("normalize", "normalize_observations", "use_sde", "memory", "critic_provider", "critic_provider_options"),
    *("novelty_coef", "dynamics_coef", "convolutions"),
)


class Recipe(Settings):
    """An agent's settings. Given values override the preset, and the preset overrides the rules.

    A setting that is still None in a resolved recipe is scheduled or adapted during the run.
    """

    provider: str = "adacurv-adam"
    """The actor's solver: cg, adacurv-adam, -amsgrad or -adagrad, shp, kfac, ekfac, adam, or module:Class."""
    provider_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the provider, such as damping=0.3 shrinkage=lanczos."""
    critic_provider: str | None = None
    """The provider that fits the critic. By default ekfac; with score or an optimizer_class, torch's optimizer."""
    critic_provider_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the critic's provider, such as refresh_every=32."""
    preset: Literal["plain", "thesis", "basketball"] | None = None
    """Other defaults: plain has no schedules, reuse or normalisation, and thesis is the thesis's table D.2."""
    gradient: Literal["score", "pathwise"] | None = None
    """pathwise goes through a Q critic, and is the default wherever it can run. score weights actions by advantages."""
    effort: PositiveFloat = 1.0
    """Multiplies the learner's computation per sample, and so how much it learns from each."""
    n_envs: PositiveInt = 16
    """The number of parallel environments, if the environment is given by its id."""
    n_steps: PositiveInt | None = None
    """Each environment's steps per update. By default 256 in all, 512 for a grid; score 2048, 512 if cost-limited."""
    episodes_per_update: PositiveInt | None = None
    """With one environment, update only after so many whole episodes. It is SB3's train_freq=(n, "episode")."""
    target_kl: PositiveFloat | Callable[[float], float] | None = None
    """The bound on the joint KL of a step. By default 0.25, or 0.1 if discrete; with score, 0.01 per action."""
    gamma: float | None = Field(None, ge=0, le=1)
    """The discount. By default it starts near 0.98 for continuous actions."""
    final_gamma: float | None = Field(None, ge=0, lt=1)
    """The final discount. By default 0.98 to 0.997, unless gamma is given, or score has no continuous action."""
    adapt_horizon: bool | None = None
    """Fit the discount to the episodes' length, and raise it for a short-sighted policy. On, unless gamma is given."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """The weight of longer returns. By default 0.7, 0.85 if discrete, 0.4 in self-play; score 0.92 or 0.98."""
    reused_rollouts: NonNegativeInt | None = None
    """Earlier rollouts that score learns from again. By default 3, but 0 for discrete actions from images."""
    overlap: float | None = Field(None, ge=0, lt=1)
    """The share of a rollout collected during the previous update. By default half; with score, 0 if all discrete."""
    fisher_share: float | None = Field(None, gt=0, le=1)
    """The share of new samples, 256 at least, in the Fisher matrix. By default half; with score, all or a quarter."""
    stagger: bool = True
    """Truncate each environment's first episode at a different step, so that rollouts cover all stages of episodes."""
    normalize: bool = True
    """Scale rewards, and by default observations, by running statistics, unless the environment does."""
    normalize_observations: bool | None = None
    """By default as normalize, except in front of a features extractor of your own."""
    scale_actions: bool = True
    """Measure the noise, the initial weights and the damping as if each action's range were -1 to 1."""
    normalize_advantage: bool = True
    """Standardise each batch of advantages."""
    line_search_shrinking_factor: float = Field(0.8, gt=0, lt=1)
    """The factor by which TRPO's line search shrinks a rejected step."""
    line_search_max_iter: PositiveInt = 10
    """The most step sizes that TRPO's line search tries."""
    sub_sampling_factor: PositiveInt = 1
    """Update the actor from every n-th sample only."""
    actor_layers: tuple[PositiveInt, ...] | None = None
    """The widths of the actor's hidden layers. By default 128 128; with score 64 64, and none after a CNN."""
    memory: int = Field(0, ge=0, le=4096)
    """The size of a recurrent actor's GRU hidden state. MlpLstmPolicy and the other Lstm policies have 64."""
    convolutions: bool | None = None
    """Give each grid or frame one of curvrl's CNNs. The off-policy learner does, unless MlpPolicy gets one image."""
    board_convolutions: bool = False
    """Give a grid of up to six planes the CNN for board games. The off-policy learner does in self-play."""
    actor_activation: Activation = "relu"
    """The actor's activation. With score, and for a discrete action, the default is tanh."""
    log_std_init: float | None = None
    """The initial log std of the action noise. By default -0.25, and -2 with use_sde."""
    adapt_noise: bool | None = None
    """With score, reduce the initial action noise if its cost makes it best to end an episode early."""
    noise_correlation: float | None = Field(None, ge=0, lt=1)
    """The correlation of the action noise between steps. By default nearly pink; with score, 0.5 or 0."""
    final_std_ratio: PositiveFloat | None = 0.2
    """Steer the action std to this share of its initial value by the run's end. None or use_sde leaves it free."""
    bound_coef: NonNegativeFloat = 1.0
    """The weight of a penalty on mean actions outside their bounds."""
    ent_coef: NonNegativeFloat = 0.0
    """The weight of the policy's entropy in the objective."""
    anneal: bool = True
    """Lower ent_coef, the KL bound and the noise's correlation over the run; with pathwise, also the learning rate."""
    use_sde: bool = False
    """State-dependent exploration."""
    sde_sample_freq: int = -1
    """Steps between draws of the state-dependent noise; -1 is once per rollout."""
    critic_layers: tuple[PositiveInt, ...] | None = None
    """The critic's hidden widths. By default 128 128 128, or 256 256 past 64 inputs; with score, 64 64."""
    critic_activation: Activation | None = None
    """The critic's activation. By default, relu."""
    critic_weight_decay: NonNegativeFloat = 0.01
    """The critic's L2 penalty. The default is 0.3 in self-play, and 0 with score."""
    learning_rate: NonNegativeFloat | Callable[[float], float] | None = None
    """The critic's learning rate. By default from 1e-3 to 4e-3, by the learner, the actions and the encoder."""
    batch_size: PositiveInt = 256
    """The critic's minibatch size. Off-policy it is 128 for a grid and 64 for frames or your own extractor."""
    n_critic_updates: NonNegativeInt | None = None
    """The critic's epochs per update, each of one rollout's size. By default update_ratio decides; with score, 3."""
    n_critics: PositiveInt | None = None
    """The number of Q networks, whose minimum the targets use. By default one, and two once an episode terminates."""
    critic_only: tuple[str, ...] = ()
    """Keys of the observation that only the critic sees. The actor and the exported file do without them."""
    cost_limit: NonNegativeFloat | None = None
    """A bound on the expected sum of info["cost"] over an episode of the deterministic policy."""
    relabelled_goals: NonNegativeInt = 4
    """Hindsight goals, reached later in the episode, for each real goal, where the environment has compute_reward."""
    replay_size: int = Field(1_000_000, ge=1000)
    """The capacity of the pathwise gradient's replay buffer, in observations. It takes at most 2 GB."""
    target_entropy: float = Field(-1.0, lt=math.log(2))
    """The pathwise gradient's target entropy per action, scaled to [-1, 1]. With anneal, it starts at 0."""
    update_ratio: PositiveFloat | None = None
    """The off-policy critic's steps for each environment step. By default 1/2, decaying as 1/√steps from 2,500."""
    learning_starts: NonNegativeInt | None = None
    """Steps that only fill the replay buffer. By default a fortieth of the run, within 1,000 to 5,000."""
    actor_starts: NonNegativeInt | None = None
    """Steps before the off-policy actor's first update. By default a twentieth of the run, and 10,000 at most."""
    tau: float | None = Field(None, gt=0, le=1)
    """The target networks' Polyak rate, for each step of the critic. By default 0.15."""
    replay_recency: float = Field(2.0, ge=1, le=10)
    """A replayed step's age is a uniform draw to this power. With 1 all are as likely, and with 2 new ones more so."""
    forget_unrewarded: bool = True
    """While most steps have a reward, do not replay those from before the first reward."""
    novelty_coef: NonNegativeFloat | None = None
    """The weight of the bonus for seldom-seen states. By default 0.1; 0.03 if discrete; 0 for a large observation."""
    dynamics_coef: NonNegativeFloat = 0.3
    """The weight of the critic's loss on predicting the next observation and the reward. It is 0 past 64 inputs."""
    adaptive_weight_decay: NonNegativeFloat = 0.1
    """A critic_provider's weight decay grows by this times the squared TD error over the variance of Q."""
    actor_input_decay: float | None = Field(None, ge=0, lt=1)
    """A step shrinks the actor's first layer by this times √target_kl. By default 0.03 after a termination, or 0."""
    offline_kl: PositiveFloat = 0.5
    """In learn_offline, the bound on the mean KL from the policy that made the log, for each continuous action."""

    def given(self) -> dict[str, Any]:
        """The settings that were set explicitly. None counts only for `final_std_ratio`, which it turns off."""
        chosen = {name: getattr(self, name) for name in Recipe.model_fields if name in self.model_fields_set}
        return {name: value for name, value in chosen.items() if value is not None or name == "final_std_ratio"}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy of a resolved recipe with these changes, which no schedule or adaptation then overrides."""
        for name in changes.keys() & BUILT_IN:
            current = getattr(self, name)
            wanted = getattr(self.parse({name: changes[name]}), name)
            require(wanted == current, f"An agent keeps its {name}, {current}. For another, make a new agent.")
        require(changes.get("preset", self.preset) == self.preset, "An agent keeps its preset. Make a new agent.")
        implied: dict[str, Any] = {"final_gamma": None} if "gamma" in changes else {}
        if self.adapt_horizon and changes.keys() & {"gamma", "final_gamma", "gae_lambda"}:
            implied["adapt_horizon"] = None
        return self.parse({**dict(self), **implied, **changes})


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, of which later ones win.

    Options are merged name by name, but are dropped when their provider is replaced by one of another family.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for name in PROVIDERS:
            if merged.get(name) and family(layer.get(name, merged[name])) != family(merged[name]):
                merged.pop(f"{name}_options", None)
        for name, value in layer.items():
            are_both_dicts = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = {**merged[name], **value} if are_both_dicts else value
    return merged


def family(provider: object) -> str:
    """A provider's name without its variant: "adacurv" for "adacurv-adam"."""
    return str(provider).partition("-")[0]
