"""The runner: `python -m benchmarks NAME [options]`.

A benchmark is a module in one of the subjects' folders, with a function `main(bench, ...)`. The first line of its
docstring describes it, and the other arguments of `main` are its options.
"""

import argparse
import ast
import importlib
import itertools
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tyro

from benchmarks.common.bench import Bench
from curvrl.errors import UserError, require_choice

USAGE = """\
python -m benchmarks NAME [options]

  --help     the benchmark's method and its options
  --tiny     run at a size that only shows that the script works, and keep nothing unless --out is given
  --out DIR  keep the results, runs and figures in DIR, and not in the repository"""


def find_benchmarks() -> dict[str, Path]:
    """Each benchmark's file, by its name. A file whose name starts with an underscore is not a benchmark."""
    paths = sorted(Path(__file__).parent.glob("*/[!_]*.py"))
    return {path.stem.replace("_", "-"): path for path in paths if path.parent.name != "common"}


def print_benchmarks() -> None:
    print(USAGE)
    for subject, benchmarks in itertools.groupby(find_benchmarks().items(), lambda entry: entry[1].parent.name):
        print(f"\n{subject}")
        for name, path in benchmarks:
            docstring = ast.get_docstring(ast.parse(path.read_text("utf-8")))
            print(f"  {name:<18}{docstring.splitlines()[0]}")


def run(name: str, arguments: Sequence[str]) -> None:
    benchmarks = find_benchmarks()
    require_choice("benchmark", name, benchmarks)
    path = benchmarks[name]
    module = importlib.import_module(f"benchmarks.{path.parent.name}.{path.stem}")

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path)
    shared, options = parser.parse_known_args(arguments)

    import torch  # imported late, so that the list of benchmarks is printed at once

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        writes_to_repository = not shared.out and not shared.tiny
        bench = Bench() if writes_to_repository else Bench.in_folder(shared.out or Path(temporary), shared.tiny)
        program = f"python -m benchmarks {name}"
        tyro.cli(partial(module.main, bench), args=options, prog=program, description=module.__doc__)


def main(arguments: Sequence[str]) -> int:
    """Run a benchmark, or list them all if none is named. Returns the exit status."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print_benchmarks()
        return 0
    try:
        run(arguments[0], arguments[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
