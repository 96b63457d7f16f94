"""`curvrl tune` on Pendulum, starting from a poor config."""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common.bench import Bench, can_run
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, show
from benchmarks.defaults import AGENTS
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import Status

POOR_SETTINGS = {"target_kl": 1e-4, "gamma": 0.5, "learning_rate": 1e-5}


def measure(bench: Bench, env: str, steps: int, trials: int) -> Row:
    with tempfile.TemporaryDirectory() as temporary:
        config = Path(temporary, "poor.yaml")
        out = Path(temporary, "out")
        write_settings(config, POOR_SETTINGS)
        arguments = ["tune", "--env", env, "--config", config, "--steps", steps, "--trials", trials, "--out", out]
        arguments += ["--finalists", 1, "--jobs", 1, "--workers", 1]
        run_curvrl(bench, arguments + bench.size([], ["--final-seeds", 1, "--eval-episodes", 1]))
        return {
            "pruned": len(json.loads((out / "search.json").read_bytes())["pruned"]),
            "returns": {
                trial.name: [round(Status.read(run).evaluation["mean_return"]) for run in sorted(trial.glob("seed*"))]
                for trial in sorted(out.glob("finals/*"))
            },
            "best": read_settings(out / "best.yaml"),
        }


def main(bench: Bench) -> None:
    if not can_run("the search", "optuna"):
        return
    key = {"env": "Pendulum-v1", "steps": bench.size(50_000, 250), "trials": bench.size(8, 2)}
    row = bench.results("tuning", AGENTS).once(partial(measure, bench), **key)
    returns = row["returns"]
    lines = [[trial, statistics.fmean(returns[trial]), ", ".join(map(str, returns[trial]))] for trial in returns]
    show(["trial", "mean return on new seeds", "each seed"], lines)
    print(f"Pruned {row['pruned']} trials. The best settings: {row['best']}")
