"""The defaults on the classic-control and PyBullet pendulum tasks.

python benchmarks/control.py [--envs ID...] [--seeds S...]
"""

import tyro
from agent_runs import SEEDS
from evidence import show_returns, sweep
from record import recorded

STEPS = 400_000
TASKS = (
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "ReacherBulletEnv-v0",
    "InvertedPendulumBulletEnv-v0",
    "InvertedDoublePendulumBulletEnv-v0",
    "InvertedPendulumSwingupBulletEnv-v0",
)


def main(envs: tuple[str, ...] = TASKS, seeds: tuple[int, ...] = SEEDS):
    for env in envs:
        sweep("control", "curvrl", env, STEPS, seeds)
    show_returns(recorded("control"))


if __name__ == "__main__":
    tyro.cli(main)
