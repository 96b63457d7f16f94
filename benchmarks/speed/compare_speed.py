"""The CPU time of `curvrl compare` on 100 and 1,000 runs of five methods, with as many tags as training logs."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, show_rows
from benchmarks.common.training import RETURN_TAG
from benchmarks.defaults import COMPARE
from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import write_settings

OTHER_METRICS = {f"train/other_metric_{number}": 0.5 for number in range(14)}


def write_run(folder: Path, seed: int, points: int) -> None:
    with closing(EventWriter(folder)) as events:
        for update, value in enumerate(np.random.default_rng(seed).normal(1, 5, points).cumsum(), 1):
            # No two runs share their steps, which is the costly case.
            events.add(2048 * update + seed, {RETURN_TAG: value, SECONDS_TAG: update / 5, **OTHER_METRICS})
    config = TrainConfig.parse({"env": "Hopper-v5", "seed": seed, "target_kl": (1 + seed % 5) / 100})
    write_settings(folder / "config.yaml", config.model_dump(mode="json"))


def measure(bench: Bench, runs: int, points: int) -> Row:
    with tempfile.TemporaryDirectory() as temporary:
        logs = Path(temporary, "logs")
        for seed in range(runs):
            write_run(logs / str(seed), seed, points)
        outcome = run_curvrl(bench, ["compare", logs, "--out", Path(temporary, "report")])
    return {"cpu_seconds": round(outcome.cpu_seconds, 1)}


def main(bench: Bench) -> None:
    row = partial(bench.results("compare", COMPARE).once, partial(measure, bench), points=bench.size(1000, 5))
    show_rows([row(runs=runs) for runs in bench.size((100, 1000), (2,))])
