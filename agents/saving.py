"""An agent in its two containers, SB3's zip and our checkpoint, and what older ones leave unsaid."""

import copy
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.torch_layers import NatureCNN

from curvrl.agents import choices, normaliser, presets
from curvrl.agents.checkpoint import FORMAT_VERSION, LATEST, is_saved_model, read_checkpoint
from curvrl.agents.own_env import environment
from curvrl.agents.policy import set_critic_activation
from curvrl.agents.recipe import RELEASE_1, Recipe
from curvrl.agents.support import channels_first, decode_space, each_part, policy_name
from curvrl.common.files import atomic_write
from curvrl.envs.source import Source
from curvrl.errors import UserError, require, require_choice
from curvrl.providers.base import to_device
from curvrl.providers.registry import describe

if TYPE_CHECKING:
    from curvrl.agents.agent import Agent

A = TypeVar("A", bound="Agent")
_BUILT_IN = {"n_envs", "gradient", "normalize", "normalize_observations", "actor_layers", "critic_layers", "use_sde"}
_BEYOND_SB3 = (
    "critic",
    "provider",
    "returns",
    "course",
    "horizon",
    "masked",
)  # the parts of the state that SB3's own fields do not hold


def save_zip(agent: "Agent", path: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    state, saved = agent.state_dict(), copy.copy(agent)
    # A provider goes by name where it has one; only the user's own instance is pickled.
    name, options = describe(agent.provider) or (agent._provider_path or agent.provider, agent.provider_options)
    vars(saved).update(provider=name, provider_options=options)
    rest = to_device({part: state[part] for part in _BEYOND_SB3}, torch.device("cpu"))
    vars(saved)["_state"] = SimpleNamespace(**rest)  # a dictionary might go through JSON, which changes keys
    if outer := agent.get_vec_normalize_env():
        saved._outer_statistics = normaliser.statistics_of(outer, agent.observation_space)
    if isinstance(path, io.BufferedIOBase):
        return BaseAlgorithm.save(saved, path, exclude, include)
    target = Path(path) if Path(path).suffix else Path(f"{path}.zip")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        assert isinstance(file, io.BufferedIOBase)
        BaseAlgorithm.save(saved, file, exclude, include)


def load(
    kind: type[A],
    path: Any,
    env: Any,
    device: Any,
    custom_objects: dict[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    changes: dict[str, Any],
) -> A:
    require("preset" not in changes, "A saved agent has all its settings. Give a new one its weights: set_parameters.")
    if not _is_zip(path):
        replaced = {name: value for name, value in (custom_objects or {}).items() if name in Recipe.model_fields}
        agent = from_checkpoint(kind, _checkpoint_at(path), device, replaced | changes)
        if agent.replay is not None:
            agent.replay.load(Path(path) if Path(path).is_dir() else Path(path).parent)
    else:
        agent = _from_zip(kind, path, env, device, custom_objects, print_system_info, force_reset, changes)
    if env is not None and agent.env is None:
        agent.set_env(env, force_reset)
        agent.env.seed(None if agent.seed is None else agent._entropy)  # type: ignore[attr-defined]
    return agent


def from_checkpoint(kind: type[A], checkpoint: dict[str, Any], device: Any, changes: dict[str, Any]) -> A:
    """An agent that makes the run's environment when it first needs it. Format 1 needs it now, for the spaces."""
    config = {**RELEASE_1, "normalize_observations": checkpoint["config"]["normalize"], **checkpoint["config"]}
    source = Source.from_file(checkpoint["config"])
    if "spaces" in checkpoint["agent"]:
        observations, actions = map(decode_space, checkpoint["agent"]["spaces"])
    else:
        with closing(source.one()) as env:
            observations, actions = env.observation_space, env.action_space
    recipe = Recipe.parse({name: config[name] for name in Recipe.model_fields})
    agent = kind(policy_name(observations), None, seed=config["seed"], device=device, _init_setup_model=False)
    vars(agent).update(choices.attributes(recipe, makes_worlds=True))
    for name in changes.keys() - {"cg_damping", "cg_max_steps"}:
        require_choice("setting", name, [name for name in vars(agent) if name[0] != "_"])
    agent.observation_space, agent.action_space = each_part(channels_first, observations), actions
    agent._env_space, agent._source, agent._run = observations, source, config
    vars(agent).update(_changed(vars(agent), changes))
    agent._setup_model()
    state = upgraded_state(checkpoint)
    agent.load_state_dict({**state, "provider": agent.state_dict()["provider"]} if "provider" in changes else state)
    return agent


def parameters_in(path: Any, device: Any) -> dict[str, Any]:
    """A file's weights and optimizer."""
    if _is_zip(path):
        with _opened(path) as archive:
            archive.getinfo("data")
            return load_from_zip_file(path, load_data=False, device=device)[1]
    state = upgraded_state(_checkpoint_at(path))
    return {"policy": state["policy"], "policy.optimizer": state["critic_optimizer"]}


def take_critic_activation(path: Any, agent: "Agent") -> None:
    """The one that the file's weights were trained with."""
    if _is_zip(path):
        with _opened(path) as archive:
            activation = json.loads(archive.read("data")).get("critic_activation")
    else:
        activation = _checkpoint_at(path)["config"]["critic_activation"]
    if agent.recipe.gradient == "score":
        set_critic_activation(agent.policy, activation)
        vars(agent)["critic_activation"] = activation


def upgraded_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = dict(checkpoint["agent"])
    if (statistics := state.pop("statistics", None)) is not None:  # format 1 kept them beside the policy
        observed = [part for name, part in statistics.items() if name != "returns"]
        if observed:
            mean, var = (np.concatenate([np.ravel(part[column]) for part in observed]) for column in (0, 1))
            state["policy"] = state["policy"] | normaliser.in_policy(normaliser.statistics(mean, var, observed[0][2]))
        episodes = [{"r": total, "l": length} for total, length in state["episodes"]]
        state |= {
            "returns": statistics.get("returns"),
            "course": {},
            "critic": {},
            "masked": False,
            "episodes": episodes,
        }
    return {**state, "steps": checkpoint["steps"]}


def take_raw_observations(agent: "Agent", path: Path) -> None:
    """Move the statistics of the VecNormalize that a saved model was trained in to the inside of its policy."""
    statistics = agent._outer_statistics
    require(
        statistics is not None,
        f"{path} was trained inside a VecNormalize whose statistics it lacks. If that normalises every vector and no "
        "image, this adds them: TRPO.load(path, VecNormalize.load(statistics, env)).save(new_path)",
    )
    if statistics:
        if agent.acting.normaliser is None:
            normaliser.attach(agent.policy)
        agent.policy.load_state_dict(normaliser.in_policy(statistics), strict=False)
        vars(agent).update(normalize_observations=True, _outer_statistics={})


def _is_zip(path: Any) -> bool:
    return isinstance(path, io.BufferedIOBase) or is_saved_model(Path(path))


def _checkpoint_at(path: str | Path) -> dict[str, Any]:
    return read_checkpoint(Path(path) / LATEST if Path(path).is_dir() else Path(path))


@contextmanager
def _opened(path: Any) -> Iterator[zipfile.ZipFile]:
    is_whole_name = isinstance(path, io.BufferedIOBase) or Path(path).is_file()
    try:
        with zipfile.ZipFile(path if is_whole_name else f"{path}.zip") as archive:
            yield archive
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is no saved model or checkpoint.") from error


def _from_zip(
    kind: type[A],
    path: Any,
    env: Any,
    device: Any,
    custom_objects: dict[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    changes: dict[str, Any],
) -> A:
    with _opened(path) as archive:
        require(archive.testzip() is None and archive.getinfo("data"), "damaged")
    data = load_from_zip_file(path, device="cpu", custom_objects=custom_objects)[0] or {}
    require(
        "gae_lambda" in data, f"{path} holds no on-policy model. curvrl opens its own, and PPO's, A2C's and TRPO's."
    )
    version = data.get("_format_version", 1)
    require(
        version <= FORMAT_VERSION, f"{path} is in format {version}, from a newer curvrl. Upgrade curvrl to load it."
    )
    filled = (
        _unsaid_in_zip(data) if version == 1 else {name: RELEASE_1[name] for name in RELEASE_1.keys() - data.keys()}
    )
    of_provider = ("provider", "provider_options", "cg_damping", "cg_max_steps") if "provider" in changes else ()
    filled |= _changed(data | filled, {name: value for name, value in changes.items() if name not in of_provider})
    # Where worlds count as one environment, set_env shares out the update's samples afterwards.
    env = None if env is None or isinstance(env, str) or data.get("_own_worlds") else environment(env)
    load_as_sb3: Any = BaseAlgorithm.load.__func__  # type: ignore[attr-defined]
    agent = load_as_sb3(kind, path, env, device, custom_objects, print_system_info, force_reset, **filled)
    state = agent.state_dict() | vars(vars(agent).pop("_state", SimpleNamespace()))
    agent.load_state_dict(state)
    if "provider" in changes:
        vars(agent).update(_changed(vars(agent), changes))
        agent._setup_provider()
    return agent


def _unsaid_in_zip(data: dict[str, Any]) -> dict[str, Any]:
    """For format 1 and for SB3's own algorithms."""
    extractor = choices.extractor_of(data["policy_class"], data["policy_kwargs"])
    layers = () if extractor is NatureCNN else (64, 64)
    values = {
        **RELEASE_1,
        "actor_layers": layers,
        "critic_layers": layers,
        "log_std_init": -0.5 * (not data["use_sde"]),
    }
    filled = {name: value for name, value in values.items() if name not in data}
    provider = data.get("provider", RELEASE_1["provider"])
    by_rule = presets.provider_options(choices.provider_name(provider), data["action_space"])
    options = choices.provider_options(data.get("provider_options"), data.get("cg_damping"), data.get("cg_max_steps"))
    return filled | {
        "gamma": data.get("_first_gamma", data["gamma"]),
        "target_kl": data.get("target_kl") or 0.01 * presets.action_count(data["action_space"]),
        "provider_options": by_rule | options,
        "_outer_statistics": {} if data.get("_last_original_obs") is None else None,
        "_env_space": data["observation_space"],
        "_format_version": FORMAT_VERSION,
    }


def _changed(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` as attributes. The options of a provider that is replaced go with it."""
    changes = {"final_gamma": None, **changes} if "gamma" in changes else dict(changes)
    if changes.keys() & presets.OF_THE_HORIZON:
        changes.setdefault("adapt_horizon", False)
    for name in changes.keys() & _BUILT_IN:
        require(changes[name] == saved[name], f"A saved agent keeps its {name}. For another, make a new agent.")
    short = (changes.pop(name, None) for name in ("cg_damping", "cg_max_steps"))
    options, before = choices.provider_options(changes.get("provider_options"), *short), saved["provider_options"]
    if "provider" in changes:
        before = presets.provider_options(choices.provider_name(changes["provider"]), saved["action_space"])
    return changes | {"provider_options": before | options}
