"""From what the user gives, and the environment, to a trainer."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.policy.building import Blueprint
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.settings import Recipe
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


def settings_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """SB3's spellings as the recipe's."""
    settings = dict(arguments)
    options = dict(settings.get("provider_options") or {})
    for short, name in (("cg_damping", "damping"), ("cg_max_steps", "max_steps")):
        if (value := settings.pop(short, None)) is not None:
            require(name not in options, f"The provider's {name} is given twice.")
            settings["provider_options"] = options = options | {name: value}
    if "provider" in settings:
        settings["provider"] = provider_name(settings["provider"])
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
    outer, bypassed = unwrap_vec_normalize(env), bypass_normalisers(env)
    values |= {"normalize_observations": True} if "observations" in bypassed else {}
    values |= {"normalize": True} if "rewards" in bypassed else {}
    values |= {"normalize_observations": False} if outer and outer.norm_obs else {}
    values |= {"normalize": False} if outer and outer.norm_reward else {}
    return Recipe.parse(values | blueprint.overrides(given))


def shared_out(samples: int, most: int, shortest: int = _SHORTEST_SHARE) -> dict[str, int]:
    """Among as many worlds as take an equal share of an update's samples that is long enough for its returns."""
    count = max(count for count in range(1, max(min(most, samples // shortest), 1) + 1) if samples % count == 0)
    return {"n_envs": count, "n_steps": math.ceil(samples / count)}
