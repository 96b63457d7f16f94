"""Training runs of `curvrl train`, and tables and plots of their curves."""

import csv
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, show
from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.common.files import file_name
from curvrl.common.settings import flat_settings
from curvrl.runs.compare.curves import read_curve
from curvrl.runs.run.config_file import write_settings
from curvrl.runs.run.folder import CONFIG, Status

RETURN_TAG = "rollout/ep_rew_mean"
SUCCESS_TAG = "rollout/success_rate"
_STEPS_BETWEEN_CHECKS = 20_480
_TINY_SETTINGS = {"n_envs": 2, "n_steps": 128, "eval_episodes": 1}


def train(bench: Bench, study: str, steps: int, **settings: Any) -> Path:
    """Train on one core, and return the run's folder. A run of this study with the same settings is resumed.

    Where a schedule depends on the run's length, `study` must tell runs of different lengths apart.
    """
    name = file_name("_".join(str(value) for value in flat_settings(settings).values()))
    folder = bench.run_path(study, name)
    # A file may name only the code that has been given as a flag.
    flags = ["--provider", settings["provider"]] if "provider" in settings else []
    flags += ["--wrappers", *settings["wrappers"]] if "wrappers" in settings else []
    if (folder / CONFIG).exists():
        run_curvrl(bench, ["train", "--resume", folder, "--steps", steps, *flags])
        return folder
    with tempfile.TemporaryDirectory() as temporary:
        config = Path(temporary, "settings.yaml")
        write_settings(config, {"workers": 1, "eval_episodes": 20, **settings, **bench.size({}, _TINY_SETTINGS)})
        run_curvrl(bench, ["train", "--config", config, "--steps", steps, "--out", folder, *flags])
    return folder


def steps_to_success(bench: Bench, study: str, rate: float, most_steps: int, **settings: Any) -> int | None:
    """The steps until the training episodes' success rate is `rate`, or None if `most_steps` are too few.

    The run is extended piece by piece, so its settings must have no schedule.
    """
    stride = bench.steps(_STEPS_BETWEEN_CHECKS)
    for steps in bench.few(range(stride, most_steps + 1, stride), 2):
        curve = read_curve(train(bench, study, steps, eval_episodes=0, **settings), SUCCESS_TAG)
        successful_steps = curve.steps[curve.values >= rate]
        if len(successful_steps):
            return int(successful_steps[0])
    return None


def summary(folder: Path, tag: str = RETURN_TAG) -> Row:
    """A finished run's last evaluation, its seconds of training, and the curve of `tag`."""
    status = Status.read(folder)
    scores = {name: round(value, 3) for name, value in status.evaluation.items()}
    return {**scores, "seconds": round(status.seconds, 1), "curve": thinned_curve(folder, tag)}


def thinned_curve(folder: Path, tag: str = RETURN_TAG, points: int = 50) -> list[tuple[int, float, float]]:
    """About `points` triples of steps, seconds and value, of which the last is the curve's last."""
    curve = read_curve(folder, tag)
    triples = list(zip(curve.steps.astype(int).tolist(), curve.seconds.round(1), curve.values.round(2), strict=True))
    stride = max(len(triples) // points, 1)
    return triples[::-stride][::-1]


def compare(bench: Bench, rows: Sequence[Row], *flags: str, figure: str | None = None) -> list[dict[str, str]]:
    """The table of `curvrl compare` on the rows' curves. With `figure`, its plot against steps is kept by that name."""
    with tempfile.TemporaryDirectory() as temporary:
        runs = Path(temporary, "runs")
        report = Path(temporary, "report")
        for row in rows:
            with closing(EventWriter(runs / row["env"] / row["method"] / f"seed{row['seed']}")) as events:
                for step, seconds, value in row["curve"]:
                    events.add(step, {RETURN_TAG: value, SECONDS_TAG: seconds})
        run_curvrl(bench, ["compare", runs, "--out", report, *flags])
        if figure:
            shutil.copy(report / "steps.png", bench.figure_path(figure))
        with (report / "table.csv").open(encoding="utf-8-sig") as table:
            return list(csv.DictReader(table))


def show_returns(rows: Sequence[Row]) -> None:
    """Print the last training return and the deterministic return of each method in each environment."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["env"], row["method"]].append(row)
    lines = []
    for (env, method), runs in sorted(groups.items()):
        training_return = statistics.fmean(run["curve"][-1][2] for run in runs)
        returns = [run["mean_return"] for run in runs]
        each_seed = ", ".join(f"{value:.0f}" for value in returns)
        lines.append([env, method, training_return, statistics.fmean(returns), each_seed])
    show(["environment", "method", "training return", "deterministic return", "each seed"], lines)
