"""The pathwise gradient with every provider on Pendulum, and beside the score on two robots (install mujoco).

python benchmarks/pathwise.py [--seeds S...]
"""

import tyro
from agent_runs import SEEDS
from evidence import show_returns, sweep
from record import recorded

from curvrl.providers.registry import BUILT_IN


def main(seeds: tuple[int, ...] = SEEDS[:1]):
    for gradient in ("pathwise", "score"):
        for env in ("HalfCheetah-v5", "Humanoid-v5"):
            sweep("pathwise", gradient, env, 300_000, seeds, gradient=gradient)
    for provider in BUILT_IN:
        sweep("pathwise", f"pathwise {provider}", "Pendulum-v1", 30_000, seeds, gradient="pathwise", provider=provider)
    show_returns(recorded("pathwise"))


if __name__ == "__main__":
    tyro.cli(main)
