"""The final policy's return, with only the environment and the steps given (install mujoco and box2d).

python benchmarks/defaults.py [--envs ID...] [--seeds S...]
"""

import tyro
from agent_runs import FIVE_SEEDS, SEEDS
from evidence import show_returns, sweep
from record import recorded

STEPS = {
    "HopperBulletEnv-v0": 400_000,
    "HalfCheetahBulletEnv-v0": 400_000,
    "LunarLander-v3": 400_000,
    "Swimmer-v5": 500_000,
    **dict.fromkeys(("Hopper-v5", "BipedalWalker-v3", "Ant-v5", "HalfCheetah-v5", "Humanoid-v5"), 1_000_000),
}
MORE_SEEDS = {"HopperBulletEnv-v0": range(105, 110), "HalfCheetahBulletEnv-v0": FIVE_SEEDS}


def main(envs: tuple[str, ...] = tuple(STEPS), seeds: tuple[int, ...] = ()):
    for env in envs:
        sweep("defaults", "curvrl", env, STEPS[env], seeds or MORE_SEEDS.get(env, SEEDS))
    show_returns(recorded("defaults"))


if __name__ == "__main__":
    tyro.cli(main)
