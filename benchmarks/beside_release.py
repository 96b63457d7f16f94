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
}
MEASURES = ("rate", "training_rate", "cpu_rate", "megabytes")


def main(checkout: tyro.conf.Positional[Path], cases: tuple[str, ...] = tuple(CASES)):
    def measure(case, version, seed):
        env, steps, gradient, flags = CASES[case]
        return command(
            env, steps, seed, checkout if version == "0.2" else HERE, f"--gradient {gradient} {flags[version]}"
        )

    lines = []
    for case in cases:
        for seed, version in itertools.product((100, 101, 102), CASES[case][3]):
            once("beside-release", measure, case=case, version=version, seed=seed)
        for version in CASES[case][3]:
            rows = recorded("beside-release", case=case, version=version)
            medians = (statistics.median(row[name] for row in rows) for name in MEASURES)
            lines.append([case, version, *medians, str([row["training_return"] for row in rows])])
    show(["", "", *MEASURES, "training returns"], lines)


if __name__ == "__main__":
    tyro.cli(main)
