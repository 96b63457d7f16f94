"""The final policy's return, with only the environment and the steps given (install mujoco and box2d).

    python benchmarks/defaults.py [--envs ID...] [--seeds S...] [--score]

`--score` adds `--gradient score`.
"""

import tyro
from agent_runs import FIVE_SEEDS, SEEDS
from evidence import show_returns, sweep
from record import ROBOTS, recorded

STEPS = {
    **dict(zip(ROBOTS, (400_000, 1_000_000, 400_000, 1_000_000), strict=True)),
    "LunarLander-v3": 400_000,
    "Swimmer-v5": 500_000,
    **dict.fromkeys(("Hopper-v5", "Walker2d-v5", "Ant-v5", "HalfCheetah-v5", "Humanoid-v5"), 1_000_000),
    "BipedalWalker-v3": 1_000_000,
}
MORE_SEEDS = dict.fromkeys(ROBOTS[:3], FIVE_SEEDS) | {ROBOTS[1]: range(100, 110)}


def measure(env, seeds, **settings):
    return sweep("defaults", " ".join(["curvrl", *settings.values()]), env, STEPS[env], seeds, **settings)


def main(envs: tuple[str, ...] = tuple(STEPS), seeds: tuple[int, ...] = (), score: bool = False):
    for env in envs:
        measure(env, seeds or MORE_SEEDS.get(env, SEEDS), **({"gradient": "score"} if score else {}))
    show_returns(recorded("defaults"))


if __name__ == "__main__":
    tyro.cli(main)
