"""Speed and memory of this tree beside a checkout of the last release, which take turns. Run it on an idle machine.

python benchmarks/beside_release.py CHECKOUT [--cases NAME...]
"""

import itertools
import statistics
from pathlib import Path

import tyro
from record import once, recorded, show
from speed import HERE, HOPPER, command

#: The environment and the steps, for the on-policy learner.
CASES = {
    "make train": (HOPPER, 1_000_000),
    "HalfCheetah": ("HalfCheetah-v5", 300_000),
    "CartPole": ("CartPole-v1", 300_000),
}
VERSIONS = ("release", "curvrl")
GOALS = {"make train": 2400}
MEASURES = ("rate", "training_rate", "cpu_rate", "megabytes")


def main(checkout: tyro.conf.Positional[Path], cases: tuple[str, ...] = tuple(CASES)):
    def measure(case, version, seed):
        env, steps = CASES[case]
        folder = checkout if version == "release" else HERE
        return command(env, steps, seed, folder, "--gradient score", GOALS.get(case))

    lines = []
    for case in cases:
        for seed, version in itertools.product((100, 101, 102), VERSIONS):
            once("beside-release", measure, case=case, version=version, seed=seed)
        for version in VERSIONS:
            rows = recorded("beside-release", case=case, version=version)
            medians = (statistics.median(row[name] for row in rows) for name in MEASURES)
            each = (str([row[name] for row in rows if name in row]) for name in ("training_return", "to_goal"))
            lines.append([case, version, *medians, *each])
    show(["", "", *MEASURES, "training returns", "seconds to the goal"], lines)


if __name__ == "__main__":
    tyro.cli(main)
