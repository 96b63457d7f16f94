"""Compare runs, ours, Stable-Baselines3's, CleanRL's or rsl_rl's, with error bars over their seeds."""

from collections.abc import Sequence

from curvrl.cli.display import table, wide_console
from curvrl.cli.parser import Parser
from curvrl.runs.compare.comparison import HEADER, RUNS_HEADER, Comparison, compare, origin, readable


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl compare", __doc__)
    parser.add_settings(Comparison, positional="folders")
    request = Comparison.parse(parser.read(arguments))
    rows, runs, notes = compare(request)
    wide_console().print(table(RUNS_HEADER, map(origin, runs)), "", table(HEADER, map(readable, rows)))
    print(*notes, f"The table, the plots and the mean curves are in {request.out}.", sep="\n")
    return 0
