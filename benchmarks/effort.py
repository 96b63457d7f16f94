"""The control tasks' mean against CPU time, for three efforts and for an actor that takes Adam's steps.

    python benchmarks/effort.py [--seeds S...]

The highest effort also gets a million steps of HalfCheetah-v5.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tyro
from evidence import show_returns, sweep
from record import FIGURES, once, show
from suite import CONTROL, HERE, SEEDS, train

from curvrl.common.plots import panels

EFFORTS = {"effort 0.25": "--effort 0.25", "curvrl": "", "effort 4": "--effort 4"}
ADAM = {f"Adam {rate}": f"--adam-rate {rate}" for rate in (3e-4, 1e-3)}


def longest(seeds):
    return sweep("effort", "effort 4", "HalfCheetah-v5", 1_000_000, seeds, effort=4)


def main(seeds: tuple[int, ...] = SEEDS[:1], jobs: int = 2):
    def measure(method, task, seed):
        run = partial(train, HERE.parent, (EFFORTS | ADAM)[method], module="adam_actor" if method in ADAM else "curvrl")
        return once("suite", run, method=method, task=task, steps=CONTROL[task][0], seed=seed)

    with ThreadPoolExecutor(jobs) as pool:
        runs = [(task, seed) for task in CONTROL for seed in seeds]
        futures = {method: [pool.submit(measure, method, *run) for run in runs] for method in EFFORTS | ADAM}
    means = {
        method: [statistics.fmean(future.result()[name] for future in own) for name in ("cpu_seconds", "mean_return")]
        for method, own in futures.items()
    }
    with panels(FIGURES / "effort.png", 1, 1) as (panel,):
        panel.plot(*zip(*(means[method] for method in EFFORTS), strict=True), "o-")
        for method, label in zip(EFFORTS, ("effort 0.25", "effort 1", "effort 4"), strict=True):
            panel.annotate(label, means[method], (6, -10), textcoords="offset points")
        panel.margins(0.25)
        panel.set(xlabel="CPU seconds a task", ylabel="mean return of the control tasks")
        panel.set(xlim=(0, None), ylim=(0, None))
    show(["", "CPU seconds a task", "mean return"], [[method, *own] for method, own in means.items()])
    show_returns(longest(seeds))


if __name__ == "__main__":
    tyro.cli(main)
