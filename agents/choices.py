"""What the recipe makes of the user's arguments, environment and policy class."""

import inspect
from typing import Any

from gymnasium import spaces, wrappers
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents import presets
from curvrl.agents.own_env import OwnEnv, world_count
from curvrl.agents.policy import ALIASES, Policy, has_stock_constructor
from curvrl.agents.recipe import Recipe
from curvrl.agents.support import has_images
from curvrl.errors import require
from curvrl.providers import Provider

#: The policy argument that each of these settings becomes.
_POLICY_ARGUMENTS = {
    "actor_layers": "net_arch",
    "critic_layers": "net_arch",
    "actor_activation": "activation_fn",
    "log_std_init": "log_std_init",
    "critic_weight_decay": "optimizer_kwargs",
}


def given_recipe(settings: dict[str, Any], **short_options: Any) -> Recipe:
    options = provider_options(settings.get("provider_options"), **short_options)
    return Recipe.parse({**settings, "provider": provider_name(settings["provider"]), "provider_options": options})


def provider_options(given: Any, cg_damping: float | None = None, cg_max_steps: int | None = None) -> dict[str, Any]:
    """With sb3-contrib's two arguments among them."""
    options = dict(given or {})
    for name, value in (("damping", cg_damping), ("max_steps", cg_max_steps)):
        if value is not None:
            require(name not in options, f"The provider's {name} is given twice.")
            options[name] = value
    return options


def provider_name(provider: Any) -> str:
    require(
        isinstance(provider, str | Provider),
        f"A provider is a name, 'module:Class' or an instance of curvrl.providers.Provider, not {provider!r}.",
    )
    return provider if isinstance(provider, str) else f"{type(provider).__module__}:{type(provider).__qualname__}"


def resolve(
    recipe: Recipe, env: VecEnv, policy_class: type, policy_kwargs: dict[str, Any], buffer_class: type | None
) -> Recipe:
    given, is_stock = recipe.given(), has_stock_constructor(policy_class)
    for name in given.keys() & _POLICY_ARGUMENTS.keys():
        argument = _POLICY_ARGUMENTS[name]
        require(argument not in policy_kwargs, f"{name} and policy_kwargs' {argument} say the same. Give one.")
        require(is_stock, f"{policy_class.__name__} has its own constructor, so give {name} in policy_kwargs.")
    own_preset = env.unwrapped.metadata.get("curvrl_preset") if recipe.gradient != "pathwise" else None
    chosen = {"preset": own_preset, **given}

    if OwnEnv.behind(env) is None:
        n_envs = chosen.setdefault("n_envs", env.num_envs)
        require(n_envs == env.num_envs, f"n_envs is {n_envs}, but the environment has {env.num_envs}. Leave it out.")
    elif "n_steps" in given and "n_envs" not in given:  # as for the one environment that SB3 would make
        count = world_count(given["n_steps"], Recipe.parse(chosen).resolved(env.action_space).n_envs)
        chosen |= {"n_envs": count, "n_steps": given["n_steps"] // count}

    extractor = extractor_of(policy_class, policy_kwargs)
    is_mlp = policy_class is ALIASES["MlpPolicy"] and extractor is FlattenExtractor
    is_vector = isinstance(env.observation_space, spaces.Box) and not has_images(env.observation_space)
    is_untouched = not (policy_kwargs or buffer_class or _is_normalised(env))
    can_replay = is_mlp and is_vector and is_untouched
    inputs = spaces.flatdim(env.observation_space) if is_vector else 0
    values = dict(Recipe.parse(chosen).resolved(env.action_space, extractor is NatureCNN, can_replay, inputs))
    if "log_std_init" in policy_kwargs or not is_stock:
        values["adapt_noise"] = given.get("adapt_noise", False)
    if values["normalize_observations"] and not (given.get("normalize") or given.get("normalize_observations")):
        values["normalize_observations"] = None  # that depends on the extractor which the policy turns out to have
    if _is_wrapped(env, wrappers.NormalizeObservation):
        values["normalize_observations"] = False
    if _is_wrapped(env, wrappers.NormalizeReward):
        values["normalize"] = False
    if unwrap_vec_normalize(env):
        values |= {"normalize": False, "normalize_observations": False}
    if "critic_activation" not in given and ("activation_fn" in policy_kwargs or not is_stock):
        values["critic_activation"] = None
    if values["gradient"] == "pathwise":
        _check_pathwise(values, env, is_mlp and is_vector)
    return Recipe.parse(values)


def _check_pathwise(values: dict[str, Any], env: VecEnv, is_mlp: bool) -> None:
    other = 'Use gradient="score" (--gradient score).'
    require(isinstance(env.action_space, spaces.Box), f"The pathwise gradient needs a Box of actions. {other}")
    require(is_mlp, f"The pathwise gradient needs MlpPolicy, and observations that are vectors. {other}")
    for name in ("use_sde", "final_std_ratio", "reused_rollouts", "bound_coef"):
        require(not values[name], f"The pathwise gradient has no {name}. Leave it out. Or: {other}")


def spare_noise(
    given: Recipe, recipe: Recipe, actions: Any, policy_class: type, policy_kwargs: dict[str, Any]
) -> float:
    """The part of the first log std that a rule has added for few actions."""
    is_chosen = (
        given.log_std_init is not None or "log_std_init" in policy_kwargs or not has_stock_constructor(policy_class)
    )
    has_other_rule = recipe.preset or recipe.use_sde or recipe.gradient != "score"
    return 0.0 if is_chosen or has_other_rule else presets.spare_noise(actions)


def extractor_of(policy_class: type, policy_kwargs: dict[str, Any]) -> Any:
    default = inspect.signature(policy_class).parameters.get("features_extractor_class")
    return policy_kwargs.get("features_extractor_class", getattr(default, "default", FlattenExtractor))


def attributes(recipe: Recipe, makes_worlds: bool) -> dict[str, Any]:
    """An agent's, for which its own worlds count as one environment."""
    values = {name: getattr(recipe, name) for name in Recipe.model_fields}
    if makes_worlds:
        values |= {"_own_worlds": recipe.n_envs, "n_envs": 1, "n_steps": recipe.n_envs * values["n_steps"]}
    return values


def refuse_second_normaliser(policy: Policy, env: VecEnv) -> None:
    own, outer = policy.normaliser, unwrap_vec_normalize(env)
    if own is None or not ((outer and outer.norm_obs) or _is_wrapped(env, wrappers.NormalizeObservation)):
        return
    require(
        own.count < 1 or own.count.isinf(),
        "This policy has learned to normalise its observations itself. Give it the environment without a normaliser.",
    )
    own.load_state_dict(own.pass_through())


def _is_normalised(env: VecEnv) -> bool:
    """By running statistics, which would leave a replay out of date."""
    kinds = wrappers.NormalizeObservation, wrappers.NormalizeReward
    return unwrap_vec_normalize(env) is not None or any(_is_wrapped(env, kind) for kind in kinds)


def _is_wrapped(env: VecEnv, wrapper: type) -> bool:
    try:
        return any(env.env_is_wrapped(wrapper, [0]))
    except NotImplementedError:  # some simulators' VecEnvs have no environments to ask
        return False
