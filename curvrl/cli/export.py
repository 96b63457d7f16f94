"""Write a policy as an ONNX file that takes raw observations and gives the environment's actions."""

from collections.abc import Sequence
from pathlib import Path

from curvrl.cli.parser import Parser
from curvrl.common.settings import Settings
from curvrl.errors import require


class _Request(Settings):
    path: Path
    """A run folder, whose latest checkpoint is used, a checkpoint, or a saved zip."""
    out: Path
    """The file to write, whose name ends in .onnx."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl export", __doc__)
    parser.add_settings(_Request, positional="path")
    request = _Request.parse(parser.read(arguments))
    require(request.out.suffix.lower() == ".onnx", "The name after --out must end in .onnx.")

    from curvrl.runs.policy import open_model

    open_model(request.path)[0].export(request.out)
    print(f"Wrote {request.out}, in which onnxruntime gives the policy's own actions.")
    return 0
