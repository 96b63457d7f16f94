"""The `curvrl` command."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from curvrl.cli.parser import choose
from curvrl.errors import TrainingError, UserError

__all__ = ["main"]

_COMMANDS = {
    "train": "train an agent, or resume a run",
    "evaluate": "measure a saved policy, or film it",
    "sweep": "train a grid of runs, here or on a Ray cluster",
    "compare": "turn runs into curves and a table with error bars",
    "task": "supervised learning, matrix completion and the papers' small studies",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a mistake in what was asked, 1 for a failure."""
    sys.path.append(str(Path.cwd()))  # for the user's module:Class
    try:
        name, rest = choose("curvrl", "command", _COMMANDS, sys.argv[1:] if arguments is None else arguments)
        return importlib.import_module(f"curvrl.cli.{name}").run(rest)
    except (UserError, OSError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
