"""The final policy's return, with only the environment and the steps given (install mujoco and box2d).

    python benchmarks/defaults.py [--envs ID...] [--seeds S...] [--pathwise] [--earlier CHECKOUT]

`--pathwise` adds `--gradient pathwise`, for the environments where the docs advise it. `--earlier` measures a
checkout of version 0.1 instead, on the seeds that `locomotion.py` has not run with it.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import tyro
from agent_runs import FIVE_SEEDS, SEEDS, finished_summary
from evidence import show_returns, sweep
from record import ROBOTS, once, recorded

STEPS = {
    **dict(zip(ROBOTS, (400_000, 1_000_000, 400_000, 1_000_000), strict=True)),
    "LunarLander-v3": 400_000,
    "Swimmer-v5": 500_000,
    **dict.fromkeys(("Hopper-v5", "Walker2d-v5", "Ant-v5", "HalfCheetah-v5", "Humanoid-v5"), 1_000_000),
    "BipedalWalker-v3": 1_000_000,
}
MORE_SEEDS = dict.fromkeys(ROBOTS[:3], FIVE_SEEDS) | {ROBOTS[1]: range(100, 110)}
PATHWISE = {"HalfCheetah-v5": {"gradient": "pathwise"}}


def measure(env, seeds, **settings):
    return sweep("defaults", " ".join(["curvrl", *settings.values()]), env, STEPS[env], seeds, **settings)


def train_earlier(checkout, env, steps, seed, **_):
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--env {env} --steps {steps} --seed {seed} --workers 1 --eval-episodes 20".split()
        subprocess.run([sys.executable, "-m", "curvrl", "train", *flags, "--out", folder], cwd=checkout, check=True)
        return finished_summary(Path(folder))


def main(
    envs: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = (),
    pathwise: bool = False,
    earlier: Path | None = None,
):
    for env in envs:
        own = seeds or MORE_SEEDS.get(env, SEEDS)
        if earlier is None:
            measure(env, own, **(PATHWISE.get(env, {}) if pathwise else {}))
            continue
        for seed in sorted({*own} - {*FIVE_SEEDS}):
            once("defaults", partial(train_earlier, earlier), method="0.1", env=env, steps=STEPS[env], seed=seed)
    show_returns(recorded("defaults"))


if __name__ == "__main__":
    tyro.cli(main)
