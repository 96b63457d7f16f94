"""Time and memory, measured alike in every benchmark."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil


def median_seconds(
    functions: Mapping[str, Callable[[], object]],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
    warms_up: bool = True,
) -> dict[str, float]:
    """The median time of each function. If it `warms_up`, one call before them is not counted.

    The functions take turns, so that a change in the machine's speed affects all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats + 1 if warms_up else repeats):
        for name, function in functions.items():
            started = clock()
            function()
            times[name].append(clock() - started)
    return {name: statistics.median(durations[-repeats:]) for name, durations in times.items()}


def added_megabytes(function: Callable[[], object]) -> float:
    """How far `function` raises the peak memory of this process above its present size. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    function()
    peak_kibibytes = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
    return round((1024 * peak_kibibytes - before) / 1e6, 1)
