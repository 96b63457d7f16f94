"""Run folders, checkpoints, our zips and SB3's, all read as one document and written from one."""

import io
import itertools
import math
import pickle
from collections.abc import Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from gymnasium import spaces

from curvrl.agents.files.archive import Pickled, checked_zip, damage_named, read_archive, write_archive
from curvrl.agents.files.migrate import FORMAT, migrate
from curvrl.agents.files.sb3_zip import read_sb3_zip
from curvrl.agents.policy.spaces import channels_first, decode_space, encode_space, fits_cnn
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.sb3.algorithm import Algorithm, Surroundings
from curvrl.agents.sb3.arguments import provider_name
from curvrl.common.files import atomic_write
from curvrl.envs.source import Source
from curvrl.errors import UserError, require
from curvrl.providers import Provider
from curvrl.providers.registry import BUILT_IN, describe

A = TypeVar("A", bound=Algorithm)
LATEST = "latest.ckpt"
_PROMISING_NO_PICKLE = (".ckpt", ".npz", ".safetensors")
_ARGUMENTS = ("policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")
_ATTRIBUTES = ("verbose", "tensorboard_log", "planned_steps", "_stats_window_size")
_MOST_SAMPLES = 2**24  # in one update


def locate(path: Any) -> Any:
    """The file that a name means. SB3 adds `.zip` to a name that has no suffix."""
    if isinstance(path, io.IOBase):
        return path
    names = Path(path) / LATEST, Path(path), Path(f"{path}.zip")
    if (found := next((name for name in names if name.is_file()), None)) is None:
        raise MissingFile(f"There is no checkpoint, run folder or saved model {path}.")
    return found


class MissingFile(UserError, FileNotFoundError):
    """SB3's callers catch the second."""


def read_document(path: Any, env: Any = None) -> dict[str, Any]:
    """In today's format, and with nothing run that it names. Only a checkpoint of format 1 needs its environment."""

    def spaces_of(config: dict[str, Any]) -> list[Any]:
        is_made = hasattr(env, "observation_space")
        with (
            nullcontext(env)
            if is_made
            else closing(Source.from_file(config, path).with_typed({"env": env} if env else {}).one()) as own
        ):
            return [
                encode_space(getattr(own, f"single_{kind}", None) or getattr(own, kind))
                for kind in ("observation_space", "action_space")
            ]

    path = locate(path)
    with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file, damage_named(path):
        archive = checked_zip(file)
        if "tree.npy" in archive.namelist():
            version, document = read_archive(archive)
            newest = version
        else:
            archive.getinfo("data")
            require(
                may_pickle(path),
                f"{path} is a zip of SB3's, which holds pickles, and not the checkpoint that its name says.",
            )
            version = None
            document = read_sb3_zip(archive)
            newest = document.get("_format_version", 1)
        require(newest <= FORMAT, f"{path} is in format {newest}, from a newer curvrl. Upgrade curvrl to read it.")
        require(may_pickle(path) or not pickles_in(document), f"{path} holds a pickle, which a checkpoint never does.")
        document = migrate(version, document, spaces_of)
        _check_sizes(document)
    return document


def write_checkpoint(path: Path, agent: Algorithm, config: dict[str, Any], **run: Any) -> None:
    with atomic_write(path) as file:
        write_archive(file, FORMAT, {**run, "config": config, "agent": agent.state_dict() | {"steps": run["steps"]}})


def write_model(agent: Algorithm, path: Any, exclude: Iterable[str], include: Iterable[str]) -> None:
    """Only what is the user's own goes in as a pickle."""
    left_out = {*exclude, *agent._excluded_save_params()} - {*include}
    names = [*_ATTRIBUTES, *(name for name in vars(agent) if name not in agent._own_attributes), *include]
    model = {name: getattr(agent, name) for name in _ARGUMENTS} | {
        "policy_class": agent._policy,
        "makes_worlds": agent._makes_worlds,
        "learner_class": agent.learner_class,
        "critic_heads": dict(agent._blueprint.critic_heads),
    }
    model["attributes"] = {name: getattr(agent, name) for name in names if name not in left_out and name != "policy"}
    config = dict(agent.recipe) | {"seed": agent.seed}
    if not (describe(agent.provider) or isinstance(agent._provider, str)):
        config["provider"] = agent.provider
    if agent._critic_provider and not describe(agent._critic_provider):
        config["critic_provider"] = agent._critic_provider
    document = {"config": config, "agent": agent.state_dict(), "model": model}
    if isinstance(path, io.IOBase):
        return write_archive(path, FORMAT, document, may_pickle=True)  # type: ignore[arg-type]
    target = Path(path) if Path(path).suffix else Path(f"{path}.zip")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        write_archive(file, FORMAT, document, may_pickle(target))


def restore(kind: type[A], document: dict[str, Any], path: Any, device: Any, keeps_provider: bool = True) -> A:
    """The agent, with no environment yet. That of a run is made when it is first needed."""
    config = document["config"]
    state = document["agent"]
    model = document.get("model") or {}
    with damage_named(path):
        raw, actions = map(decode_space, state["spaces"])
        name = model.get("policy_class") or ("CnnPolicy" if fits_cnn(raw) else "MlpPolicy")
        agent = kind(policy=name, env=None, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        provider = config["provider"] if keeps_provider else "cg"
        values = {name: config[name] for name in Recipe.model_fields if name in config}
        values["provider"] = provider_name(provider)
        if isinstance(values.get("critic_provider"), Provider):
            agent._critic_provider = values["critic_provider"]
            values["critic_provider"] = provider_name(values["critic_provider"])
        agent.learner_class = model.get("learner_class")
        agent._critic_heads = model.get("critic_heads")
        recipe = Recipe.parse(values if keeps_provider else values | {"provider_options": {}})
        vars(agent).update({name: model[name] for name in _ARGUMENTS if model.get(name)}, **model.get("attributes", {}))
        around = dict(state["surroundings"])
        if around.get("actions") and "space" in around["actions"]:
            around["actions"] = around["actions"] | {"space": decode_space(around["actions"]["space"])}
        turned = {key: channels_first(part) for key, part in raw.items()} if isinstance(raw, spaces.Dict) else None
        agent.observation_space = channels_first(raw) if turned is None else spaces.Dict(list(turned.items()))
        agent.action_space, agent.surroundings, agent.seed = actions, Surroundings(raw, **around), config.get("seed")
        agent._makes_worlds = model.get("makes_worlds", True)
        agent._provider = provider
        agent._saved_recipe = recipe
        agent.n_envs, env = 1 if agent._makes_worlds else recipe.n_envs, vars(agent).pop("env")
        agent.env = None
        agent._given = {}
        agent._setup_model()
        saved = state["provider"] if keeps_provider else None
        agent._load_state(state | {"provider": saved or agent.trainer.natural_step.state_dict()})
        if "env" in config:
            agent.source = Source.from_file(config, path if isinstance(path, Path) else None)
            agent._run = config
        if not all(own.isfinite().all() for own in agent.policy.parameters()):
            raise ValueError("Its weights are not finite.")
    if env is not None:  # it was saved with include=["env"]
        agent.set_env(env)
    return agent


def for_acting(kind: type[A], path: Any, may_stack: bool = False) -> A:
    """An agent that takes raw observations, for which nothing that the file names has been imported or run.

    If it `may_stack`, the statistics of a VecNormalize beneath other wrappers stay outside, where export can use them.
    """
    path = locate(path)
    document = without_training_code(read_document(path))
    config = document["config"]
    model = document.get("model") or {}
    config |= {name: 0.01 for name in ("learning_rate", "target_kl") if isinstance(config.get(name), Pickled)}
    model |= {"attributes": {}, "rollout_buffer_class": None, "rollout_buffer_kwargs": None}
    for own in pickles_in(model):
        raise UserError(
            f"{path} holds a class of its maker's ({own.kind}), and rebuilding that pickle can run any code.\n"
            "If you trust the file, open it in Python with TRPO.load, and evaluate or export it there."
        )
    agent = restore(kind, document, path, "cpu", keeps_provider=False)
    if (outer := agent.surroundings.outer) and not (may_stack and outer["frames"] != 1):
        agent.take_statistics(outer)
    return agent


def without_training_code(document: dict[str, Any]) -> dict[str, Any]:
    """The same networks, without a learner or a critic's provider of the user's, which only training needs."""
    if document.get("model"):
        document["model"]["learner_class"] = None
    if document["config"].get("critic_provider") not in (None, *BUILT_IN):
        document["config"] |= {"critic_provider": "adam", "critic_provider_options": {}}
        document["agent"]["critic_optimizer"] = {}
    return document


def pickles_in(node: Any) -> list[Pickled]:
    inner = node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    return [node] if isinstance(node, Pickled) else [own for part in inner for own in pickles_in(part)]


def unpickled(node: Any) -> Any:
    if not pickles_in(node):
        return node
    if isinstance(node, dict):
        return {key: unpickled(part) for key, part in node.items()}
    return pickle.loads(node.data) if isinstance(node, Pickled) else type(node)(map(unpickled, node))


def may_pickle(path: Any) -> bool:
    return not isinstance(path, Path) or path.suffix.lower() not in _PROMISING_NO_PICKLE


def _check_sizes(document: dict[str, Any]) -> None:
    """The networks are made before their weights are read, so the config must not ask for more than the file holds."""
    config = document["config"]
    state = document["agent"]
    model = document.get("model") or {}
    held = sum(own.numel() for own in state["policy"].values())
    arguments = model.get("policy_kwargs") or {}
    if (
        isinstance(arguments, Pickled)
        or pickles_in(model.get("policy_class"))
        or "features_extractor_class" in arguments
    ):
        return
    observations, actions = map(decode_space, state["spaces"])
    layers = arguments.get("net_arch", [config.get("actor_layers") or (), config.get("critic_layers") or ()])
    layers = (
        layers.values() if isinstance(layers, dict) else [layers] if layers and isinstance(layers[0], int) else layers
    )
    sizes = [sum(a * b for a, b in itertools.pairwise([1, *own])) for own in layers if not isinstance(own, dict)]
    sizes += [
        spaces.flatdim(actions),
        config.get("n_critics") or 1,
        sum((model.get("critic_heads") or {}).values()),
        arguments.get("lstm_hidden_size", config.get("memory", 0)) ** 2,
    ]
    sizes += [spaces.flatdim(observations) / (1000 if any(own.ndim == 4 for own in state["policy"].values()) else 1)]
    if max(sizes) > held or math.prod(config.get(name) or 1 for name in ("n_envs", "n_steps")) > _MOST_SAMPLES:
        raise ValueError("Its config does not fit its weights.")
