"""Turns the constructor's arguments and the environment into a resolved `Recipe`."""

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
from curvrl.envs.multiagent.roster import copy_count
from curvrl.envs.worlds.normalisers import bypass_normalisers
from curvrl.errors import require, require_choice
from curvrl.providers import Provider
from curvrl.providers.registry import describe

_MIN_STEPS_PER_ENV = 128  # the fewest steps per environment in one update, when the agent splits `n_steps`
#: HerReplayBuffer's arguments, and the setting that each becomes. None is for one that is accepted but sets nothing.
_HER_ARGUMENTS = {
    "n_sampled_goal": "relabelled_goals",
    "goal_selection_strategy": None,
    "copy_info_dict": None,
    "handle_timeout_termination": None,
}


#: Arguments of SB3's other algorithms that have no meaning here, and what to write instead.
_UNSUPPORTED = {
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
_UNSUPPORTED_POLICY_KWARGS = {"clip_mean": "leave it out", "n_quantiles": "leave it out"}


def checked_learner_class(learner_class: Any) -> type[OffPolicyLearner] | None:
    is_learner = isinstance(learner_class, type) and issubclass(learner_class, OffPolicyLearner)
    require(
        learner_class is None or is_learner,
        "learner_class must be a subclass of curvrl.agents.algorithms.OffPolicyLearner.",
    )
    return learner_class


def split_policy_kwargs(
    policy_kwargs: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `policy_kwargs` into the arguments of the policy's class, and the settings that SAC passes there."""
    remaining = dict(policy_kwargs)
    _refuse(
        {f"policy_kwargs' {name}": advice for name, advice in _UNSUPPORTED_POLICY_KWARGS.items() if name in remaining}
    )
    moved: dict[str, Any] = {name: remaining.pop(name) for name in ("n_critics", "use_sde") if name in remaining}
    for name in moved:
        require(settings.get(name) is None, f"{name} is given twice, also in policy_kwargs.")
    return remaining, moved


def to_settings(arguments: Mapping[str, Any], n_envs: int) -> dict[str, Any]:
    """Translate SB3's arguments into the recipe's settings. `n_envs` is the number of environments the user sees."""
    settings = dict(arguments)
    _translate_other_algorithms_arguments(settings, n_envs)
    options = dict(settings.get("provider_options") or {})
    for short, name in (("cg_damping", "damping"), ("cg_max_steps", "max_steps")):
        if (value := settings.pop(short, None)) is not None:
            require(name not in options, f"The provider's {name} is given twice.")
            settings["provider_options"] = options = options | {name: value}
    for name in PROVIDERS:
        if settings.get(name) is not None:
            settings[name] = provider_name(settings[name])
    if settings.get("replay_buffer_kwargs") is None:  # SB3's default
        settings.pop("replay_buffer_kwargs", None)
    if "buffer_size" in settings:
        settings["replay_size"] = settings.pop("buffer_size")
    if (buffer_class := settings.pop("replay_buffer_class", None)) is not None:
        require(
            getattr(buffer_class, "__name__", buffer_class) == "HerReplayBuffer",
            "replay_buffer_class can only be HerReplayBuffer.",
        )
        for name, value in (settings.pop("replay_buffer_kwargs", None) or {}).items():
            require_choice("entry of replay_buffer_kwargs", name, _HER_ARGUMENTS)
            is_supported = name != "goal_selection_strategy" or str(getattr(value, "name", value)).lower() == "future"
            require(
                is_supported, 'Goals are drawn from later in the episode, so goal_selection_strategy must be "future".'
            )
            if setting := _HER_ARGUMENTS[name]:
                settings[setting] = value
        settings.setdefault("gradient", "pathwise")
    return settings


def _translate_other_algorithms_arguments(settings: dict[str, Any], n_envs: int) -> None:
    """Translate in place the arguments of SAC, DQN and PPO that apply here, and refuse all others in one message."""
    unused = {name: settings.pop(name) for name in _UNSUPPORTED if name in settings}
    refused = {name: _UNSUPPORTED[name] for name, value in unused.items() if value is not None and value is not False}
    for name in ("ent_coef", "target_entropy"):  # the off-policy learner always adapts the entropy's coefficient
        if isinstance(value := settings.get(name), str) and value.startswith("auto"):
            del settings[name]
    if settings.keys() & {"train_freq", "gradient_steps"}:
        _translate_train_freq(settings, n_envs)
    _refuse(refused)


def _translate_train_freq(settings: dict[str, Any], n_envs: int) -> None:
    episodes = settings.get("episodes_per_update")
    require(not episodes or "train_freq" not in settings, "episodes_per_update and train_freq say the same. Give one.")
    train_freq = settings.pop("train_freq", (episodes, "episode") if episodes else 1)
    count, unit = train_freq if isinstance(train_freq, tuple | list) else (train_freq, "step")
    unit = getattr(unit, "value", unit)
    require(
        isinstance(count, int) and count >= 1 and unit in ("step", "episode"),
        f'train_freq must be a positive number of steps, or such as (1, "episode"), not {train_freq!r}.',
    )
    if unit == "episode":
        settings["episodes_per_update"] = count
        if "gradient_steps" not in settings:
            return
    gradient_steps = settings.pop("gradient_steps", 1)
    is_count = isinstance(gradient_steps, int) and (gradient_steps >= 1 or gradient_steps == -1)
    require(is_count, f"gradient_steps must be positive, or -1 for one a step, not {gradient_steps!r}.")
    require(settings.get("update_ratio") is None, "update_ratio and gradient_steps say the same. Give one.")
    require(
        unit == "step" or gradient_steps == -1,
        "With train_freq in episodes, gradient_steps can only be -1. Give update_ratio in its place: "
        "the gradient steps of an update, over the steps of its episodes.",
    )
    settings["update_ratio"] = 1.0 if gradient_steps == -1 else gradient_steps / (count * n_envs)


def _refuse(advice: Mapping[str, str]) -> None:
    listed = "; ".join(f"{name} ({instead})" for name, instead in advice.items())
    require(not advice, f"These arguments have no meaning for a natural step: {listed}.")


def provider_name(provider: Any) -> str:
    """Return the registered name of a provider, or `module:Class` for an instance that has none."""
    require(
        isinstance(provider, str | Provider),
        f"A provider is a name, 'module:Class' or an instance of curvrl.providers.Provider, not {provider!r}.",
    )
    if isinstance(provider, str):
        return provider
    return (describe(provider) or [f"{type(provider).__module__}:{type(provider).__qualname__}"])[0]


def resolve(given: dict[str, Any], blueprint: Blueprint, task: rules.Task, env: VecEnv) -> Recipe:
    """Complete the `given` settings from the policy, the task and the environment with its wrappers."""
    chosen = given | blueprint.overrides(given)
    may_use_env_preset = "preset" not in given and given.get("gradient") != "pathwise"
    if may_use_env_preset and (preset := env.unwrapped.metadata.get("curvrl_preset")):
        chosen = {"preset": preset, "gradient": "score"} | chosen
    chosen["gradient"], explanation = rules.choose_gradient(chosen, task)
    if explanation:
        print(explanation, file=sys.stderr)
    if chosen.get("episodes_per_update") and OwnEnv.behind(env):
        chosen.setdefault("n_envs", 1)
    if OwnEnv.behind(env) is None:
        n_copies = copy_count(env)
        n_envs = chosen.setdefault("n_envs", n_copies)
        require(n_envs == n_copies, f"n_envs is {n_envs}, but the environment has {n_copies}. Leave it out.")
    elif "n_steps" in given and "n_envs" not in chosen:  # n_steps is the total, since SB3 would make one environment
        default_recipe = rules.resolve(chosen | {"n_steps": None}, task)
        chosen |= split_samples(
            given["n_steps"], default_recipe.n_envs, min(default_recipe.n_steps or 1, _MIN_STEPS_PER_ENV)
        )
    values = dict(rules.resolve(chosen, task))
    if values["normalize_observations"] is None and ("normalize" in given or not values["normalize"]):
        values["normalize_observations"] = values["normalize"]
    vec_normalize = unwrap_vec_normalize(env)
    bypassed = bypass_normalisers(env)
    if "observations" in bypassed:
        values["normalize_observations"] = True
    if "rewards" in bypassed:
        values["normalize"] = True
    if vec_normalize and vec_normalize.norm_obs:
        values["normalize_observations"] = False
    if vec_normalize and vec_normalize.norm_reward:
        values["normalize"] = False
    return Recipe.parse(values | blueprint.overrides(given))


def split_samples(samples: int, max_envs: int, min_steps: int = _MIN_STEPS_PER_ENV) -> dict[str, int]:
    """Split an update's samples evenly among as many environments as possible, up to `max_envs`.

    Each gets at least `min_steps` steps where there are that many, so that its rollout is long enough for its returns.
    """
    upper_bound = max(min(max_envs, samples // min_steps), 1)
    n_envs = max(count for count in range(1, upper_bound + 1) if samples % count == 0)
    return {"n_envs": n_envs, "n_steps": math.ceil(samples / n_envs)}
