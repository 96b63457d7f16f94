"""Running the `curvrl` command, and measuring what it costs."""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common.bench import ROOT, Bench
from curvrl import cli
from curvrl.errors import UserError


class Outcome(NamedTuple):
    """What a command printed and cost. The CPU time and the peak memory include those of its workers."""

    status: int
    output: str
    seconds: float
    cpu_seconds: float
    megabytes: float


def run_curvrl(bench: Bench, arguments: Sequence[object], checkout: Path = ROOT, one_thread: bool = True) -> Outcome:
    """Run the command of `checkout` in a new interpreter, or this one's at the tiny size. Raises if it fails."""
    words = [str(argument) for argument in arguments]
    outcome = _run_here(words) if bench.tiny else _run_in_new_process(words, checkout, one_thread)
    if outcome.status:
        raise UserError(f"curvrl {' '.join(words)} ended with status {outcome.status}.")
    return outcome


def _run_here(words: list[str]) -> Outcome:
    started = time.perf_counter()
    cpu_started = time.process_time()
    with redirect_stdout(io.StringIO()) as output:
        status = cli.main(words)
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - cpu_started
    return Outcome(status, output.getvalue(), seconds, cpu_seconds, _family_megabytes(os.getpid()))


def _run_in_new_process(words: list[str], checkout: Path, one_thread: bool) -> Outcome:
    # ROOT is on the path for the benchmarks' environments. -P keeps the working folder off it.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout.resolve()), str(ROOT)])}
    if one_thread:
        variables["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+") as output, ThreadPoolExecutor(1) as waiter:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-P", "-m", "curvrl", *words], env=variables, stdout=output)
        # wait4 gives the CPU time of this one command, even while others run.
        ending = waiter.submit(os.wait4, process.pid, 0)
        megabytes = 0.0
        while wait([ending], timeout=1).not_done:
            megabytes = max(megabytes, _family_megabytes(process.pid))
        seconds = time.perf_counter() - started
        _, wait_status, usage = ending.result()
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        output.seek(0)
        return Outcome(process.returncode, output.read(), seconds, usage.ru_utime + usage.ru_stime, megabytes)


def _family_megabytes(process_id: int) -> float:
    """The resident memory of a process and its descendants, with shared pages counted in each. 0 if one just ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]) / 1e6
    return 0.0
