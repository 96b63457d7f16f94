"""The providers on the thesis's robots, with all else equal and CG's damping tuned.

python benchmarks/solvers.py [--envs ID...] [--seeds S...]
"""

from contextlib import closing

import numpy as np
import tyro
from agent_runs import FIVE_SEEDS
from evidence import compare, show_returns, sweep
from record import THESIS_ROBOTS, recorded

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

STEPS = 400_000
MULTIPLES = (0.3, 1, 3)  # of the default damping
TUNING_SEEDS = (0, 1)


def best_damping(env):
    with closing(make_vec_env(env)) as worlds:
        default = TRPO("MlpPolicy", worlds, provider="cg").provider_options["damping"]

    def score(damping):
        settings = {"provider": "cg", "provider_options": {"damping": damping}}
        rows = sweep("damping", f"cg damping={damping}", env, STEPS, TUNING_SEEDS, **settings)
        return np.mean([row["mean_return"] for row in rows])

    return max((round(multiple * default, 6) for multiple in MULTIPLES), key=score)


def main(envs: tuple[str, ...] = THESIS_ROBOTS, seeds: tuple[int, ...] = FIVE_SEEDS):
    for env in envs:
        providers = ["adacurv-adam", "shp"]
        if "Walker" not in env:
            providers.append("kfac")
        for provider in providers:
            sweep("solvers", provider, env, STEPS, seeds, provider=provider)
        sweep("solvers", "cg", env, STEPS, seeds, provider="cg", provider_options={"damping": best_damping(env)})
    compare(recorded("solvers"), {"steps": "solvers.png"})
    show_returns(recorded("damping"))
    show_returns(recorded("solvers"))


if __name__ == "__main__":
    tyro.cli(main)
