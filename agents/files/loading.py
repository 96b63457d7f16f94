"""The implementation of an agent's `load`, `set_parameters` and `export`."""

import dataclasses
import operator
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from curvrl.agents.files.archive import pickles_in, report_as_damaged
from curvrl.agents.files.documents import (
    read_document,
    restore,
    unpickled,
    without_training_code,
)
from curvrl.agents.files.locating import locate, may_pickle
from curvrl.agents.files.replay import load_replay
from curvrl.agents.files.transfer import architecture_of, transfer_weights
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.sb3 import vec_normalize
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.own_env import OwnEnv
from curvrl.envs.source import admit_provider
from curvrl.envs.worlds.actions import action_map
from curvrl.envs.worlds.foreign import seed_if_possible
from curvrl.errors import require, require_choice
from curvrl.providers.registry import BUILT_IN

A = TypeVar("A", bound=Algorithm)
_SETTING_NAMES = (*Recipe.model_fields, "cg_damping", "cg_max_steps", "train_freq", "gradient_steps")


def load(agent_class: type[A], path: Any, env: Any, device: Any, replaced: dict[str, Any], given: dict[str, Any]) -> A:
    """Load an agent, and unpickle the user's classes in a zip, which the caller must therefore trust.

    `replaced` is SB3's `custom_objects`: those entries are never unpickled. `given` has settings to change.
    """
    path = locate(path)
    document = read_document(path, env)
    model = document.get("model") or {}
    changes = {name: value for name, value in replaced.items() if name in _SETTING_NAMES} | given
    for part in (model, model.get("attributes", {})):
        part |= {name: replaced[name] for name in part.keys() & replaced.keys()}
    document["config"] |= {name: changes[name] for name in changes.keys() & {"learning_rate", "target_kl"}}
    if "provider" in changes:
        document["config"] |= {"provider": "cg", "provider_options": {}}
    if not (model and may_pickle(path)):  # a checkpoint, which must not run untrusted code
        with report_as_damaged(path):
            admit_provider({"env": ""} | document["config"], path if isinstance(path, Path) else None)
    return load_document(agent_class, unpickled(document), path, env, device, changes)


def load_document(
    agent_class: type[A], document: dict[str, Any], path: Any, env: Any, device: Any, changes: dict[str, Any]
) -> A:
    """Rebuild an agent from a document, apply `changes` to its settings, and load a run's replay buffer."""
    agent = restore(agent_class, document, path, device, keeps_provider="provider" not in changes)
    require(
        changes.pop("policy_kwargs", agent.policy_kwargs) == agent.policy_kwargs,
        "policy_kwargs must equal the saved ones.",
    )
    for name in changes.keys() - {*_SETTING_NAMES}:
        require_choice(
            "setting",
            name,
            [*_SETTING_NAMES, *(attribute for attribute in vars(agent) if attribute[0] != "_"), "planned_steps"],
        )
        setattr(agent, name, changes.pop(name))
    agent.change(changes)
    with report_as_damaged(path):
        total = operator.index(document["agent"]["replayed"])
    if total:
        if "env" in document["config"] and isinstance(path, Path):
            load_replay(agent.trainer, path.parent, total)
        agent._lacks_replay = not len(agent.trainer.buffer) and "env" not in document["config"]
    if env is not None:
        if isinstance(env, str) and agent.source and agent.source.env == env:
            env = agent.source.with_typed({"env": env})
        agent.set_env(env)
        seed_if_possible(agent.env, None if agent.seed is None else agent.trainer.seed)
    return agent


def set_parameters(agent: Algorithm, given: Any, exact_match: bool) -> None:
    """Load weights from a file, or from a dict in the form of SB3's `get_parameters`."""
    if not isinstance(given, dict):
        path = locate(given)
        document = without_training_code(read_document(path, for_weights=True))
        # The weights need no unpickling: where the file has a pickled class, the agent's own class is used.
        model = document.get("model") or {}
        if document.get("model"):
            agent_arguments = {"policy_class": agent._policy, "policy_kwargs": agent.policy_kwargs}
            document["model"] = {
                name: agent_arguments[name] if pickles_in(model[name]) else model[name] for name in agent_arguments
            }
            document["model"]["critic_heads"] = model.get("critic_heads")
        document["config"] |= {"learning_rate": 0.0, "target_kl": 1.0}
        with torch.random.fork_rng([]):
            donor = restore(
                type(agent),
                document | {"config": document["config"] | {"seed": None}},
                path,
                "cpu",
                keeps_provider=False,
            )
        if donor.env_properties.outer and (wrapper := agent.get_vec_normalize_env()):
            if donor.env_properties.outer["observations"] is not None:
                vec_normalize.restore_statistics(donor.env_properties.outer, wrapper)
        elif donor.env_properties.outer and donor.env_properties.outer["observations"] is not None:
            donor.take_statistics(donor.env_properties.outer)
        architecture = {
            name: value
            for name, value in architecture_of(donor).items()
            if value is not None and name != "normalize_observations"
        }
        _adopt_architecture(agent, architecture)
        return transfer_weights(donor, agent, needs_all=exact_match)
    parameters = dict(given)
    names = given.get("policy", {})
    require(
        "actor.mu.weight" not in names and "q_net.q_net.0.weight" not in names,
        "These are the weights of an off-policy model of SB3's, which curvrl cannot take. It can imitate that model.",
    )
    if "action_net.weight" in names and (exact_match or "is_fitted" in names or "log_std" in names):
        gradient = "pathwise" if "is_fitted" in names else "score"
        _adopt_architecture(agent, {"gradient": gradient})
        require(
            agent.gradient == gradient,
            f'These weights are of the {gradient} gradient. Make the agent with gradient="{gradient}".',
        )
    # The state of another kind of optimizer is of no use, and torch's would refuse it.
    if "provider" in parameters.get("policy.optimizer", ()) and not agent.critic_provider:
        parameters["policy.optimizer"] = agent.trainer.policy.network.optimizer.state_dict()
    shown_policy = agent._shown_policy
    agent._shown_policy = None
    try:
        BaseAlgorithm.set_parameters(agent, parameters, exact_match)
    finally:
        agent._shown_policy = shown_policy
    agent.trainer.adopt_weights()


def export(agent: Algorithm, path: Path) -> None:
    """Write the agent's policy as ONNX, with a description of its run in the metadata."""
    from curvrl.agents.files.export import export

    policy = agent.trainer.policy
    env_properties = agent.env_properties
    require(
        "unknown" not in (env_properties.actions or {}),
        "This run does not say what its wrappers do to actions. Give its environment: --env, or TRPO.load(path, env).",
    )
    if "unchecked" in (env_properties.actions or {}):
        env_properties = dataclasses.replace(env_properties, actions=_checked_action_map(agent))
    if agent.env is not None:
        robot = env_properties.robot and agent.env.get_attr("metadata", 0)[0]["curvrl_robot"]
        env_properties = dataclasses.replace(env_properties, outer=vec_normalize.statistics_of(agent.env), robot=robot)
    if policy.network.device.type != "cpu":  # a GPU's convolutions are not exact enough for the export's check
        policy = agent._blueprint.build(agent.trainer.recipe, policy.network.log_std_init, torch.device("cpu"))
        policy.network.load_state_dict(agent.trainer.policy.network.state_dict())
    own_env = OwnEnv.behind(agent.env)
    run = agent._run
    source = own_env.source if own_env else agent.source
    # Options and paths may be secrets, so nothing goes in that is not named here.
    run_metadata = {
        "algo": run.get("algo", type(agent).__name__.lower()),
        "seed": agent.seed,
        "steps": agent.num_timesteps,
    }
    run_metadata["provider"] = name if (name := run.get("provider", agent.recipe.provider)) in BUILT_IN else None
    if source:
        wrappers = [
            _without_module(next(iter(entry)) if isinstance(entry, dict) else entry) for entry in source.wrappers
        ]
        run_metadata |= {"env": _without_module(source.env), "wrappers": wrappers, "frame_stack": source.frame_stack}
    export(dataclasses.replace(policy, vec_normalize=None), env_properties, path, run_metadata)


def _checked_action_map(agent: Algorithm) -> dict[str, Any] | None:
    """The action map with custom `step` methods checked too, if the agent has its environment or can make it."""
    if agent.env is not None:
        return action_map(agent.env, may_call_step=True)
    if agent.source is not None:
        with closing(agent.source.one()) as env:
            return action_map(env, may_call_step=True)
    return agent.env_properties.actions


def _without_module(text: str) -> str:
    """Drop the module or path from a name of the form `module:name`."""
    return re.sub(r".*:", "", text)


def _adopt_architecture(agent: Algorithm, architecture: dict[str, Any]) -> None:
    """Rebuild a new agent with the architecture of the weights it is given, where the user has not set its own."""
    recipe = agent.trainer.recipe
    is_untrained = not (agent.trainer.updates or agent._saved_recipe)
    names = ["gradient"] if agent.policy_kwargs else architecture  # policy_kwargs already decide the networks
    adopted = {name: architecture[name] for name in names if name not in agent._given}
    differs = any(value != getattr(recipe, name) for name, value in adopted.items())
    if not (is_untrained and agent._blueprint.is_stock and differs):
        return
    if (gradient := architecture["gradient"]) != recipe.gradient:
        if "gradient" not in adopted:
            return
        print(f"The gradient is {gradient}, not {recipe.gradient}, since the weights are of that one.", file=sys.stderr)
    agent._given |= adopted
    agent._setup_model()
