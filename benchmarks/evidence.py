"""`curvrl sweep` and `curvrl compare`, with the committed results between them in place of the run folders."""

import csv
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from agent_runs import finished_summary
from measuring import in_new_process
from record import FIGURES, RUNS, once, recorded, show

from curvrl import cli
from curvrl.common.events import SECONDS_TAG, EventWriter
from curvrl.common.files import file_name
from curvrl.runs.run.config_file import write_settings

_TAG = "rollout/ep_rew_mean"


def sweep(study, method, env, steps, seeds, **settings):
    """A row for each seed. Those not yet recorded are trained now, each on one core."""
    key = {"method": method, "env": env, "steps": steps}
    out = RUNS / study / file_name(f"{method} {steps}")
    memory = {}
    if missing := [seed for seed in seeds if not recorded(study, **key, seed=seed)]:
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder) / "settings.yaml"
            write_settings(config, {"steps": steps, "workers": 1, "eval_episodes": 20, **settings})
            flags = "--config", config, "--out", out, "--envs", env, "--seeds", *missing
            samples = in_new_process(_curvrl, "sweep", *flags, every=2)[1]
            memory["megabytes"] = round(max(samples, default=0))  # of all the seeds that ran at once

    def read(seed, **_):
        (folder,) = (out / file_name(env)).glob(f"*/seed{seed}")
        return finished_summary(folder) | memory

    return [once(study, read, **key, seed=seed) for seed in seeds]


def compare(rows, figures, *flags):
    """The table of `curvrl compare` on the rows' training curves. `figures` names the plots to keep, by their axis."""
    with tempfile.TemporaryDirectory() as temporary:
        runs = Path(temporary) / "runs"
        out = Path(temporary) / "comparison"
        for row in rows:
            with closing(EventWriter(runs / row["env"] / row["method"] / f"seed{row['seed']}")) as events:
                for step, seconds, value in row["curve"]:
                    events.add(step, {_TAG: value, SECONDS_TAG: seconds})
        _curvrl("compare", runs, "--out", out, *flags)
        for axis, name in figures.items():
            shutil.copy(out / f"{axis}.png", FIGURES / name)
        with (out / "table.csv").open(encoding="utf-8-sig") as table:
            return list(csv.DictReader(table))


def show_returns(rows):
    """The deterministic returns of each method in each environment."""
    groups = {}
    for row in sorted(rows, key=lambda row: row["seed"]):
        groups.setdefault((row["env"], row["method"]), []).append(row)
    lines = []
    for (env, method), runs in sorted(groups.items()):
        returns = [row["mean_return"] for row in runs]
        each = ", ".join(f"{value:.0f}" for value in returns)
        lines.append([env, method, np.mean(returns), each, _mean_seconds(runs)])
    show(["environment", "method", "mean return", "each seed", "seconds"], lines)


def _mean_seconds(rows):
    seconds = {}
    for row in rows:
        seconds.setdefault(row["processor"], []).append(row["seconds"])
    return "; ".join(f"{np.mean(times):.0f} ({processor})" for processor, times in seconds.items())


def _curvrl(*arguments):
    if status := cli.main([str(argument) for argument in arguments]):
        raise SystemExit(status)
