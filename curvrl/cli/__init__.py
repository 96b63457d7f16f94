"""The `curvrl` command."""

import gc
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from curvrl.cli.parser import choose
from curvrl.errors import TrainingError, UserError, explain

__all__ = ["main"]

_COMMANDS = {
    "train": "train an agent, or resume a run",
    "evaluate": "measure a saved policy, or film it",
    "export": "write a policy as an ONNX file",
    "inspect": "try a robot's file, and report what looks wrong",
    "sweep": "train a grid of runs, here or on a Ray cluster",
    "tune": "search for better settings, and check them on fresh seeds",
    "compare": "turn runs into curves and a table with error bars",
    "task": "supervised learning, matrix completion and the papers' small studies",
}
#: These exit with status 2. The OS errors come from a path that names a file where a folder is needed, or the reverse.
_USAGE_ERRORS = (UserError, FileExistsError, IsADirectoryError, NotADirectoryError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a usage error, 1 for a failure, 130 for an interruption."""
    sys.path.append(str(Path.cwd()))  # for the user's module:Class
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have characters that the terminal cannot encode
    # Importing torch creates a million long-lived objects, which the default threshold would scan many times.
    gc.set_threshold(50_000)
    try:
        name, rest = choose("curvrl", "command", _COMMANDS, sys.argv[1:] if arguments is None else arguments)
        return importlib.import_module(f"curvrl.cli.{name}").run(rest)
    except (UserError, OSError, TrainingError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, _USAGE_ERRORS) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
