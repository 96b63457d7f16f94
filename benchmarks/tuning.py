"""`curvrl tune` on Pendulum from a poor config. It is killed halfway, and run again.

python benchmarks/tuning.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from record import once, show

from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import LATEST, Status

POOR = {"target_kl": 1e-4, "gamma": 0.5, "learning_rate": 1e-5}


def measure(env, steps, trials):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        out = Path(temporary, "out")
        write_settings(folder / "poor.yaml", POOR)
        flags = f"--env {env} --config poor.yaml --steps {steps} --trials {trials} --finalists 1 --jobs 1 --workers 1"
        command = [sys.executable, "-m", "curvrl", "tune", *flags.split(), "--out", "out"]
        with subprocess.Popen(command, cwd=folder) as first:
            while first.poll() is None and not (out / f"trials/{trials // 2:03d}" / LATEST).exists():
                time.sleep(0.1)
            first.kill()
        drawn = _draws(out)
        ended = _ends(out)
        subprocess.run(command, cwd=folder, check=True)
        return {
            "trials_run": len(list(out.glob("trials/*"))),
            "pruned": len(json.loads((out / "search.json").read_text())["pruned"]),
            "none_lost_or_repeated": drawn.items() <= _draws(out).items() and ended.items() <= _ends(out).items(),
            "returns": {
                trial.name: [round(Status.read(run).evaluation["mean_return"]) for run in sorted(trial.glob("seed*"))]
                for trial in sorted(out.glob("finals/*"))
            },
            "best": read_settings(out / "best.yaml"),
        }


def _draws(out):
    return json.loads((out / "search.json").read_text())["draws"]


def _ends(out):
    """When each finished trial last saved."""
    return {run.name: (run / LATEST).stat().st_mtime_ns for run in out.glob("trials/*") if Status.read(run).finished}


if __name__ == "__main__":
    row = once("tuning", measure, env="Pendulum-v1", steps=50_000, trials=8)
    lines = [[trial, sum(returns) / len(returns), returns] for trial, returns in row["returns"].items()]
    show(["trial", "mean return on fresh seeds", "each seed"], lines)
    print({name: row[name] for name in ("trials_run", "pruned", "none_lost_or_repeated", "best")})
