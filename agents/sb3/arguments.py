"""From what the user gives, and the environment, to a trainer."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.policy.building import Blueprint
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.settings import PROVIDERS, Recipe
from curvrl.agents.sb3.own_env import OwnEnv
from curvrl.envs.worlds.normalisers import bypass_normalisers
from curvrl.errors import require, require_choice
from curvrl.providers import Provider
from curvrl.providers.registry import describe

_SHORTEST_SHARE = 128  # steps of a world in one update
_OF_HER = {
    "n_sampled_goal": "relabelled_goals",
    "goal_selection_strategy": None,
    "copy_info_dict": None,
    "handle_timeout_termination": None,
}


#: Arguments of SB3's other algorithms that have no meaning here, and what to write instead.
_INSTEAD = {
    "clip_range": "target_kl bounds each step",
    "clip_range_vf": "leave it out",
    "n_epochs": "n_critic_updates sets the critic's epochs, and effort the actor's steps",
    "vf_coef": "the critic has an optimizer of its own, so set learning_rate",
    "max_grad_norm": "target_kl bounds each step",
    "rms_prop_eps": "give policy_kwargs an optimizer_class and optimizer_kwargs",
    "use_rms_prop": "give policy_kwargs an optimizer_class",
    "target_update_interval": "tau moves the target networks at every step",
    "policy_delay": "leave it out, or raise effort for more steps of the actor",
    "target_policy_noise": "leave it out: the targets sample the policy",
    "target_noise_clip": "leave it out: the targets sample the policy",
    "action_noise": "set log_std_init and noise_correlation",
    "use_sde_at_warmup": "set noise_correlation",
    "exploration_fraction": "leave it out: the policy's entropy and novelty_coef explore",
    "exploration_initial_eps": "leave it out: the policy's entropy and novelty_coef explore",
    "exploration_final_eps": "leave it out: the policy's entropy and novelty_coef explore",
    "n_quantiles": "leave it out",
    "top_quantiles_to_drop_per_net": "set n_critics",
    "optimize_memory_usage": "leave it out: each observation is stored once",
}
#: Arguments of SAC's and TD3's policies that an actor-critic policy lacks.
_OF_OFF_POLICIES = {"clip_mean": "leave it out", "n_quantiles": "leave it out"}


def checked_learner_class(kind: Any) -> type[OffPolicyLearner] | None:
    is_learner = isinstance(kind, type) and issubclass(kind, OffPolicyLearner)
    require(
        kind is None or is_learner, "learner_class must be a subclass of curvrl.agents.algorithms.OffPolicyLearner."
    )
    return kind


def split_policy_kwargs(
    policy_kwargs: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the policy's class, and the settings that SAC takes among them."""
    remaining = dict(policy_kwargs)
    _refuse({f"policy_kwargs' {name}": advice for name, advice in _OF_OFF_POLICIES.items() if name in remaining})
    moved: dict[str, Any] = {name: remaining.pop(name) for name in ("n_critics", "use_sde") if name in remaining}
    for name in moved:
        require(settings.get(name) is None, f"{name} is given twice, also in policy_kwargs.")
    return remaining, moved


def settings_of(arguments: Mapping[str, Any], n_envs: int) -> dict[str, Any]:
    """SB3's spellings as the recipe's. `n_envs` is the number of environments that the user sees."""
    settings = dict(arguments)
    _take_other_algorithms_arguments(settings, n_envs)
    options = dict(settings.get("provider_options") or {})
    for short, name in (("cg_damping", "damping"), ("cg_max_steps", "max_steps")):
        if (value := settings.pop(short, None)) is not None:
            require(name not in options, f"The provider's {name} is given twice.")
            settings["provider_options"] = options = options | {name: value}
    for name in PROVIDERS:
        if settings.get(name) is not None:
            settings[name] = provider_name(settings[name])
    if "buffer_size" in settings:
        settings["replay_size"] = settings.pop("buffer_size")
    if (kind := settings.pop("replay_buffer_class", None)) is not None:
        require(
            getattr(kind, "__name__", kind) == "HerReplayBuffer", "replay_buffer_class can only be HerReplayBuffer."
        )
        for name, value in (settings.pop("replay_buffer_kwargs", None) or {}).items():
            require_choice("entry of replay_buffer_kwargs", name, _OF_HER)
            is_known = name != "goal_selection_strategy" or str(getattr(value, "name", value)).lower() == "future"
            require(is_known, 'Goals are drawn from later in the episode, so goal_selection_strategy must be "future".')
            settings |= {_OF_HER[name]: value} if _OF_HER[name] else {}  # type: ignore[dict-item]
        settings.setdefault("gradient", "pathwise")
    return settings


def _take_other_algorithms_arguments(settings: dict[str, Any], n_envs: int) -> None:
    """Honour those of SAC, DQN and PPO that have a meaning here, and refuse all others in one message."""
    unused = {name: settings.pop(name) for name in _INSTEAD if name in settings}
    refused = {name: _INSTEAD[name] for name, value in unused.items() if value is not None and value is not False}
    for name in ("ent_coef", "target_entropy"):  # the off-policy learner always adapts the entropy's coefficient
        if isinstance(value := settings.get(name), str) and value.startswith("auto"):
            del settings[name]
    if settings.keys() & {"train_freq", "gradient_steps"}:
        train_freq = settings.pop("train_freq", 1)
        gradient_steps = settings.pop("gradient_steps", 1)
        steps, unit = train_freq if isinstance(train_freq, tuple | list) else (train_freq, "step")
        if getattr(unit, "value", unit) != "step":
            refused["train_freq in episodes"] = "give it in steps, or set update_ratio"
        else:
            require(isinstance(steps, int) and steps >= 1, f"train_freq must be a positive number of steps: {steps!r}.")
            is_count = isinstance(gradient_steps, int) and (gradient_steps >= 1 or gradient_steps == -1)
            require(is_count, f"gradient_steps must be positive, or -1 for one a step, not {gradient_steps!r}.")
            require(settings.get("update_ratio") is None, "update_ratio and gradient_steps say the same. Give one.")
            settings["update_ratio"] = 1.0 if gradient_steps == -1 else gradient_steps / (steps * n_envs)
    _refuse(refused)


def _refuse(advice: Mapping[str, str]) -> None:
    listed = "; ".join(f"{name} ({instead})" for name, instead in advice.items())
    require(not advice, f"These arguments have no meaning for a natural step: {listed}.")


def provider_name(provider: Any) -> str:
    require(
        isinstance(provider, str | Provider),
        f"A provider is a name, 'module:Class' or an instance of curvrl.providers.Provider, not {provider!r}.",
    )
    if isinstance(provider, str):
        return provider
    return (describe(provider) or [f"{type(provider).__module__}:{type(provider).__qualname__}"])[0]


def resolve(given: dict[str, Any], blueprint: Blueprint, task: rules.Task, env: VecEnv) -> Recipe:
    chosen = given | blueprint.overrides(given)
    if (
        "preset" not in given
        and given.get("gradient") != "pathwise"
        and (named := env.unwrapped.metadata.get("curvrl_preset"))
    ):
        chosen = {"preset": named, "gradient": "score"} | chosen
    chosen["gradient"], sentence = rules.choose_gradient(chosen, task)
    if sentence:
        print(sentence, file=sys.stderr)
    if OwnEnv.behind(env) is None:
        n_envs = chosen.setdefault("n_envs", env.num_envs)
        require(n_envs == env.num_envs, f"n_envs is {n_envs}, but the environment has {env.num_envs}. Leave it out.")
    elif "n_steps" in given and "n_envs" not in given:  # as for the one environment that SB3 would make
        usual = rules.resolve(chosen | {"n_steps": None}, task)
        chosen |= shared_out(given["n_steps"], usual.n_envs, min(usual.n_steps or 1, _SHORTEST_SHARE))
    values = dict(rules.resolve(chosen, task))
    if values["normalize_observations"] is None and ("normalize" in given or not values["normalize"]):
        values["normalize_observations"] = values["normalize"]
    outer = unwrap_vec_normalize(env)
    bypassed = bypass_normalisers(env)
    values |= {"normalize_observations": True} if "observations" in bypassed else {}
    values |= {"normalize": True} if "rewards" in bypassed else {}
    values |= {"normalize_observations": False} if outer and outer.norm_obs else {}
    values |= {"normalize": False} if outer and outer.norm_reward else {}
    return Recipe.parse(values | blueprint.overrides(given))


def shared_out(samples: int, most: int, shortest: int = _SHORTEST_SHARE) -> dict[str, int]:
    """Among as many worlds as take an equal share of an update's samples that is long enough for its returns."""
    count = max(count for count in range(1, max(min(most, samples // shortest), 1) + 1) if samples % count == 0)
    return {"n_envs": count, "n_steps": math.ceil(samples / count)}
