"""Write a policy as an ONNX file that takes raw observations and gives the environment's actions."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from curvrl.cli.parser import Parser
from curvrl.common.settings import Settings
from curvrl.errors import require


class _Request(Settings):
    path: Path
    """A run folder, whose latest checkpoint is used, a checkpoint, or a saved zip."""
    out: Path
    """The file to write, whose name ends in .onnx."""
    env: str | None = None
    """The environment, to check afresh what its wrappers do to actions. An error says when this is needed."""
    wrappers: tuple[str | dict[str, dict[str, Any]], ...] | None = None
    """Wrappers for that check, in place of the run's own."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl export", __doc__)
    parser.add_settings(_Request, positional="path")
    request = _Request.parse(parser.read(arguments))
    require(request.out.suffix.lower() == ".onnx", "The name after --out must end in .onnx.")

    from curvrl.agents import TRPO
    from curvrl.agents.files.documents import load_for_inference
    from curvrl.envs.source import trust_env

    trust_env({"env": request.env, "wrappers": request.wrappers})
    agent = load_for_inference(TRPO, request.path, may_stack=True)
    overrides = request.model_dump(include={"env", "wrappers"}, exclude_none=True)
    if overrides and not agent.env_properties.agents:  # the graph leaves PettingZoo's wrappers out
        require(agent.source or request.env, f"{request.path} does not name its environment. Give it with --env.")
        agent.env_properties.actions = _action_map(agent, overrides)
    agent.export(request.out)
    print(f"Wrote {request.out}, in which onnxruntime gives the policy's own actions.")
    return 0


def _action_map(agent: Any, overrides: dict[str, Any]) -> dict[str, Any] | None:
    """What the wrappers do to actions, in the environment that the flags `overrides` describe."""
    from curvrl.envs.source import Source
    from curvrl.envs.worlds.actions import action_map
    from curvrl.envs.worlds.chains import fold

    if agent.source:
        with closing(agent.source.with_typed(overrides).one()) as env:
            return action_map(env, may_call_step=True)
    saved = agent.env_properties.actions or {}
    if not saved or "steps" in saved:  # the zip has recorded all that the export needs
        return agent.env_properties.actions
    advice = "Name the environment with its wrappers, or call TRPO.load(path, env).export(out) in Python."
    with closing(Source.parse(overrides).one()) as env:
        require(
            env.action_space == agent.action_space,
            f"The policy's actions are {agent.action_space}, but this environment's are {env.action_space}. {advice}",
        )
        layers: set[str] = fold(env, lambda layer, beneath: {type(layer).__name__}.union(*beneath))
        if wrapper := saved.get("unchecked"):
            require(wrapper in layers, f"The policy was trained under {wrapper}, which is missing here. {advice}")
        return action_map(env, may_call_step=True)
