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
    "inspect": "say what will be simulated of a robot's file",
    "sweep": "train a grid of runs, here or on a Ray cluster",
    "tune": "search for better settings, and check them on fresh seeds",
    "compare": "turn runs into curves and a table with error bars",
    "task": "supervised learning, matrix completion and the papers' small studies",
}
#: With a path that names a file where a folder is needed, or the reverse.
_MISTAKES = (UserError, FileExistsError, IsADirectoryError, NotADirectoryError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a mistake in what was asked, 1 for a failure."""
    sys.path.append(str(Path.cwd()))  # for the user's module:Class
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have letters that the terminal lacks
    gc.set_threshold(50_000)  # importing torch makes a million lasting objects, which the default walks many times
    try:
        name, rest = choose("curvrl", "command", _COMMANDS, sys.argv[1:] if arguments is None else arguments)
        return importlib.import_module(f"curvrl.cli.{name}").run(rest)
    except (UserError, OSError, TrainingError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, _MISTAKES) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
