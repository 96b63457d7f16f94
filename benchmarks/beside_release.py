"""Speed and memory of this tree beside a checkout of version 0.2, which take turns. Run it on an idle machine.

python benchmarks/beside_release.py CHECKOUT [--cases NAME...]
"""

import statistics
from pathlib import Path

import tyro
from record import once, show
from speed import HERE, HOPPER, command

#: 0.2's defaults for the pathwise gradient: its networks, an actor's step for 128 samples, and its critic's steps.
ITS_SETTINGS = "--n-steps 8 --critic-layers 256 256 --n-critics 2 --provider-options max_steps=7 --effort 0.5"
#: The environment, the steps, the flags of both, and those of this tree alone.
CASES = {
    "Hopper": (HOPPER, 400_000, "--gradient score", ""),
    "HalfCheetah": ("HalfCheetah-v5", 300_000, "--gradient score", ""),
    "CartPole": ("CartPole-v1", 300_000, "--gradient score", ""),
    "pathwise": ("HalfCheetah-v5", 200_000, "--gradient pathwise --workers 1", ITS_SETTINGS),
}


def main(checkout: tyro.conf.Positional[Path], cases: tuple[str, ...] = tuple(CASES)):
    def measure(case, version, seed):
        env, steps, flags, ours = CASES[case]
        return command(env, steps, seed, *((checkout, flags) if version == "0.2" else (HERE, f"{flags} {ours}")))

    lines = []
    for case in cases:
        turns = [(seed, version) for seed in (100, 101, 102) for version in ("0.2", "curvrl")]
        rows = [once("beside-release", measure, case=case, version=version, seed=seed) for seed, version in turns]
        for name in ("rate", "training_rate", "cpu_rate", "megabytes", "training_return"):
            old, new = (statistics.median(row[name] for row in own) for own in (rows[::2], rows[1::2]))
            lines.append([case, name, old, new, f"{new / old:.2f}"])
    show(["", "median", "0.2", "now", "ratio"], lines)


if __name__ == "__main__":
    tyro.cli(main)
