"""Time and memory, measured alike in every benchmark."""

import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil


def median_seconds(functions, repeats, clock=time.perf_counter):
    """The median time of each function. They take turns, so that a change in the machine's pace hits all alike."""
    times = {name: [] for name in functions}
    for _ in range(repeats + 1):
        for name, function in functions.items():
            started = clock()
            function()
            times[name].append(clock() - started)
    return {name: statistics.median(durations[1:]) for name, durations in times.items()}


def family_megabytes(process):
    """The resident memory of a process and all its descendants, with shared pages counted in each."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 1e6


def in_new_process(function, *arguments, every=0.5):
    """The function's result, and its processes' megabytes at intervals of `every` seconds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(function, *arguments)
        samples = []
        while wait([future], timeout=every).not_done:
            samples.append(family_megabytes(process))
        return future.result(), samples


def added_megabytes(function):
    """How far `function` raises the peak memory of this process above its present size. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    function()
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]
    return round((1024 * int(peak) - before) / 1e6, 1)
