"""The settings of a training run, and the presets that lie under the user's own."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from curvrl.settings import DEVICE_PATTERN, Settings

#: Where a run is carried out, which is no part of the experiment.
PLACEMENT = ("workers", "device")
#: Settings that some run folders do not list, with the values that those runs had in effect.
_UNLISTED = {"final_gamma": None, "final_std_ratio": None, "bound_coef": 0.0, "reused_rollouts": 0}


class TrainConfig(Settings):
    env: str
    """A Gymnasium id, or module:id to import the module first."""
    algo: Literal["trpo", "npg"] = "trpo"
    """The agent."""
    provider: str = "adacurv-adam"
    """cg, adacurv-adam, adacurv-amsgrad, adacurv-adagrad, shp, or module:Class."""
    steps: PositiveInt = 1_000_000
    """Environment steps in all, rounded up to whole updates."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The same seed repeats the run."""
    preset: Literal["thesis"] | None = None
    """Start from the settings of the thesis's table D.2."""
    provider_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the provider, such as damping=0.3 shrinkage=lanczos."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment."""
    n_envs: int = Field(16, ge=1, le=4096)
    """Copies of the environment."""
    n_steps: PositiveInt | None = None
    """Steps of each copy in one update. By default, 2048 over all copies."""
    target_kl: PositiveFloat | None = None
    """The bound on the joint KL of an update. By default it grows with the number of actions."""
    gamma: float | None = Field(None, ge=0, le=1)
    """The first discount. By default, 0.98 for continuous actions and 0.99 for others."""
    final_gamma: float | None = Field(None, ge=0, lt=1)
    """The discount at the end of the run. By default, 0.993 for continuous actions, unless gamma is given."""
    gae_lambda: float = Field(0.92, ge=0, le=1)
    """The weight of longer returns in the advantages."""
    reused_rollouts: NonNegativeInt | None = None
    """Earlier rollouts that the actor learns from again. By default, 3 for continuous actions and 0 for others."""
    normalize: bool = True
    """Scale observations and rewards by running statistics."""
    normalize_advantage: bool = True
    """Standardise each batch of advantages."""
    line_search_shrinking_factor: float = Field(0.8, gt=0, lt=1)
    """What TRPO multiplies a refused step by."""
    line_search_max_iter: PositiveInt = 10
    """The most candidates that TRPO tries."""
    sub_sampling_factor: PositiveInt = 1
    """Update the actor from every n-th sample only."""
    actor_layers: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the actor's hidden layers."""
    actor_activation: Literal["tanh", "relu"] = "tanh"
    """The actor's activation."""
    log_std_init: float | None = None
    """The log of the first action noise. By default, -0.25; more for one or two actions, and -2 with use_sde."""
    final_std_ratio: PositiveFloat | None = 0.35
    """Steer the action noise to this share of its first size at the end of the run. None or use_sde leaves it free."""
    bound_coef: NonNegativeFloat = 1.0
    """The weight of a penalty on mean actions outside their bounds."""
    ent_coef: NonNegativeFloat = 0.0
    """The weight of the policy's entropy in the objective."""
    anneal: bool = True
    """Let that weight and the KL bound fall in a line, to a twentieth at the end of the run."""
    use_sde: bool = False
    """State-dependent exploration."""
    sde_sample_freq: int = -1
    """Steps between draws of that noise; -1 is once a rollout."""
    critic_layers: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the critic's hidden layers."""
    critic_activation: Literal["tanh", "relu"] | None = None
    """The critic's activation. By default, relu for three or more continuous actions, and otherwise tanh."""
    critic_weight_decay: NonNegativeFloat = 0.0
    """The critic's L2 penalty."""
    learning_rate: PositiveFloat = 1e-3
    """The critic's rate."""
    batch_size: PositiveInt = 256
    """The critic's minibatch."""
    n_critic_updates: NonNegativeInt = 10
    """The critic's epochs in each update."""
    eval_every: NonNegativeInt = 0
    """Steps between evaluations, which then choose the best checkpoint. With 0, only at the end."""
    eval_episodes: NonNegativeInt = 10
    """Episodes in each evaluation; 0 for none."""
    workers: PositiveInt | None = None
    """Processes that step the environments. By default, one for each core."""
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    """auto, cpu or cuda. auto takes a GPU only for image observations."""

    @model_validator(mode="before")
    @classmethod
    def _keep_an_older_runs_meaning(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_spelled_out = cls.model_fields.keys() - _UNLISTED.keys() <= values.keys()
        return {**_UNLISTED, **values} if is_spelled_out else values


_PLAIN_UPDATE = {"anneal": False, "final_std_ratio": None, "bound_coef": 0.0, "reused_rollouts": 0}
_THESIS = {
    **_PLAIN_UPDATE,
    "n_envs": 10,
    "n_steps": 500,
    "target_kl": 0.0025,  # the table's rate of 0.005 is twice the KL
    "gamma": 0.995,
    "gae_lambda": 0.97,
    "actor_layers": (64,),
    "critic_layers": (64, 64),
    "critic_activation": "relu",
    "critic_weight_decay": 1e-3,
    "learning_rate": 1e-3,
    "batch_size": 64,
    "n_critic_updates": 2,
    "log_std_init": 0.0,
    "normalize": False,  # the thesis mentions none
}
_THESIS_CG = {"damping": 1e-4, "max_steps": 10}
_THESIS_ADACURV = {
    **_THESIS_CG,
    "beta1": 0.1,
    "beta2": 0.1,
    "shrinkage": "lanczos",
    "lanczos_steps": 5,
    "lag_rule": "optimal",  # not in the table, but it is the variant of figure 5.4
}
_BASKETBALL = {
    **_PLAIN_UPDATE,
    "log_std_init": -1.5,
    "target_kl": 0.05,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "critic_activation": "tanh",
}
_BASKETBALL_PROVIDERS: dict[str, dict[str, Any]] = {
    "cg": {"damping": 0.1},
    "adacurv": {"damping": 0.1, "beta1": 0.5, "beta2": 0.5},
    "shp": {"damping": 0.1},
}


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Options are merged name by name."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = {**merged[name], **value} if both else value
    return merged


def make_config(given: Mapping[str, Any]) -> TrainConfig:
    """The user's settings, over the preset's, over the environment's own."""
    config = TrainConfig.parse(given)
    family = config.provider.partition("-")[0]
    layers: list[dict[str, Any]] = []
    if config.env == "curvrl/Basketball-v0":
        layers.append({**_BASKETBALL, "provider_options": _BASKETBALL_PROVIDERS.get(family, {})})
    if config.preset == "thesis":
        options = {"cg": _THESIS_CG, "adacurv": _THESIS_ADACURV}.get(family, {})
        layers.append({**_THESIS, "provider_options": options})
    return TrainConfig.parse(merge(*layers, given))
