"""Speed and memory of this tree beside a checkout of version 0.2, which take turns. Run it on an idle machine.

python benchmarks/beside_release.py CHECKOUT [--cases NAME...]
"""

import itertools
import statistics
from pathlib import Path

import tyro
from record import once, recorded, show
from speed import HERE, HOPPER, command

#: 0.2's defaults for the pathwise gradient: its networks, an actor's step for 128 samples, and its critic's steps.
ITS_SETTINGS = "--n-steps 8 --critic-layers 256 256 --n-critics 2 --provider-options max_steps=7 --effort 0.5"
#: The environment, the steps, the gradient, and the further flags of each version.
AS_GIVEN = {"0.2": "", "curvrl": ""}
CASES = {
    "Hopper": (HOPPER, 400_000, "score", AS_GIVEN),
    "pathwise": ("HalfCheetah-v5", 80_000, "pathwise", {"0.2": "", "curvrl at 0.2's settings": ITS_SETTINGS}),
    "HalfCheetah": ("HalfCheetah-v5", 300_000, "score", AS_GIVEN),
    "CartPole": ("CartPole-v1", 300_000, "score", AS_GIVEN),
    "make train": (HOPPER, 1_000_000, "score", AS_GIVEN),
}
GOALS = {"make train": 2400}
MEASURES = ("rate", "training_rate", "cpu_rate", "megabytes")


def main(checkout: tyro.conf.Positional[Path], cases: tuple[str, ...] = tuple(CASES)):
    def measure(case, version, seed):
        env, steps, gradient, flags = CASES[case]
        folder = checkout if version == "0.2" else HERE
        return command(env, steps, seed, folder, f"--gradient {gradient} {flags[version]}", GOALS.get(case))

    lines = []
    for case in cases:
        for seed, version in itertools.product((100, 101, 102), CASES[case][3]):
            once("beside-release", measure, case=case, version=version, seed=seed)
        for version in CASES[case][3]:
            rows = recorded("beside-release", case=case, version=version)
            medians = (statistics.median(row[name] for row in rows) for name in MEASURES)
            each = (str([row[name] for row in rows if name in row]) for name in ("training_return", "to_goal"))
            lines.append([case, version, *medians, *each])
    show(["", "", *MEASURES, "training returns", "seconds to the goal"], lines)


if __name__ == "__main__":
    tyro.cli(main)
