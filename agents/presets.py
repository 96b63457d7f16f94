"""The values that lie under the user's own: rules that read the spaces, and named presets."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

OF_THE_HORIZON = {"gamma", "final_gamma", "gae_lambda"}
_SAMPLES_PER_CRITIC_STEP, _MANY_INPUTS = 32, 40
_SEVERAL_ACTIONS, _FEW_ACTIONS, _MANY_ACTIONS = 3, 4, 13
#: Whoever gives any other setting has chosen it for on-policy learning.
_FOR_EITHER_GRADIENT = {"provider", "provider_options", "n_envs", "gamma", "replay_size", "target_entropy"}

_ON_POLICY = {"reused_rollouts": 0, "overlap": 0.0, "fisher_share": 1.0, "noise_correlation": 0.0}
_BARE_UPDATE = {**_ON_POLICY, "anneal": False, "final_std_ratio": None, "bound_coef": 0.0, "stagger": False}
_PRESETS: dict[str, dict[str, Any]] = {
    "plain": {
        **_BARE_UPDATE,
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
        "n_envs": 10,
        "n_steps": 500,
        "target_kl": 0.0025,  # the table's rate of 0.005 is twice the KL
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
        "lag_rule": "optimal",  # not in the table, but it is the variant of figure 5.4
    },
    ("basketball", "adacurv"): {"damping": 0.1, "beta1": 0.5, "beta2": 0.5},
    **{("basketball", family): {"damping": 0.1} for family in ("cg", "shp", "kfac")},
}


def preset(name: str | None, provider: str, use_sde: bool) -> dict[str, Any]:
    if name is None:
        return {}
    values = {**_PRESETS[name], "provider_options": _PROVIDER_OPTIONS.get((name, provider.partition("-")[0]), {})}
    return {**values, "log_std_init": 0.0} if name == "plain" and use_sde else values


def gradient(actions: spaces.Space, chosen: Mapping[str, Any]) -> str:
    """The score's noise grows with the number of actions."""
    is_free = chosen.keys() <= _FOR_EITHER_GRADIENT
    return "pathwise" if is_free and action_count(actions) >= _MANY_ACTIONS else "score"


def samples_per_update(gradient: str, actions: spaces.Space) -> int:
    """Frequent pathwise steps learn more, but those of a large robot's actor are costly."""
    return 2048 if gradient == "score" else 256 if action_count(actions) >= _MANY_ACTIONS else 128


def pathwise(actions: spaces.Space, provider: str) -> dict[str, Any]:
    options: dict[str, Any] = {} if ":" in provider else {"damping": 0.05}
    if _family(provider) == "adacurv":
        options |= {"beta1": 0.5, "beta2": 0.5, "max_steps": 7}
    return {
        **_BARE_UPDATE,
        "anneal": True,
        "overlap": 0.5,
        "stagger": True,
        "fisher_share": 0.5,
        "target_kl": 0.1,
        "gamma": 0.97,
        "final_gamma": 0.98,
        "log_std_init": -0.25,
        "adapt_noise": False,
        "actor_layers": (128, 128),
        "actor_activation": "relu",
        "critic_layers": (256, 256),
        "critic_activation": "relu",
        "critic_weight_decay": 0.01,
        "n_critic_updates": samples_per_update("pathwise", actions) // _SAMPLES_PER_CRITIC_STEP,
        "provider_options": options,
    }


def by_rule(actions: spaces.Space, provider: str, use_sde: bool, after_cnn: bool, inputs: int) -> dict[str, Any]:
    count, layers = action_count(actions), () if after_cnn else (64, 64)
    own: dict[str, Any]
    if isinstance(actions, spaces.Box):
        own = {"reused_rollouts": 3, "overlap": 0.5, "gamma": 0.98, "final_gamma": 0.993, "gae_lambda": 0.92}
        own["fisher_share"] = 1.0  # with less, a robot that can fall finds its gait later
        # With many inputs more of the gradient is noise, so a shorter step gets further.
        own["target_kl"] = 0.01 * max(min(_MANY_INPUTS / max(inputs, 1), 1) * count, 1)
        own["noise_correlation"] = 0.5 if count <= _FEW_ACTIONS else 0.0  # few have all the exploring to do
    else:
        # The long horizon finds a reward that only the episode's end pays, as a landing's.
        from_vectors = {"reused_rollouts": 3, "fisher_share": 0.25, "noise_correlation": 0.5, "gamma": 0.997}
        own = {**_ON_POLICY, "gamma": 0.99, "gae_lambda": 0.98, "target_kl": 0.01}
        own |= {} if after_cnn else {**from_vectors, "target_kl": min(_free_logits(actions), 3) / 100}
    return {
        **own,
        "provider_options": provider_options(provider, actions),
        # State-dependent noise adds up over the last layer's features.
        "log_std_init": -2.0 if use_sde else -0.25 + spare_noise(actions),
        "actor_layers": layers,
        "critic_layers": layers,
        # In small swing-up tasks, whose returns start negative, a ReLU critic teaches the policy to hang still.
        "critic_activation": "tanh" if spare_noise(actions) else "relu",
    }


def spare_noise(actions: spaces.Space) -> float:
    """One or two actions share the variance of three, since all the exploring falls to them."""
    return math.log(max(_SEVERAL_ACTIONS / action_count(actions), 1)) / 2 if isinstance(actions, spaces.Box) else 0.0


def provider_options(provider: str, actions: spaces.Space) -> dict[str, Any]:
    if ":" in provider:  # the user's own
        return {}
    # The joint KL, and so the Fisher matrix, grows with the number of actions. The damping keeps pace.
    options = {"damping": round(0.1 * action_count(actions), 6)}
    if provider.startswith("adacurv") and isinstance(actions, spaces.Box):
        options |= {"beta1": 0.2, "beta2": 0.2}  # more momentum drives the noise down too soon
    return options


def action_count(actions: spaces.Space) -> int:
    return math.prod(actions.shape) if isinstance(actions, spaces.Box) else 1


def _free_logits(actions: spaces.Space) -> int:
    if isinstance(actions, spaces.Discrete):
        return max(int(actions.n) - 1, 1)
    if isinstance(actions, spaces.MultiDiscrete):
        return max(int((actions.nvec - 1).sum()), 1)
    return math.prod(actions.shape or ())


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Options are merged name by name, but go with a provider that is replaced by another kind."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "provider" in merged and _family(layer.get("provider", merged["provider"])) != _family(merged["provider"]):
            merged.pop("provider_options", None)
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = {**merged[name], **value} if both else value
    return merged


def _family(provider: object) -> str:
    return str(provider).partition("-")[0]
