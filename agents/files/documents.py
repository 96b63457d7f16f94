"""Reads run folders, checkpoints, our zips and SB3's into one form, the document, and writes files from it.

A document is a dict of the `config`, the `agent`'s state and, for a zip, the `model`'s constructor arguments.
It may also have a NumPy copy of the `actor`, which only `load_policy` reads.
"""

import io
import itertools
import math
import pickle
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from gymnasium import spaces

from curvrl.agents.acting.env_properties import EnvProperties
from curvrl.agents.acting.space_codec import decode_space, encode_space
from curvrl.agents.files.archive import (
    FORMAT,
    Pickled,
    checked_zip,
    pickles_in,
    read_archive,
    report_as_damaged,
    write_archive,
)
from curvrl.agents.files.locating import locate, may_pickle
from curvrl.agents.files.migrate import migrate
from curvrl.agents.files.numpy_policy import encode_actor
from curvrl.agents.files.sb3_zip import read_sb3_zip
from curvrl.agents.policy.spaces import channels_first, fits_cnn
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.arguments import provider_name
from curvrl.common.files import atomic_write
from curvrl.envs.source import Source
from curvrl.errors import UserError, require
from curvrl.providers import Provider
from curvrl.providers.registry import BUILT_IN, describe

A = TypeVar("A", bound=Algorithm)
_ARGUMENTS = ("policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")
_ATTRIBUTES = ("verbose", "tensorboard_log", "planned_steps", "_stats_window_size")
_MAX_SAMPLES = 2**24  # in one update


def read_document(path: Any, env: Any = None, for_weights: bool = False) -> dict[str, Any]:
    """Read a file and migrate it to the current format, without running any code that it names.

    Only a checkpoint of format 1 needs its environment, because it lacks the spaces. `for_weights` says that the
    caller does not need the saved policy class.
    """

    def spaces_of(config: dict[str, Any]) -> list[Any]:
        context: AbstractContextManager[Any]
        if hasattr(env, "observation_space"):
            context = nullcontext(env)
        else:
            context = closing(Source.from_file(config, path).with_typed({"env": env} if env else {}).one())
        with context as environment:
            return [
                encode_space(getattr(environment, f"single_{kind}", None) or getattr(environment, kind))
                for kind in ("observation_space", "action_space")
            ]

    path = locate(path)
    with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file, report_as_damaged(path):
        archive = checked_zip(file)
        if "tree.npy" in archive.namelist():
            version, document = read_archive(archive)
            file_format = version
        else:
            archive.getinfo("data")
            require(
                may_pickle(path),
                f"{path} is a zip of SB3's, which holds pickles, and not the checkpoint that its name says.",
            )
            version = None
            document = read_sb3_zip(archive, for_weights)
            file_format = document.get("_format_version", 1)
        require(
            file_format <= FORMAT, f"{path} is in format {file_format}, from a newer curvrl. Upgrade curvrl to read it."
        )
        require(may_pickle(path) or not pickles_in(document), f"{path} holds a pickle, which a checkpoint never does.")
        document = migrate(version, document, spaces_of)
        _check_sizes(document)
    return document


def write_checkpoint(path: Path, agent: Algorithm, config: dict[str, Any], **run: Any) -> None:
    state = agent.state_dict() | {"steps": run["steps"]}
    with atomic_write(path) as file:
        write_archive(file, FORMAT, {**run, "config": config, "agent": state, "actor": _numpy_actor(agent, state)})


def write_model(agent: Algorithm, path: Any, exclude: Iterable[str], include: Iterable[str]) -> None:
    """Write the zip of `Agent.save`. Only the user's own objects are pickled."""
    left_out = {*exclude, *agent._excluded_save_params()} - {*include}
    names = [*_ATTRIBUTES, *(name for name in vars(agent) if name not in agent._own_attributes), *include]
    model = {name: getattr(agent, name) for name in _ARGUMENTS} | {
        "policy_class": agent._policy,
        "makes_worlds": agent._makes_envs,
        "learner_class": agent.learner_class,
        "critic_heads": dict(agent._blueprint.critic_heads),
    }
    model["attributes"] = {name: getattr(agent, name) for name in names if name not in left_out and name != "policy"}
    config = dict(agent.recipe) | {"seed": agent.seed}
    if not (describe(agent.provider) or isinstance(agent._provider, str)):
        config["provider"] = agent.provider
    if agent._critic_provider and not describe(agent._critic_provider):
        config["critic_provider"] = agent._critic_provider
    state = agent.state_dict()
    document = {"config": config, "agent": state, "model": model, "actor": _numpy_actor(agent, state)}
    if isinstance(path, io.IOBase):
        return write_archive(path, FORMAT, document, may_pickle=True)  # type: ignore[arg-type]
    target = Path(path) if Path(path).suffix else Path(f"{path}.zip")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        write_archive(file, FORMAT, document, may_pickle(target))


def restore(agent_class: type[A], document: dict[str, Any], path: Any, device: Any, keeps_provider: bool = True) -> A:
    """Rebuild an agent from a document, without an environment. A run's environment is made on first use."""
    config = document["config"]
    state = document["agent"]
    model = document.get("model") or {}
    with report_as_damaged(path):
        raw_space, action_space = map(decode_space, state["spaces"])
        name = model.get("policy_class") or ("CnnPolicy" if fits_cnn(raw_space) else "MlpPolicy")
        agent = agent_class(policy=name, env=None, device=device, _init_setup_model=False)  # type: ignore[call-arg]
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
        env_properties = dict(state["surroundings"])
        if env_properties.get("actions") and "space" in env_properties["actions"]:
            env_properties["actions"] = env_properties["actions"] | {
                "space": decode_space(env_properties["actions"]["space"])
            }
        if isinstance(raw_space, spaces.Dict):
            agent.observation_space = spaces.Dict([(key, channels_first(part)) for key, part in raw_space.items()])
        else:
            agent.observation_space = channels_first(raw_space)
        agent.action_space = action_space
        agent.env_properties = EnvProperties(raw_space, **env_properties)
        agent.seed = config.get("seed")
        agent._makes_envs = model.get("makes_worlds", True)
        agent._provider = provider
        agent._saved_recipe = recipe
        agent.n_envs = 1 if agent._makes_envs else recipe.n_envs
        env = vars(agent).pop("env")
        agent.env = None
        agent._given = {}
        agent._setup_model()
        provider_state = state["provider"] if keeps_provider else None
        agent._load_state(state | {"provider": provider_state or agent.trainer.natural_step.state_dict()})
        if "env" in config:
            agent.source = Source.from_file(config, path if isinstance(path, Path) else None)
            agent._run = config
        if not all(parameter.isfinite().all() for parameter in agent.policy.parameters()):
            raise ValueError("Its weights are not finite.")
    if env is not None:  # it was saved with include=["env"]
        agent.set_env(env)
    return agent


def load_for_inference(agent_class: type[A], path: Any, may_stack: bool = False) -> A:
    """Load an agent that acts on raw observations, without importing or running anything that the file names.

    With `may_stack`, the statistics of a VecNormalize beneath other wrappers stay outside the policy, for the export.
    """
    path = locate(path)
    document = without_training_code(read_document(path))
    config = document["config"]
    model = document.get("model") or {}
    config |= {name: 0.01 for name in ("learning_rate", "target_kl") if isinstance(config.get(name), Pickled)}
    model |= {"attributes": {}, "rollout_buffer_class": None, "rollout_buffer_kwargs": None}
    for pickled in pickles_in(model):
        raise UserError(
            f"{path} holds a class of its maker's ({pickled.kind}), and rebuilding that pickle can run any code.\n"
            "If you trust the file, open it in Python with TRPO.load, and evaluate or export it there."
        )
    agent = restore(agent_class, document, path, "cpu", keeps_provider=False)
    if (statistics := agent.env_properties.outer) and not (may_stack and statistics["frames"] != 1):
        agent.take_statistics(statistics)
    return agent


def without_training_code(document: dict[str, Any]) -> dict[str, Any]:
    """Remove the user's learner class and critic provider from the document. Only training needs them."""
    if document.get("model"):
        document["model"]["learner_class"] = None
    if document["config"].get("critic_provider") not in (None, *BUILT_IN):
        document["config"] |= {"critic_provider": "adam", "critic_provider_options": {}}
        document["agent"]["critic_optimizer"] = {}
    return document


def unpickled(node: Any) -> Any:
    """Return `node` with every `Pickled` in it unpickled, which can run any code."""
    if not pickles_in(node):
        return node
    if isinstance(node, dict):
        return {key: unpickled(part) for key, part in node.items()}
    return pickle.loads(node.data) if isinstance(node, Pickled) else type(node)(map(unpickled, node))


def _numpy_actor(agent: Algorithm, state: dict[str, Any]) -> dict[str, Any] | None:
    """The copy for `load_policy`. None if NumPy cannot run the policy, or if a VecNormalize stands before it."""
    policy = agent.trainer.policy
    actor = None if state["surroundings"]["outer"] else policy.live_actor.current()
    return None if actor is None else encode_actor(actor, policy.interface)


def _check_sizes(document: dict[str, Any]) -> None:
    """Refuse a config that asks for larger networks than the file holds. They are allocated before they are loaded."""
    config = document["config"]
    state = document["agent"]
    model = document.get("model") or {}
    n_saved_weights = sum(tensor.numel() for tensor in state["policy"].values())
    arguments = model.get("policy_kwargs") or {}
    if (
        isinstance(arguments, Pickled)
        or pickles_in(model.get("policy_class"))
        or "features_extractor_class" in arguments
    ):
        return
    observation_space, action_space = map(decode_space, state["spaces"])
    layers = arguments.get("net_arch", [config.get("actor_layers") or (), config.get("critic_layers") or ()])
    if isinstance(layers, dict):
        layers = layers.values()
    elif layers and isinstance(layers[0], int):  # one list of widths for the actor and the critic
        layers = [layers]
    sizes = [
        sum(n_in * n_out for n_in, n_out in itertools.pairwise([1, *widths]))
        for widths in layers
        if not isinstance(widths, dict)
    ]
    sizes += [
        spaces.flatdim(action_space),
        config.get("n_critics") or 1,
        sum((model.get("critic_heads") or {}).values()),
        arguments.get("lstm_hidden_size", config.get("memory", 0)) ** 2,
    ]
    has_convolutions = any(tensor.ndim == 4 for tensor in state["policy"].values())
    sizes += [spaces.flatdim(observation_space) / (1000 if has_convolutions else 1)]
    if (
        max(sizes) > n_saved_weights
        or math.prod(config.get(name) or 1 for name in ("n_envs", "n_steps")) > _MAX_SAMPLES
    ):
        raise ValueError("Its config does not fit its weights.")
