"""Train every combination of the listed values. Run it again to finish what is left."""

from collections.abc import Sequence

from curvrl.cli.display import table, wide_console
from curvrl.cli.jobs import Batch, machines
from curvrl.cli.parser import Parser
from curvrl.common.settings import flat_settings
from curvrl.errors import UserError, require
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import parse_pairs
from curvrl.runs.run.given import new_settings
from curvrl.runs.sweep.grid import RANKING, plan, ranking

_AXES = ("env", "algo", "provider", "seed")


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl sweep", __doc__)
    for name in _AXES:
        parser.add_argument(f"--{name}s", nargs="+", metavar=name.upper(), help=f"Values of train's --{name}.")
    parser.add_argument(
        "--grid",
        nargs="+",
        metavar="NAME=A,B",
        help="Values of any other setting, such as target_kl=0.01,0.03 provider_options.damping=0.1,1.",
    )
    parser.add_settings(Batch)
    parser.add_settings(TrainConfig, skip=_AXES)
    given = parser.read(arguments)
    batch = Batch.parse({name: given.pop(name) for name in Batch.model_fields if name in given})
    axes = {name: given.pop(f"{name}s") for name in _AXES if f"{name}s" in given}
    grid = parse_pairs(given.pop("grid", ()), lists=True)
    given_twice = sorted(grid.keys() & {*axes, *given, *flat_settings(given)})
    require(not given_twice, f"Give {', '.join(given_twice)} either in --grid or by its own flag, not both.")
    fixed = new_settings(batch.config, given, axes | grid)
    require("env" in {*axes, *grid, *fixed}, "Name the environments with --envs.")
    jobs = plan(fixed, axes | grid, batch.out)
    batch = batch.limited_for([job.settings for job in jobs])

    with machines(batch, len(jobs)) as (runner, run_jobs):
        run_jobs(jobs, runner, len(jobs))
    if rows := ranking(jobs):
        wide_console().print("", table(RANKING, rows))
        print(f"For curves and error bars: curvrl compare {batch.out} --out {batch.out}-report")
    if all(isinstance(job.error, UserError) for job in jobs):
        return 2
    return 1 if any(job.error for job in jobs) else 0
