"""The benchmarks' results: a line of JSON for each measurement, so that a script can go on where it stopped."""

import json
import platform
import re
from pathlib import Path

from curvrl.common.processes import usable_cores
from curvrl.common.tables import markdown

RESULTS = Path(__file__).resolve().parent / "results"
RUNS = RESULTS.parents[1] / "runs" / "benchmarks"
FIGURES = RESULTS.parents[1] / "docs" / "images"
ROBOTS = ("HopperBulletEnv-v0", "Walker2DBulletEnv-v0", "HalfCheetahBulletEnv-v0", "AntBulletEnv-v0")
THESIS_ROBOTS = ROBOTS[:3]


def recorded(name, **key):
    """The rows of `results/<name>.jsonl` that agree with `key`."""
    path = RESULTS / f"{name}.jsonl"
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return [row for row in rows if all(row.get(field) == value for field, value in key.items())]


def once(name, measure, **key):
    """The row for `key`, from `measure(**key)` unless it is recorded already. Delete a row to measure it again."""
    if not recorded(name, **key):
        row = {**key, **measure(**key), "processor": _processor(), "cores": usable_cores()}
        RESULTS.mkdir(exist_ok=True)
        with (RESULTS / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
    return recorded(name, **key)[0]


def show(header, rows):
    print(markdown(header, rows))


def _processor():
    description = Path("/proc/cpuinfo")
    named = description.exists() and re.search(r"model name\s*: (.*)", description.read_text())
    return named[1] if named else platform.processor()
