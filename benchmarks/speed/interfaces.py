"""The time of each feature through each way of calling it, beside its nearest peer. Run it on an idle machine.

A row is the median wall time of some turns, on a small input and on one ten times as large. A command's time includes
the interpreter's start, so its peer is charged the time that importing Stable-Baselines3 takes.
"""

import itertools
from functools import partial

import torch

from benchmarks.common.bench import Bench
from benchmarks.common.measuring import added_megabytes, median_seconds
from benchmarks.common.results import Row, show
from benchmarks.defaults import AGENTS
from benchmarks.speed._other_cases import OTHER_CASES, run_python
from benchmarks.speed._sized_envs import SIZES
from benchmarks.speed._training_cases import TRAININGS, training_calls
from curvrl.errors import require_choice

CASES = {name: partial(training_calls, name) for name in TRAININGS} | OTHER_CASES
WAYS = ("Python", "own VecEnv", "callback", "load_policy", "command")


def measure(bench: Bench, feature: str, size: str, turns: int, ways: tuple[str, ...]) -> Row:
    torch.set_num_threads(1)  # as rl-zoo3 advises for small networks
    calls = CASES[feature](bench, size)
    calls = {way: call for way, call in calls.items() if way in (*ways, "peer")}
    if "command" in calls:
        calls["peer's start"] = partial(run_python, bench, "import stable_baselines3")
    megabytes = added_megabytes(calls["Python"]) if "Python" in calls else None  # this also loads the kernels
    is_short = feature not in TRAININGS and feature not in ("imitation", "compare", "completion")
    seconds = median_seconds(calls, turns, warms_up=is_short and not bench.tiny)
    return {"seconds": {way: round(time, 4) for way, time in seconds.items()}, "megabytes": megabytes}


def line(row: Row) -> list[str]:
    """The peer's seconds, and our speed in each way as a multiple of its."""
    seconds = row["seconds"]
    peer_seconds = dict.fromkeys(WAYS, seconds["peer"]) | {"command": seconds["peer"] + seconds.get("peer's start", 0)}
    speeds = [f"{peer_seconds[way] / seconds[way]:.1f}" if way in seconds else "" for way in WAYS]
    return [row["feature"], row["size"], f"{seconds['peer']:.3g}", *speeds, str(row["megabytes"] or "")]


def main(bench: Bench, features: tuple[str, ...] = tuple(CASES), ways: tuple[str, ...] = WAYS, turns: int = 3) -> None:
    for feature in features:
        require_choice("feature", feature, CASES)
    results = bench.results("interfaces", AGENTS, turns=bench.size(turns, 1), ways=ways)
    lines = []
    for feature, size in itertools.product(features, bench.few(SIZES)):
        run = partial(bench.in_new_process, measure, bench, feature, size, bench.size(turns, 1), ways)
        lines.append(line(results.once(lambda run=run, **_: run(), feature=feature, size=size)))
    show(["feature", "size", "peer's seconds", *WAYS, "added MB"], lines)
