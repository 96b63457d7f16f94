"""The final policy's return after runs longer than the suite's, with only the environment and the steps given.

    python benchmarks/defaults.py [--envs ID...] [--seeds S...] [--score]

`--score` adds `--gradient score`. Install mujoco and box2d.
"""

import tyro
from agent_runs import SEEDS
from evidence import show_returns, sweep
from record import ROBOTS, recorded

STEPS = {
    **dict.fromkeys(("HalfCheetah-v5", "Ant-v5", "Walker2d-v5", "Hopper-v5", "BipedalWalker-v3"), 1_000_000),
    **dict.fromkeys(ROBOTS[1::2], 1_000_000),
    "Humanoid-v5": 300_000,
    "Swimmer-v5": 500_000,
}


def measure(env, seeds, **settings):
    return sweep("defaults", " ".join(["curvrl", *settings.values()]), env, STEPS[env], seeds, **settings)


def main(envs: tuple[str, ...] = tuple(STEPS), seeds: tuple[int, ...] = SEEDS, score: bool = False):
    for env in envs:
        measure(env, seeds, **({"gradient": "score"} if score else {}))
    show_returns(recorded("defaults"))


if __name__ == "__main__":
    tyro.cli(main)
