"""The papers' small studies and the climate back-test, with default settings. It redraws their plots in the docs."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import TASKS

PLOTS = {
    "logistic": ["logistic.png"],
    "quadratic": ["quadratic.png"],
    "shrinkage": ["shrinkage.png"],
    "shp": ["shp.png"],
    "climate": ["forecast.png", "back-test.png"],
}


def measure(bench: Bench, data_dir: Path | None, task: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["task", task, "--json", "--out", folder, *bench.size([], ["--steps", 2])]
        if data_dir:
            arguments += ["--data-dir", data_dir]
        outcome = run_curvrl(bench, arguments)
        for plot in PLOTS[task]:
            shutil.copy(Path(folder, plot), bench.figure_path(plot))
    return json.loads(outcome.output)


def main(bench: Bench, mnist_dir: Path | None = None, climate_dir: Path | None = None) -> None:
    """The data sets are downloaded unless their folders are given."""
    data_dirs = {"shp": mnist_dir, "climate": climate_dir}
    for task in bench.few(PLOTS):
        row = bench.results("studies", TASKS).once(partial(measure, bench, data_dirs.get(task)), task=task)
        print(task)
        show_rows(row["results"])
