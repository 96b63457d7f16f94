"""The thesis's figure 5.4 under its own settings: NPG and TRPO, each with and without AdaCurv.

python benchmarks/thesis.py [--envs ID...] [--seeds S...]
"""

import itertools

import tyro
from agent_runs import SEEDS
from evidence import compare, show_returns, sweep
from record import THESIS_ROBOTS, recorded


def main(envs: tuple[str, ...] = THESIS_ROBOTS, seeds: tuple[int, ...] = SEEDS):
    for env, algo, provider in itertools.product(envs, ("npg", "trpo"), ("cg", "adacurv-adam")):
        sweep("thesis", f"{algo} {provider}", env, 1_000_000, seeds, algo=algo, provider=provider, preset="thesis")
    compare(recorded("thesis"), {"steps": "thesis.png"}, "--baseline", "trpo cg")
    show_returns(recorded("thesis"))


if __name__ == "__main__":
    tyro.cli(main)
