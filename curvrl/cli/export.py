"""Write a policy as an ONNX file that takes raw observations and gives the environment's actions."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from curvrl.cli.parser import Parser
from curvrl.common.settings import Settings
from curvrl.errors import require


class _Request(Settings):
    path: Path
    """A run folder, whose latest checkpoint is used, a checkpoint, or a saved zip."""
    out: Path
    """The file to write, whose name ends in .onnx."""
    env: str | None = None
    """The run's environment. Only a run of version 0.2 with wrappers needs it, to show what they do to actions."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl export", __doc__)
    parser.add_settings(_Request, positional="path")
    request = _Request.parse(parser.read(arguments))
    require(request.out.suffix.lower() == ".onnx", "The name after --out must end in .onnx.")

    from curvrl.agents import TRPO
    from curvrl.agents.files.documents import load_for_inference
    from curvrl.envs.source import trust_env
    from curvrl.envs.worlds.actions import action_map

    trust_env({"env": request.env})
    agent = load_for_inference(TRPO, request.path, may_stack=True)
    if request.env and agent.source:
        with closing(agent.source.with_typed({"env": request.env}).one()) as env:
            agent.surroundings.actions = action_map(env)
    agent.export(request.out)
    print(f"Wrote {request.out}, in which onnxruntime gives the policy's own actions.")
    return 0
