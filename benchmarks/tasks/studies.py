"""The papers' small studies and the climate back-test, with default settings. Their plots go to docs/images/.

python benchmarks/studies.py [--mnist-dir DIR] [--climate-dir DIR]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro
from record import FIGURES, once

PLOTS = {
    "quadratic": ["quadratic.png"],
    "logistic": ["logistic.png"],
    "shrinkage": ["shrinkage.png"],
    "shp": ["shp.png"],
    "climate": ["forecast.png", "back-test.png"],
}


def main(mnist_dir: Path | None = None, climate_dir: Path | None = None):
    def measure(task):
        data_dir = {"shp": mnist_dir, "climate": climate_dir}.get(task)
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--json", "--out", folder, *(["--data-dir", data_dir] if data_dir else [])]
            printed = subprocess.check_output([sys.executable, "-m", "curvrl", "task", task, *flags])
            for plot in PLOTS[task]:
                shutil.copy(Path(folder, plot), FIGURES)
        return json.loads(printed)

    for task in PLOTS:
        print(once("studies", measure, task=task))


if __name__ == "__main__":
    tyro.cli(main)
