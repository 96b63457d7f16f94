"""Named sets of defaults. A preset overrides the rules, and the user's settings override the preset."""

from typing import Any

from curvrl.agents.recipe.settings import family

ON_POLICY = {"reused_rollouts": 0, "overlap": 0.0, "fisher_share": 1.0, "noise_correlation": 0.0}
_BARE_UPDATE = {**ON_POLICY, "anneal": False, "final_std_ratio": None, "bound_coef": 0.0, "stagger": False}
_SB3_CRITIC = {"n_critic_updates": 10, "learning_rate": 1e-3}
_PRESETS: dict[str, dict[str, Any]] = {
    "plain": {
        **_BARE_UPDATE,
        **_SB3_CRITIC,
        "n_envs": 1,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "normalize": False,
        "scale_actions": False,
        "log_std_init": -0.5,
        "critic_activation": "tanh",
    },
    "thesis": {
        **_BARE_UPDATE,
        **_SB3_CRITIC,
        "n_envs": 10,
        "n_steps": 500,
        "target_kl": 0.0025,  # the rate of 0.005 in the thesis's table is twice the KL
        "gamma": 0.995,
        "gae_lambda": 0.97,
        "actor_layers": (64,),
        "critic_layers": (64, 64),
        "critic_activation": "relu",
        "critic_weight_decay": 1e-3,
        "batch_size": 64,
        "n_critic_updates": 2,
        "log_std_init": 0.0,
        "normalize": False,  # the thesis mentions none
    },
    "basketball": {
        **_BARE_UPDATE,
        **_SB3_CRITIC,
        "log_std_init": -1.5,
        "target_kl": 0.05,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "critic_activation": "tanh",
    },
}
_THESIS_CG = {"damping": 1e-4, "max_steps": 10}
_PROVIDER_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("thesis", "cg"): _THESIS_CG,
    ("thesis", "adacurv"): {
        **_THESIS_CG,
        "beta1": 0.1,
        "beta2": 0.1,
        "shrinkage": "lanczos",
        "lanczos_steps": 5,
        "lag_rule": "optimal",  # not in the thesis's table, but it is the variant of figure 5.4
    },
    ("basketball", "adacurv"): {"damping": 0.1, "beta1": 0.5, "beta2": 0.5},
    **{("basketball", family): {"damping": 0.1} for family in ("cg", "shp", "kfac")},
}


def preset(name: str | None, provider: str, use_sde: bool) -> dict[str, Any]:
    """The settings of the named preset, with its options for this provider."""
    if name is None:
        return {}
    values = {**_PRESETS[name], "provider_options": _PROVIDER_OPTIONS.get((name, family(provider)), {})}
    return {**values, "log_std_init": 0.0} if name == "plain" and use_sde else values
