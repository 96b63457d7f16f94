"""What an agent's `load`, `set_parameters` and `export` do with files."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from curvrl.agents.files.documents import (
    locate,
    may_pickle,
    pickles_in,
    read_document,
    restore,
    unpickled,
    without_training_code,
)
from curvrl.agents.files.replay import load_replay
from curvrl.agents.files.transfer import shape_of, transfer_weights
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.sb3 import vec_normalize
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.own_env import OwnEnv
from curvrl.envs.source import admit_provider
from curvrl.errors import require, require_choice
from curvrl.providers.registry import BUILT_IN

A = TypeVar("A", bound=Algorithm)
_SPELLINGS = (*Recipe.model_fields, "cg_damping", "cg_max_steps", "train_freq", "gradient_steps")


def load(kind: type[A], path: Any, env: Any, device: Any, replaced: dict[str, Any], given: dict[str, Any]) -> A:
    """Whoever calls this trusts the user's own classes in a zip. Those that are `replaced` are never rebuilt."""
    path = locate(path)
    document = read_document(path, env)
    model = document.get("model") or {}
    changes = {name: value for name, value in replaced.items() if name in _SPELLINGS} | given
    for part in (model, model.get("attributes", {})):
        part |= {name: replaced[name] for name in part.keys() & replaced.keys()}
    document["config"] |= {name: changes[name] for name in changes.keys() & {"learning_rate", "target_kl"}}
    if "provider" in changes:
        document["config"] |= {"provider": "cg", "provider_options": {}}
    if not (model and may_pickle(path)):  # a checkpoint, which promises to run nothing
        admit_provider({"env": ""} | document["config"], path if isinstance(path, Path) else None)
    return load_document(kind, unpickled(document), path, env, device, changes)


def load_document(
    kind: type[A], document: dict[str, Any], path: Any, env: Any, device: Any, changes: dict[str, Any]
) -> A:
    agent = restore(kind, document, path, device, keeps_provider="provider" not in changes)
    require(
        changes.pop("policy_kwargs", agent.policy_kwargs) == agent.policy_kwargs,
        "policy_kwargs must equal the saved ones.",
    )
    for name in changes.keys() - {*_SPELLINGS}:
        require_choice("setting", name, [*_SPELLINGS, *(own for own in vars(agent) if own[0] != "_"), "planned_steps"])
        setattr(agent, name, changes.pop(name))
    agent.change(changes)
    if total := document["agent"]["replayed"]:
        if "env" in document["config"] and isinstance(path, Path):
            load_replay(agent.trainer, path.parent, total)
        agent._lacks_replay = not len(agent.trainer.buffer) and "env" not in document["config"]
    if env is not None:
        agent.set_env(
            OwnEnv(agent.source.with_typed({"env": env}))
            if isinstance(env, str) and agent.source and agent.source.env == env
            else env
        )
        agent.env.seed(None if agent.seed is None else agent.trainer.entropy)  # type: ignore[union-attr]
    return agent


def set_parameters(agent: Algorithm, given: Any, exact_match: bool) -> None:
    if not isinstance(given, dict):
        path = locate(given)
        document = without_training_code(read_document(path))
        # Its weights need none of the user's pickles: where it has classes of its own, they are the agent's.
        model = document.get("model") or {}
        if document.get("model"):
            own = {"policy_class": agent._policy, "policy_kwargs": agent.policy_kwargs}
            document["model"] = {name: own[name] if pickles_in(model[name]) else model[name] for name in own}
            document["model"]["critic_heads"] = model.get("critic_heads")
        document["config"] |= {"learning_rate": 0.0, "target_kl": 1.0}
        with torch.random.fork_rng([]):
            earlier = restore(
                type(agent),
                document | {"config": document["config"] | {"seed": None}},
                path,
                "cpu",
                keeps_provider=False,
            )
        if earlier.surroundings.outer and (present := agent.get_vec_normalize_env()):
            if earlier.surroundings.outer["observations"] is not None:
                vec_normalize.hand_statistics(earlier.surroundings.outer, present)
        elif earlier.surroundings.outer and earlier.surroundings.outer["observations"] is not None:
            earlier.take_statistics(earlier.surroundings.outer)
        _adopt(
            agent,
            {
                name: value
                for name, value in shape_of(earlier).items()
                if value is not None and name != "normalize_observations"
            },
        )
        return transfer_weights(earlier, agent, needs_all=exact_match)
    parameters = dict(given)
    names = given.get("policy", {})
    require(
        "actor.mu.weight" not in names and "q_net.q_net.0.weight" not in names,
        "These are the weights of an off-policy model of SB3's, which curvrl cannot take. It can imitate that model.",
    )
    if "action_net.weight" in names and (exact_match or "is_fitted" in names or "log_std" in names):
        _adopt(agent, {"gradient": (gradient := "pathwise" if "is_fitted" in names else "score")})
        require(
            agent.gradient == gradient,
            f'These weights are of the {gradient} gradient. Make the agent with gradient="{gradient}".',
        )
    # The state of another kind of optimizer is of no use, and torch's would refuse it.
    if "provider" in parameters.get("policy.optimizer", ()) and not agent.critic_provider:
        parameters["policy.optimizer"] = agent.trainer.policy.network.optimizer.state_dict()
    shown = agent._shown_policy
    agent._shown_policy = None
    try:
        BaseAlgorithm.set_parameters(agent, parameters, exact_match)
    finally:
        agent._shown_policy = shown
    agent.trainer.take_over()


def export(agent: Algorithm, path: Path) -> None:
    from curvrl.agents.files.export import export

    policy = agent.trainer.policy
    around = agent.surroundings
    require(
        "unknown" not in (around.actions or {}),
        "This run does not say what its wrappers do to actions. Give its environment: --env, or TRPO.load(path, env).",
    )
    if agent.env is not None:
        robot = around.robot and agent.env.get_attr("metadata", 0)[0]["curvrl_robot"]
        around = dataclasses.replace(around, outer=vec_normalize.statistics_of(agent.env), robot=robot)
    if policy.network.device.type != "cpu":  # where convolutions are less exact than the check
        policy = agent._blueprint.build(agent.trainer.recipe, policy.network.log_std_init, torch.device("cpu"))
        policy.network.load_state_dict(agent.trainer.policy.network.state_dict())
    own = OwnEnv.behind(agent.env)
    run = agent._run
    source = own.source if own else agent.source
    # Options and paths may be secrets, so nothing goes in that is not named here.
    described = {
        "algo": run.get("algo", type(agent).__name__.lower()),
        "seed": agent.seed,
        "steps": agent.num_timesteps,
    }
    described["provider"] = name if (name := run.get("provider", agent.recipe.provider)) in BUILT_IN else None
    if source:
        wrappers = [_last_name(next(iter(entry)) if isinstance(entry, dict) else entry) for entry in source.wrappers]
        described |= {"env": _last_name(source.env), "wrappers": wrappers, "frame_stack": source.frame_stack}
    export(dataclasses.replace(policy, vec_normalize=None), around, path, described)


def _last_name(text: str) -> str:
    return re.sub(r".*:", "", text)


def _adopt(agent: Algorithm, shape: dict[str, Any]) -> None:
    """A new agent takes on the shape of the weights that it is given, as far as the user has left that open."""
    recipe = agent.trainer.recipe
    is_open = not (agent.trainer.updates or agent._saved_recipe)
    names = ["gradient"] if agent.policy_kwargs else shape  # those decide the networks
    new = {name: shape[name] for name in names if name not in agent._given}
    if not (
        is_open and agent._blueprint.is_stock and any(value != getattr(recipe, name) for name, value in new.items())
    ):
        return
    if (gradient := shape["gradient"]) != recipe.gradient:
        if "gradient" not in new:
            return
        print(f"The gradient is {gradient}, not {recipe.gradient}, since the weights are of that one.", file=sys.stderr)
    agent._given |= new
    agent._setup_model()
